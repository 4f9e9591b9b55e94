"""How a network is trained, as plain data."""

import math
from dataclasses import dataclass, field

from netcarve.data.augmentation import Augmentation
from netcarve.schedules import cosine_decay

_WARMUP = 0.02  # of the steps


@dataclass(frozen=True)
class Recipe:
    """All that decides how a network is trained. A run stores it in settings.json.

    Attributes:
        batch_size: Pictures in one step, over all processes.
        steps: The length of the training. Under a time budget it is an estimate.
        augmentation: The random changes made to each picture.
        label_smoothing: Passed to the task's loss.
        optimizer: A name in `optimizers.OPTIMIZERS`.
        schedule: "triangle" warms up and then falls linearly; "linear" and "cosine" only fall.
        rate: The first learning rate. Under "triangle" it is a factor on that schedule's own peak.
        final_rate: Where "cosine" ends.
        filter_rate: A further factor on the rate of convolution filters, under Muon.
        momentum: SGD's momentum.
        weight_decay: SGD's weight decay.
        max_grad_norm: Gradients are clipped to this norm, if there is one.
        calibration: How many pictures set the batch norms' statistics at the end.
        rounds: Into how many trainings `SoupTraining` divides the steps. Each has the whole schedule.
    """

    batch_size: int
    steps: int = 1
    augmentation: Augmentation = field(default_factory=Augmentation)
    label_smoothing: float = 0.2
    optimizer: str = "muon"
    schedule: str = "triangle"
    rate: float = 1.0
    final_rate: float = 0.0
    filter_rate: float = 1.0
    momentum: float = 0.9
    weight_decay: float = 0.0
    max_grad_norm: float | None = None
    calibration: int = 1024
    rounds: int = 1

    def rate_at(self, fraction: float) -> float:
        """Return the learning rate when this fraction of the training is done."""
        remaining = max(1 - fraction, 0)
        if self.schedule == "linear":
            return self.rate * remaining
        if self.schedule == "cosine":
            return cosine_decay(self.rate, 1, self.final_rate)(fraction)
        height = min((fraction + 1 / self.steps) / _WARMUP, remaining)
        # A longer run takes smaller steps, so that it travels as far as a random walk would.
        return self.rate * (height / math.sqrt(max(self.steps, 100)))
