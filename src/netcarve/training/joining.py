"""The winner's training on every picture but the test's: the training, the validation and the unlabelled pictures.

The validation pictures join part-way. Just before that they are scored, so that the validation accuracy which a run
reports is still that of pictures that the network has not seen. Unlabelled pictures train from the start if a teacher
has labelled them, and otherwise join then too, with the labels that the network itself is surest of.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.data.batches import Feed
from netcarve.engine import processes
from netcarve.engine.placement import to_training_layout
from netcarve.engine.snapshots import scratch_buffers
from netcarve.training.averaging import WeightAverage
from netcarve.training.context import Context
from netcarve.training.evaluation import CALIBRATION_PICTURES, outputs_for, recalibrate
from netcarve.training.final import FinalTraining
from netcarve.training.teaching import Student, student_loss, taught_batches
from netcarve.training.trainer import Trainer

JOIN = 0.6  # of the training
_AVERAGE_FROM = 0.5
_GUESSES_PER_TRAINED_PICTURE = 0.25  # which keeps the guessing to about a twentieth of the time
_SUREST_SHARE = 0.5  # of each class's guesses


def final_training(network: nn.Module, context: Context, step: int = 0) -> FinalTraining:
    """Return the training of a winner from `step` on: on the whole pool, if the context has one."""
    return JoiningTraining(network, context, step) if context.pool else FinalTraining(Trainer(network, context, step))


class JoiningTraining(FinalTraining):
    """Trains `network` on the context's pool, and by its lessons if it has any.

    Args:
        network: What is to be shipped.
        context: It must have a pool.
        step: The step to begin at.
        layers: A faster form of the network to train, which shares its trainable layers.
        reports: In how many equal parts of the training the validation accuracy is reported, until the join.
        **options: Passed to the `Trainer`.

    Attributes:
        validation_outputs: The network's outputs for the validation pictures, from just before they joined.
    """

    def __init__(
        self,
        network: nn.Module,
        context: Context,
        step: int = 0,
        layers: nn.Module | None = None,
        reports: int = 10,
        **options: Any,
    ) -> None:
        assert context.pool
        self.network = network
        self.pool = context.pool
        self.lessons = context.lessons
        self.validation_outputs: Tensor | None = None
        self._has_joined = False
        self._guesses = torch.zeros(2, 0, dtype=torch.long)  # unlabelled pictures' positions, above their labels
        model = layers or network
        if self.lessons:
            example, _ = self.pool.feed.plain(self.pool.train[:1])
            model = Student(to_training_layout(model, example.device), example, self.lessons.maps.shape[1])
            options["loss_fn"] = functools.partial(student_loss, context.task.loss(context.recipe.label_smoothing))
            guesses = torch.stack([self.lessons.positions, self.lessons.labels])
            self._guesses = guesses[:, self.lessons.positions >= len(self.pool.labelled)]
        super().__init__(Trainer(model, context, step, **options), reports)
        self._average = WeightAverage(model)
        self._update_pictures()

    def run(self) -> nn.Module:
        if not self._has_joined:
            self.trainer.train(JOIN, after_step=self._before_joining, batches=self._batches())
            self._join()
            self._average.clear()
        self.trainer.train(batches=self._batches())
        self._conclude()
        return self.network.eval()

    def _before_joining(self) -> None:
        self._reporter()
        if self.trainer.fraction >= _AVERAGE_FROM:
            self._average.add()

    def _batches(self) -> Iterator[Any]:
        """Return the batches of all that trains now."""
        if not self.lessons:
            return self.trainer.batches()
        context = self.trainer.context
        return taught_batches(*self._pictures(), self.lessons, context.recipe, context.seed, self.trainer.step)

    def _pictures(self) -> tuple[Feed, np.ndarray]:
        """Return the pool's feed, with the guesses as labels, and the positions in it of all that trains now."""
        labelled = self.pool.train if self.validation_outputs is None else self.pool.labelled
        guessed, guesses = self._guesses.numpy()
        labels = self.pool.feed.split.labels.copy()
        labels[guessed] = guesses
        pool = replace(self.pool, feed=self.pool.feed.with_labels(labels))
        return pool.feed, pool.weighted(np.concatenate([labelled, guessed]))

    def _update_pictures(self) -> None:
        """Give the trainer all that trains now. Those are also the pictures that batch norms are calibrated on.

        Unlabelled pictures may have another mix of classes. Statistics of the labelled ones alone would then shift the
        features, and with them the answers, towards the classes that were commonest in training.
        """
        feed, positions = self._pictures()
        self.trainer.context = replace(self.trainer.context, train=feed.take(positions))

    def _join(self) -> None:
        """Score and label what joins. The weights' mean does far better at that than the last weights."""
        context = self.trainer.context
        model = self.trainer.model
        team = processes.team()
        has_time_left = self.trainer.fraction < 1
        with scratch_buffers(model), self._average.applied():
            recalibrate(model, context, min(context.recipe.calibration, CALIBRATION_PICTURES))
            if context.joins_validation and has_time_left:
                self.validation_outputs = team.first(lambda: self._outputs(self.pool.validation))
                self._report_validation(self.validation_outputs)
            if len(self.pool.unlabelled) and not self._guesses.numel():
                self._guesses = team.first(self._surest_guesses)
        self._has_joined = True
        self._update_pictures()

    def _outputs(self, positions: np.ndarray) -> Tensor:
        return outputs_for(self.trainer.model, self.pool.feed.take(positions), self.trainer.context.memory.micro_batch)

    def _report_validation(self, outputs: Tensor) -> None:
        context = self.trainer.context
        metrics = context.task.metrics(outputs, self.pool.feed.split.targets[self.pool.validation])
        accuracy = metrics["balanced_accuracy" if self.pool.is_balanced else "accuracy"]
        context.supervisor.emit("accuracy", step=self.trainer.step, fraction=self.trainer.fraction, accuracy=accuracy)
        context.supervisor.emit("joined", pictures=len(outputs))

    def _surest_guesses(self) -> Tensor:
        """Label some of the unlabelled pictures. Keep the surer guesses of each class, so that no class takes over."""
        context = self.trainer.context
        count = max(1, round(_GUESSES_PER_TRAINED_PICTURE * self.trainer.step * context.recipe.batch_size))
        positions = np.random.default_rng(0).permutation(self.pool.unlabelled)[:count]
        labels, probabilities = map(np.array, zip(*context.task.decode(self._outputs(positions))))
        is_sure = np.zeros(len(labels), bool)
        for label in np.unique(labels):
            same = labels == label
            is_sure[same] = probabilities[same] >= np.quantile(probabilities[same], 1 - _SUREST_SHARE)
        return torch.from_numpy(np.stack([positions[is_sure], labels[is_sure]]))

    @property
    def guessed_pictures(self) -> int:
        """The number of unlabelled pictures that were trained on."""
        return self._guesses.shape[1]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "has_joined": self._has_joined,
            "validation_outputs": self.validation_outputs,
            "guesses": self._guesses,
            "average": self._average.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._has_joined = saved["has_joined"]
        self.validation_outputs = saved["validation_outputs"]
        self._guesses = saved["guesses"]
        self._average.load_state_dict(saved["average"])
        self._update_pictures()
