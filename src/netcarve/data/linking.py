"""Groups of pictures, as an array that gives each picture the position of the first one in its group."""

from collections.abc import Hashable, Iterable

import numpy as np


def by_value(values: np.ndarray) -> np.ndarray:
    """Return the groups of equal values."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def by_key(keys: Iterable[Hashable]) -> np.ndarray:
    """Return the groups of equal keys. A picture whose key is empty or None stands alone."""
    first: dict[Hashable, int] = {}
    return np.array([first.setdefault(key, row) if key else row for row, key in enumerate(keys)], np.int64)


def linked(groups: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the groups after each picture of `first` is linked with that of `second`."""
    is_new = groups[first] != groups[second]
    if not is_new.any():
        return groups
    from scipy.sparse import coo_array, csgraph

    ends = groups[first[is_new]].astype(np.int32), groups[second[is_new]].astype(np.int32)
    graph = coo_array((np.ones(len(ends[0])), ends), shape=(len(groups), len(groups)))
    _, components = csgraph.connected_components(graph, directed=False)
    return by_value(components[groups])


def combined(groups: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the smallest groups that part no group of either kind."""
    return linked(groups, np.arange(len(others)), others)


def sizes(groups: np.ndarray) -> np.ndarray:
    """Return the size of each picture's group."""
    return np.bincount(groups)[groups]
