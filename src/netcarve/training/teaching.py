"""Trains a network to reproduce a teacher's feature maps, beside the labels.

The teacher has seen each picture once, unaugmented. Its map is cropped, turned and flipped as the picture is, so
teaching costs no further pass of the teacher.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.batch_parts import BatchPart
from netcarve.data.batches import Feed
from netcarve.data.dataset import Split
from netcarve.engine import processes
from netcarve.engine.placement import mode
from netcarve.tasks.base import LossFunction
from netcarve.training.recipe import Recipe

_TAUGHT_STAGES = 2  # the last ones
_SHOWN = 0.99  # the third channel of the origins is 1, except where a patch was erased
_WEIGHT = 1.0  # of each, against 1 for the loss on the labels


class Lessons(NamedTuple):
    """What a teacher made of some pictures of the pool.

    Attributes:
        positions: Those pictures' positions in the pool.
        maps: Its feature map of each, as N x C x H x W.
        labels: The true label of each, or its guess for an unlabelled one.
    """

    positions: Tensor
    maps: Tensor
    labels: Tensor


class Student(nn.Module):
    """A network's layers, under their own names, with a projection from its last stages to the teacher's channels.

    In training it returns the class scores and then the projected maps. In eval mode it returns the scores alone.
    """

    def __init__(self, network: nn.Module, example: Tensor, channels: int) -> None:
        super().__init__()
        self.names = [name for name, _ in network.named_children()]
        for name, layer in network.named_children():
            self.add_module(name, layer)
        with torch.no_grad(), mode(self, training=False):
            _, maps = self._run(example)
        self.projections = nn.ModuleList(nn.Linear(feature_map.shape[1], channels) for feature_map in maps)

    def _run(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        maps = []
        for name in self.names:
            x = self.get_submodule(name)(x)
            if x.ndim == 4:
                maps.append(x)
        return x, maps[-_TAUGHT_STAGES:]

    def forward(self, x: Tensor) -> Any:
        scores, maps = self._run(x)
        if not self.training:
            return scores
        return scores, *(project(features.movedim(1, -1)) for project, features in zip(self.projections, maps))


def student_loss(label_loss: LossFunction, outputs: tuple[Tensor, ...], targets: tuple[Tensor, ...]) -> Tensor:
    """Add to the loss on the labels the cosine distance between each projected map and the teacher's.

    `targets` are the labels, the teacher's maps, and where in its map each pixel of the pictures came from. A picture
    that the teacher has not seen has a map of zeros, which gives no gradient, and so has an erased patch.
    """
    scores, *projected = outputs
    labels, maps, origins = targets
    loss = label_loss(scores, labels)
    for features in projected:
        grid, shown = F.interpolate(origins, features.shape[1:3], mode="bilinear").movedim(1, -1).split([2, 1], -1)
        wanted = F.grid_sample(maps, grid, padding_mode="border", align_corners=False).movedim(1, -1)
        wanted = wanted * (shown > _SHOWN)
        loss = loss + _WEIGHT * (1 - F.cosine_similarity(features.float(), wanted, dim=-1).mean())
    return loss


def taught_batches(
    pool: Feed, positions: np.ndarray, lessons: Lessons, recipe: Recipe, seed: int, step: int
) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
    """Yield the training batches of the pictures at `positions`, with the targets that `student_loss` takes."""
    rows = np.full(len(pool), len(lessons.maps))
    rows[lessons.positions.numpy()] = np.arange(len(lessons.maps))
    maps = torch.cat([lessons.maps, torch.zeros_like(lessons.maps[:1])]).to(pool.device)
    place = processes.team().part
    pictures = pool.take(positions).training(recipe.batch_size, recipe.augmentation, seed, step, place)
    # The same seed gives the same order and the same crops. Colour and mixup are drawn last, and move nothing.
    geometry = replace(recipe.augmentation, colour=0.0, mixup=0.0)
    origins = _coordinate_feed(pool, rows[positions]).training(recipe.batch_size, geometry, seed, step, place)
    for batch, (grid, map_rows) in zip(pictures, origins):
        x, labels = batch
        taught = x, (labels, maps[map_rows].float(), grid)
        yield batch._make(taught) if isinstance(batch, BatchPart) else taught


def _coordinate_feed(like: Feed, labels: np.ndarray) -> Feed:
    """Return a feed of one picture for each label, whose channels are each pixel's x and y from -1 to 1, and 1."""
    _, height, width, _ = like.split.store.shape
    across, down = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
    store = np.round(255 * np.stack([across, down, np.ones_like(down)], -1)).astype(np.uint8)[None]
    split = Split(store, np.zeros(len(labels), int), labels)
    return Feed(split, like.device, [0.5] * 3, [0.5] * 3, resident=False)
