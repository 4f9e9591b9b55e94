"""Searches a data set for near-duplicates, one cell of pictures at a time, so that the time grows linearly.

Only pictures of one class are compared. Those of different classes cannot give each other's label away.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from netcarve.data import linking
from netcarve.data.dataset import Split
from netcarve.data.near_duplicates import candidates
from netcarve.data.near_duplicates.cell import Cell, Effort, thumbnail_blocks
from netcarve.data.read_options import Progress

VERSION = 4  # part of the name of a result in the cache
LEAST_SIDE = 16  # smaller pictures have too little detail to tell copies from look-alikes
ACTIVITY = "looking for near-duplicates"
_CELL = 8192  # pictures
_PARTITIONS = 3  # of a class that is larger than a cell. Each parts other pairs.
_BLOCK = 128  # pictures that are worked on at once
_FULL_OF_COPIES = 0.12  # of the pictures gained a sure link, each of which joins two
_QUICK = Effort(by_signature=16, most_aligned=6, most_failures=2)
_DEEP = Effort(by_signature=96, most_aligned=8, most_failures=5)  # in such data, for a picture that has found few
# Aligning is slow. It stops in a cell once a sample shows that few pictures there have a moved copy. The larger the
# data, the more there must be for it to go on: one in a hundred up to 2,000 pictures, and one in five from 40,000.
_SAMPLE = 1000  # over all cells
_LEAST_YIELD, _MOST_ASKED_YIELD, _YIELD_PER_PICTURE = 0.01, 0.2, 5e-6


class _Round(NamedTuple):
    """Cells that share no picture, each as the positions of its pictures."""

    cells: list[np.ndarray]
    is_last: bool  # whether no later round has these pictures, so that one with few copies by now is worth more effort


class Outcome(NamedTuple):
    groups: np.ndarray  # as in `linking`
    missed: float  # about how many more pictures a search to the end would have linked


@torch.no_grad()
def find_groups(
    pictures: Split, groups: np.ndarray, first_query: int, side: float, is_thorough: bool, progress: Progress
) -> Outcome:
    """Join the groups of pictures that are near-duplicates.

    Args:
        pictures: In the order of their files.
        groups: Those that are known already.
        first_query: Partners are sought for the pictures from this position on.
        side: The side of a square with as many pixels of true detail as a picture has.
        is_thorough: Whether to align every picture, however few moved copies a sample shows.
        progress: Is told how far the search is.
    """
    thumbnail_side = 48 if side >= 44 else 32
    least_yield = 0 if is_thorough else min(max(_YIELD_PER_PICTURE * len(pictures), _LEAST_YIELD), _MOST_ASKED_YIELD)
    rounds = [
        _Round([positions for positions in cells if positions.max() >= first_query], is_last)
        for cells, is_last in _rounds(pictures, thumbnail_side)
    ]
    total = sum(len(positions) for cells, _ in rounds for positions in cells)
    done = 0
    missed = np.zeros(len(pictures))  # for each picture, the chance
    for cells, is_last in rounds:
        sizes = linking.sizes(groups)
        partners = np.arange(len(pictures))
        for positions in cells:
            cell = Cell(pictures.take(positions), groups[positions], thumbnail_side)
            # A picture also stands for its share of those in its group that are in other cells.
            shares = sizes[positions] / linking.sizes(cell.groups.numpy())
            queries = np.random.default_rng(0).permutation(np.flatnonzero(positions >= first_query))
            blocks = torch.from_numpy(queries).split(_BLOCK)
            for block in blocks:
                cell.link_equal(block)
            found = aligned = 0
            for block in blocks:
                found += cell.link_moved(block, _QUICK)
                aligned += len(block)
                if aligned >= _SAMPLE * len(positions) / total and found < least_yield * aligned:
                    missed[positions[queries[aligned:]]] = found / aligned
                    break
                if found >= least_yield * aligned:  # or the time so far would be no guide to the rest
                    progress(ACTIVITY, (done + len(positions) * aligned / len(queries)) / total)
            is_grouped = linking.sizes(cell.groups.numpy()) > 1
            if found >= _FULL_OF_COPIES * aligned or is_grouped.mean() >= 2 * _FULL_OF_COPIES:
                cell.link_likely()
                if is_last:
                    _search_deeply(cell, queries, shares)
            partners[positions] = positions[cell.groups.numpy()]
            done += len(positions)
            progress(ACTIVITY, done / total)
        groups = linking.combined(groups, partners)  # once a round, since it takes time for every picture
    return Outcome(groups, float(missed.sum()))


def _search_deeply(cell: Cell, queries: np.ndarray, shares: np.ndarray) -> None:
    """Look harder for copies of the queries whose groups have at most half as many pictures as the larger groups."""
    groups = cell.groups.numpy()
    sizes = np.bincount(groups, shares).round()[groups]
    stragglers = queries[sizes[queries] <= np.quantile(sizes, 0.75) / 2]
    for block in torch.from_numpy(stragglers).split(_BLOCK):
        cell.link_moved(block, _DEEP)
    cell.link_likely()


def _rounds(pictures: Split, side: int) -> list[_Round]:
    """Divide the pictures into cells. Small classes share one. A large class is divided anew in each round."""
    by_class = np.split(np.argsort(pictures.labels, kind="stable"), np.cumsum(np.bincount(pictures.labels))[:-1])
    rounds = [_Round([], is_last=number == _PARTITIONS) for number in range(_PARTITIONS + 1)]
    rounds[-1].cells.extend(_gathered([positions for positions in by_class if 1 < len(positions) <= _CELL]))
    for positions in by_class:
        if len(positions) > _CELL:
            for one_round, cells in zip(rounds, _divisions(pictures.take(positions), side)):
                one_round.cells.extend(positions[cell] for cell in cells)
    return rounds


def _gathered(classes: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield cells of whole classes, given the positions of each class's pictures."""
    waiting = np.zeros(0, np.int64)
    for positions in classes:
        if len(waiting) and len(waiting) + len(positions) > _CELL // 4:
            yield waiting
            waiting = waiting[:0]
        waiting = np.concatenate([waiting, positions])
    if len(waiting):
        yield waiting


def _divisions(pictures: Split, side: int) -> Iterator[list[np.ndarray]]:
    """Divide a large class into cells several times: by the order of its files, and then by its signatures."""
    yield np.array_split(np.arange(len(pictures)), math.ceil(len(pictures) / _CELL))
    signatures = torch.cat([candidates.signatures(block.float()) for block in thumbnail_blocks(pictures, side)])
    vectors = candidates.whitened(signatures).numpy()
    rng = np.random.default_rng(0)
    for _ in range(_PARTITIONS):
        yield candidates.partition(vectors, _CELL, rng)
