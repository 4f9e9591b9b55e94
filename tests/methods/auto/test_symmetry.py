"""Which flips and turns suit some pictures."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from netcarve.methods.auto import symmetry


def features(x):
    return (x - x.mean((2, 3), keepdim=True)).flatten(1)


def blobs(labels, random):
    """A bright or a dark spot, anywhere."""
    x = random.normal(0, 0.3, (len(labels), 1, 12, 12))
    for picture, label in zip(x, labels):
        top, left = random.integers(8, size=2)
        picture[0, top : top + 5, left : left + 5] += 2 * label - 1
        picture[0, 4:8, 4:8] += 2 * label - 1
    return x


def under_a_sky(labels, random):
    return blobs(labels, random) + np.linspace(0.3, -0.3, 12)[:, None]


def arrows(labels, random):
    """Each class is the other's mirror image."""
    return random.normal(0, 0.3, (len(labels), 1, 12, 12)) + (2 * labels - 1).reshape(-1, 1, 1, 1) * np.linspace(
        -1, 1, 12
    )


def bars(labels, random):
    """A bar across or a bar down, through the middle."""
    x = random.normal(0, 0.3, (len(labels), 1, 12, 12))
    x[labels == 0, :, 5:7] += 1
    x[labels == 1, :, :, 5:7] += 1
    return x


@pytest.mark.parametrize(
    ("draw", "expected"),
    [(blobs, ["mirror", "vflip", "turn"]), (bars, ["mirror", "vflip"]), (under_a_sky, ["mirror"]), (arrows, [])],
)
@pytest.mark.parametrize("seed", range(3))
def test_only_changes_that_give_pictures_like_the_others_pass(draw, expected, seed):
    labels = np.arange(300) % 2
    x = torch.from_numpy(draw(labels, np.random.default_rng(seed)))
    targets = F.one_hot(torch.from_numpy(labels))
    evidence = {
        name: symmetry.compare(features(x), features(change(x)), targets) for name, change in symmetry.CHANGES.items()
    }
    assert symmetry.symmetries(evidence) == expected
