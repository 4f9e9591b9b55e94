"""Shows a teacher the pool's pictures, if it classifies them better than the backbones do."""

import functools
import time
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from netcarve.kernels import accelerated
from netcarve.methods.auto.backbone import inference_batches
from netcarve.methods.auto.candidate import UserChoices
from netcarve.methods.auto.memo import Memo
from netcarve.methods.auto.probes import fit_probe
from netcarve.methods.auto.teacher import Teacher
from netcarve.training.context import Context
from netcarve.training.teaching import Lessons

TESTED_PICTURES = 160
_PICTURES_AT_ONCE = 32  # between two chances to stop
_SHARE = 0.25  # of the time
_MEMORY_SHARE = 0.05
_USUAL_MEMORY = 10**10
_LEAD = 0.9  # a teacher's error must be at most this share of the best backbone's


class Verdict(NamedTuple):
    """How a teacher did on the first pictures, beside the best backbone's frozen features if there is one."""

    about: dict[str, str]
    accuracy: float
    backbone_accuracy: float | None
    pictures: int


class TeacherPass:
    """Collects what a teacher makes of the labelled pictures, and then of the unlabelled ones."""

    def __init__(self, teacher: Teacher, context: Context, asked: UserChoices, memo: Memo) -> None:
        assert context.pool
        self.teacher = teacher
        self.context = context
        self.pool = context.pool
        self.asked = asked
        self.memo = memo
        channels = self.pool.feed.split.store.shape[3]
        self._feed = self.pool.feed.with_normalisation([0.0] * channels, [1.0] * channels)
        unlabelled = np.random.default_rng(0).permutation(self.pool.unlabelled)
        self._order = np.concatenate([self.pool.sample(len(self.pool.labelled)), unlabelled])
        teacher.network.to(self._feed.device)

    def run(self, features_to_beat: Tensor | None) -> tuple[Verdict, Lessons | None]:
        """Test the teacher, and return its lessons if it has a clear lead or was asked for.

        `features_to_beat` are the best backbone's, for the pool's sample of `TESTED_PICTURES`. If there are none, the
        teacher need only beat guessing.
        """
        tested = self.pool.sample(TESTED_PICTURES)
        vectors, maps, seconds = self._show_first(len(tested))
        teacher = fit_probe(vectors, tested, self.context)
        nothing = torch.zeros(len(tested), 1)
        rival = fit_probe(nothing if features_to_beat is None else features_to_beat, tested, self.context)
        rival_accuracy = None if features_to_beat is None else rival.accuracy
        verdict = Verdict(self.teacher.about, teacher.accuracy, rival_accuracy, len(tested))
        if teacher.error > _LEAD * rival.error and not self.asked.needs_teacher:
            return verdict, None

        count = _MEMORY_SHARE * (self.asked.memory or _USUAL_MEMORY) / maps[0].nbytes
        if self.asked.seconds:
            count = min(count, _SHARE * self.asked.seconds / seconds)
        vectors, maps, _ = self._show_first(min(max(round(count), len(tested)), len(self._order)))
        return verdict, self._lessons(vectors, maps)

    def _show_first(self, count: int) -> tuple[Tensor, Tensor, float]:
        """Return the vectors and the maps of so many pictures, and the seconds that one of them took."""
        starts = range(0, count, _PICTURES_AT_ONCE)
        with self.context.runtime.computing(), accelerated(self.teacher.network):
            parts = [self.memo.cached(f"lesson {start}", functools.partial(self._show, start)) for start in starts]
        vectors, maps, seconds = zip(*parts)
        return torch.cat(vectors)[:count], torch.cat(maps)[:count], float(np.median(seconds))

    def _show(self, start: int) -> tuple[Tensor, Tensor, float]:
        positions = self._order[start : start + _PICTURES_AT_ONCE]
        batches = inference_batches(self._feed.take(positions), self.teacher.side)
        began = time.perf_counter()
        vectors, maps = map(torch.cat, zip(*map(self.teacher, batches)))
        return vectors, maps, (time.perf_counter() - began) / len(positions)

    def _lessons(self, vectors: Tensor, maps: Tensor) -> Lessons:
        """Return the maps, and labels for the unlabelled pictures. No validation picture's label goes into those."""
        positions = self._order[: len(vectors)]
        labels = torch.from_numpy(self.pool.feed.split.labels[positions])
        is_train = torch.from_numpy(positions < self.pool.train_count)
        is_unlabelled = torch.from_numpy(positions >= len(self.pool.labelled))
        if is_unlabelled.any():
            fit = fit_probe(vectors[is_train], positions[is_train.numpy()], self.context)
            answers = self.context.task.decode(vectors[is_unlabelled] @ fit.weight.T + fit.bias)
            labels[is_unlabelled] = torch.tensor([answer.label for answer in answers])
        maps -= maps.mean((0, 2, 3), keepdim=True)  # what all places share would make any two look alike
        return Lessons(torch.from_numpy(positions), maps, labels)
