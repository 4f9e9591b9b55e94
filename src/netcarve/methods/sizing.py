"""Rules of thumb that size a run to its data, its device and its budget, and the notes that explain them."""

import math

from netcarve.engine.runtime import Runtime
from netcarve.limits import Limits
from netcarve.models.space import Shapes
from netcarve.units import format_count, format_seconds


def two_digits(amount: float) -> int:
    return int(float(f"{amount:.2g}"))


def default_macs(shapes: Shapes) -> int:
    """Return about 20,000 MACs for each pixel, within what trains well on a laptop."""
    return two_digits(min(max(20_000 * shapes.side**2, 2e6), 100e6))


def batch_size(pictures: int, samples: float, shapes: Shapes, runtime: Runtime) -> int:
    """Return a batch that keeps the hardware busy, yet leaves enough steps to an epoch and to the run.

    `pictures` is the size of the training split, and `samples` is how many the whole run will train on.
    """
    if runtime.device == "cpu":
        busy = 256 * max(1, runtime.threads * runtime.processes // 4)
        steps_per_epoch = 24
    else:
        busy = 1024 * runtime.processes
        steps_per_epoch = 8
    busy_at_this_size = busy * min(1, 64**2 / shapes.side**2)
    size = max(16, min(busy_at_this_size, pictures / steps_per_epoch, samples / 1200))
    return min(2 ** math.floor(math.log2(size)), max(pictures, 2))


def enough_samples(pictures: int) -> float:
    """Return how many samples train a network well: about 5 epochs of 50,000 pictures, or 60 of 300."""
    return 1000 * math.sqrt(pictures)


def default_budget_note(seconds: float) -> str:
    return f"No budget given: using --time {format_seconds(seconds)}."


def lower_aim_note(limits: Limits) -> str:
    return f"Aiming at {format_count(limits.macs or 0)} MACs: a larger network would not finish learning in this time."
