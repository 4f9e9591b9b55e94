"""The random numbers that augment a batch."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator


class Draws(NamedTuple):
    """Draws a number for each of a batch's `size` pictures, and returns those of some `rows`.

    A picture thus gets the same numbers however the batch is divided among processes.
    """

    rng: Generator
    size: int
    rows: slice | np.ndarray

    def uniform(self, low: float = 0, high: float = 1) -> np.ndarray:
        return self.rng.uniform(low, high, self.size)[self.rows]

    def integers(self, low: int, high: int) -> np.ndarray:
        return self.rng.integers(low, high, self.size)[self.rows]

    def beta(self, a: float, b: float) -> np.ndarray:
        return self.rng.beta(a, b, self.size)[self.rows]
