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
    """Return the schedule `lr * (1 - step / total_steps) ** power`, which is 0 past the end.

    Args:
        lr: The rate at step 0.
        total_steps: The step at which the rate reaches 0.
        power: The exponent. 1 gives a straight line.
    """
    _require_positive(total_steps=total_steps)
    return lambda step: lr * (1 - step / total_steps) ** power if step < total_steps else 0.0


def cosine_decay(lr: float, total_steps: int, final: float = 0.0) -> Callable[[float], float]:
    """Return a schedule that falls along half a cosine, and then stays level.

    Args:
        lr: The rate at step 0.
        total_steps: The step at which the rate reaches `final`.
        final: The last rate.
    """
    _require_positive(total_steps=total_steps)
    return lambda step: final + (lr - final) * (math.cos(math.pi * min(step / total_steps, 1)) + 1) / 2


def cosine_decay_with_warmup(lr: float, step_each_epoch: int, epochs: int = 120, warmup_epochs: float = 5) -> Schedule:
    """Return a schedule that rises linearly and then falls along a cosine, as in PaddlePaddle's image models.

    Args:
        lr: The rate at the end of the warm-up.
        step_each_epoch: The steps in one epoch.
        epochs: The cosine's length. It counts from the end of the warm-up, so the last step's rate is not quite 0.
        warmup_epochs: The length of the rise from 0.
    """
    _require_positive(step_each_epoch=step_each_epoch, epochs=epochs)
    warmup = warmup_epochs * step_each_epoch

    def schedule(step: int) -> float:
        if step < warmup:
            return lr * step / warmup
        return lr * (math.cos((step - warmup) * math.pi / (epochs * step_each_epoch)) + 1) / 2

    return schedule
