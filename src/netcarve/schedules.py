"""Learning-rate schedules. Each factory returns a plain function from the step to the rate.

Steps count optimizer updates from 0. Nothing here has state or touches a device.
"""

import math
from collections.abc import Callable

from netcarve.errors import InputError

__all__ = ["Schedule", "cosine_decay", "cosine_decay_with_warmup", "poly_decay"]

Schedule = Callable[[int], float]


def _require_positive(**amounts: float) -> None:
    for name, amount in amounts.items():
        if not amount > 0:
            raise InputError(f"{name} must be above zero, but is {amount}.")


def poly_decay(lr: float, total_steps: int, power: float = 0.9) -> Schedule:
    """`lr * (1 - step / total_steps) ** power`, and 0 past the end."""
    _require_positive(total_steps=total_steps)
    return lambda step: lr * (1 - step / total_steps) ** power if step < total_steps else 0.0


def cosine_decay(lr: float, total_steps: int, final: float = 0.0) -> Schedule:
    """Half a cosine from `lr` down to `final`, where it stays."""
    _require_positive(total_steps=total_steps)
    return lambda step: final + (lr - final) * (math.cos(math.pi * min(step / total_steps, 1)) + 1) / 2


def cosine_decay_with_warmup(lr: float, step_each_epoch: int, epochs: int = 120, warmup_epochs: float = 5) -> Schedule:
    """A linear rise, then a cosine, as in PaddlePaddle's image models.

    The cosine spans `epochs` from the end of the warm-up, so the last step's rate is not quite 0.
    """
    _require_positive(step_each_epoch=step_each_epoch, epochs=epochs)
    warmup = warmup_epochs * step_each_epoch

    def schedule(step: int) -> float:
        if step < warmup:
            return lr * step / warmup
        return lr * (math.cos((step - warmup) * math.pi / (epochs * step_each_epoch)) + 1) / 2

    return schedule
