"""A teacher's feature map follows its picture through the augmentation."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Split
from netcarve.training.recipe import Recipe
from netcarve.training.teaching import Lessons, student_loss, taught_batches

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "augmentation", [Augmentation(mirror=True, vflip=True, shift=5), Augmentation(mirror=True, scale=0.4, rotate=180)]
)
def test_a_student_that_computes_what_the_teacher_did_has_nothing_to_learn(augmentation):
    """Here the teacher's map of a picture is the picture itself."""
    smooth = F.interpolate(torch.rand(12, 3, 3, 3), (24, 32), mode="bilinear")
    pixels = (255 * smooth).byte().permute(0, 2, 3, 1).contiguous().numpy()
    feed = Feed(Split(pixels, np.arange(12), np.arange(12)), CPU, [0.5] * 3, [0.25] * 3, False)
    shown = np.array([7, 2, 9, 4, 11, 0])
    lessons = Lessons(torch.from_numpy(shown), feed.plain(shown)[0], torch.from_numpy(shown))
    x, targets = next(taught_batches(feed, shown[::-1], lessons, Recipe(6, augmentation=augmentation), seed=3, step=5))

    def distance(features):
        return student_loss(lambda *_: 0, (None, features.movedim(1, -1)), targets)

    assert sorted(targets[0].tolist()) == sorted(shown)
    assert distance(x) < 0.005 and distance(x.flip(3)) > 0.3


def test_an_erased_patch_is_taught_nothing():
    feed = Feed(Split(np.full((4, 20, 20, 1), 255, np.uint8), np.arange(4), np.arange(4)), CPU, [0.5], [0.5], False)
    lessons = Lessons(torch.arange(4), torch.rand(4, 5, 8, 8), torch.arange(4))
    recipe = Recipe(4, augmentation=Augmentation(erase=1.0, scale=0.2))
    x, targets = next(taught_batches(feed, np.arange(4), lessons, recipe, seed=0, step=0))
    features = torch.rand(4, 20, 20, 5, requires_grad=True)
    student_loss(lambda *_: 0, (None, features), targets).backward()
    assert torch.equal(features.grad.any(-1), x[:, 0] != 0) and (x == 0).any()
