"""All the pictures that a run may train on, in one feed."""

from dataclasses import dataclass

import numpy as np

from netcarve.data.batches import Feed
from netcarve.data.dataset import Split

HANDFUL = 6


def _places_in_class(labels: np.ndarray) -> np.ndarray:
    """Return, for each picture, how many of its class come before it."""
    by_class = np.argsort(labels, kind="stable")
    places = np.empty(len(labels), int)
    places[by_class] = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return places


def sample_of_every_class(labels: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of `count` pictures, drawn from the classes in turn.

    `weights` has an entry for each picture. A class of weight 3 is drawn three times as often, and ahead of the others.
    """
    shuffled = np.random.default_rng(0).permutation(len(labels))
    turns = _places_in_class(labels[shuffled]) / weights[shuffled]
    return shuffled[np.lexsort((-weights[shuffled], turns))[:count]]


@dataclass(frozen=True)
class Pool:
    """The training pictures, then the validation pictures, and then any unlabelled ones. Never the test pictures.

    Attributes:
        feed: Serves them all. A *position* is a picture's place in it.
        train_count: The number of training pictures.
        validation_count: The number of validation pictures.
        is_balanced: Whether training shows every class equally often.
    """

    feed: Feed
    train_count: int
    validation_count: int
    is_balanced: bool

    @property
    def train(self) -> np.ndarray:
        return np.arange(self.train_count)

    @property
    def validation(self) -> np.ndarray:
        return np.arange(self.validation_count) + self.train_count

    @property
    def labelled(self) -> np.ndarray:
        return np.arange(self.train_count + self.validation_count)

    @property
    def unlabelled(self) -> np.ndarray:
        return np.arange(len(self.labelled), len(self.feed))

    def weighted(self, positions: np.ndarray) -> np.ndarray:
        """Repeat pictures' positions until each class is as frequent as the metric counts it."""
        if not self.is_balanced:
            return positions
        split = self.feed.split
        return Split(split.store, positions, split.labels[positions]).balanced().rows

    def sample(self, count: int) -> np.ndarray:
        """Return the positions of at most `count` labelled pictures, and the start of any larger sample.

        It takes a handful of each class in turn. A picture that is left out can be classified only by others of its
        class, so a small sample of some classes says more than one of all.
        """
        rng = np.random.default_rng(0)
        shuffled = rng.permutation(self.labelled)
        labels = self.feed.split.labels[shuffled]
        turns = rng.permutation(labels.max() + 1)[labels]
        return shuffled[np.lexsort((turns, _places_in_class(labels) // HANDFUL))[:count]]
