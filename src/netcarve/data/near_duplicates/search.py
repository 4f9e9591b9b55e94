"""Searches a data set for near-duplicates, one cell of pictures at a time, so that the time grows linearly.

Only pictures of one class are compared. Those of different classes cannot give each other's label away.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from netcarve.data import linking
from netcarve.data.dataset import Split
from netcarve.data.near_duplicates import alignment, candidates, verdict
from netcarve.data.near_duplicates.filters import blur, thumbnails
from netcarve.data.read_options import Progress

VERSION = 3  # part of the name of a result in the cache
LEAST_SIDE = 16  # smaller pictures have too little detail to tell copies from look-alikes
ACTIVITY = "looking for near-duplicates"
_CELL = 8192  # pictures
_PARTITIONS = 3  # of a class that is larger than a cell. Each parts other pairs.
_BLOCK = 128  # pictures that are worked on at once
_BYTES_AT_ONCE = 4_000_000
# A picture's partners: the nearest by signature and by layout, and its neighbours in the order of the files.
_BY_LAYOUT = 3
_SAME_LAYOUT = 0.97
_NEIGHBOURS = (-2, -1, 1, 2)
_FULL_OF_COPIES = 0.12  # of the pictures gained a sure link, each of which joins two
_LARGEST_LIKELY_GROUP = 10
_PRIOR_WEIGHT = 0.2  # of the signatures' correlation, beside that in the best pose
# Aligning is slow. It stops in a cell once a sample shows that few pictures there have a moved copy. The larger the
# data, the more there must be for it to go on: one in a hundred up to 2,000 pictures, and one in five from 40,000.
_SAMPLE = 1000  # over all cells
_LEAST_YIELD, _MOST_ASKED_YIELD, _YIELD_PER_PICTURE = 0.01, 0.2, 5e-6


class _Effort(NamedTuple):
    by_signature: int  # partners
    most_aligned: int  # of all the partners
    most_failures: int


_QUICK = _Effort(16, 6, 2)
_DEEP = _Effort(96, 8, 5)  # in data that is full of copies, for a picture that has found few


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
    cells = [cell for cell in _cells(pictures, thumbnail_side) if cell.max() >= first_query]
    total = sum(map(len, cells))
    done = 0
    missed = np.zeros(len(pictures))  # for each picture, the chance
    for positions in cells:
        cell = _Cell(pictures.take(positions), groups[positions], thumbnail_side)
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
            for block in cell.stragglers(torch.from_numpy(queries)).split(_BLOCK):
                cell.link_moved(block, _DEEP)
            cell.link_likely()
        groups = linking.linked(groups, positions, positions[cell.groups.numpy()])
        done += len(positions)
        progress(ACTIVITY, done / total)
    return Outcome(groups, float(missed.sum()))


def _cells(pictures: Split, side: int) -> Iterator[np.ndarray]:
    """Yield the positions of each cell: some whole classes, or a part of a large class."""
    by_class = np.split(np.argsort(pictures.labels, kind="stable"), np.cumsum(np.bincount(pictures.labels))[:-1])
    waiting = np.zeros(0, np.int64)
    for positions in by_class:
        if len(positions) > _CELL:
            yield from _parts_of_class(pictures.take(positions), positions, side)
        elif len(positions) > 1:
            if len(waiting) and len(waiting) + len(positions) > _CELL // 4:
                yield waiting
                waiting = waiting[:0]
            waiting = np.concatenate([waiting, positions])
    if len(waiting):
        yield waiting


def _parts_of_class(pictures: Split, positions: np.ndarray, side: int) -> Iterator[np.ndarray]:
    """Divide a large class several times: by the order of its files, and then by its signatures."""
    yield from np.array_split(positions, math.ceil(len(positions) / _CELL))
    signatures = torch.cat([candidates.signatures(block.float()) for block in _thumbnail_blocks(pictures, side)])
    vectors = candidates.whitened(signatures).numpy()
    rng = np.random.default_rng(0)
    for _ in range(_PARTITIONS):
        yield from (positions[part] for part in candidates.partition(vectors, _CELL, rng))


def _thumbnail_blocks(pictures: Split, side: int) -> Iterator[Tensor]:
    size = max(1, min(4 * _BLOCK, _BYTES_AT_ONCE // math.prod(pictures.store.shape[1:])))
    for start in range(0, len(pictures), size):
        yield thumbnails(pictures.take(slice(start, start + size)).pixels(), side)


class _Cell:
    """Some thousand pictures, any two of which may be compared.

    Attributes:
        groups: For each picture, the position in the cell of the first one that it is linked with.
    """

    def __init__(self, pictures: Split, groups: np.ndarray, side: int) -> None:
        _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
        self.groups = torch.from_numpy(first[inverse])
        self.labels = torch.from_numpy(pictures.labels)
        self._likely: list[tuple[float, int, int]] = []  # the evidence, and the two pictures
        described = []
        for block in _thumbnail_blocks(pictures, side):
            colours = block.float().contiguous()
            gray = colours.mean(1)
            layout = blur(gray, side / 20, 10).flatten(1)
            layout = (layout - layout.mean(1, keepdim=True)) / (layout.std(1, keepdim=True) + 1)
            described.append((gray.round().byte(), alignment.sketches(gray), candidates.signatures(colours), layout))
        self.gray, self.sketches, signatures, layouts = map(torch.cat, zip(*described))
        self.windows = alignment.flipped_windows(self.sketches)
        self.signatures = candidates.whitened(signatures)
        self.layouts = candidates.whitened(layouts)

    def link_equal(self, queries: Tensor) -> None:
        """Link pictures with those that are the same as they lie. This is quick."""
        similarity = self.layouts[queries] @ self.layouts.T
        similarity[torch.arange(len(queries)), queries] = 0
        queries = queries[similarity.amax(1) > _SAME_LAYOUT]
        is_allowed = self._may_link(queries)
        nearest = candidates.nearest(self.layouts, queries, is_allowed, _BY_LAYOUT)
        is_close = (self.layouts[queries, None] * self.layouts[nearest]).sum(2) > _SAME_LAYOUT
        rows, places = (is_close & is_allowed.gather(1, nearest)).nonzero().unbind(1)
        if len(rows):
            first, second = queries[rows], nearest[rows, places]
            are_equal = verdict.are_equal(self.gray[first].float(), self.gray[second].float())
            self._link(first[are_equal], second[are_equal])

    def link_moved(self, queries: Tensor, effort: _Effort) -> int:
        """Link pictures with those that are the same once they are aligned. Return how many gained a link."""
        if not len(queries):
            return 0
        partners, is_allowed = self._partners(queries, effort.by_signature)
        priors = _PRIOR_WEIGHT * (self.signatures[queries, None] * self.signatures[partners]).sum(2)
        priors[~is_allowed] = -math.inf
        places, transforms = alignment.best_poses(
            self.sketches[queries], self.windows[partners], priors, effort.most_aligned
        )
        is_allowed = is_allowed.gather(1, places)
        failures = torch.zeros(len(queries))
        has_gained = torch.zeros(len(queries), dtype=torch.bool)
        for rank, partner in enumerate(partners.gather(1, places).T):
            is_worth_trying = (failures < effort.most_failures) & is_allowed[:, rank]
            tried = (is_worth_trying & (self.groups[queries] != self.groups[partner])).nonzero()[:, 0]
            if len(tried):
                pair = self.gray[queries[tried]].float(), self.gray[partner[tried]].float()
                found = verdict.compare(*pair, alignment.refined(*pair, transforms[tried, rank]))
                copies, likely = tried[found.is_copy], tried[found.is_likely]
                self._link(queries[copies], partner[copies])
                self._likely += zip(
                    *(x.tolist() for x in (found.evidence[found.is_likely], queries[likely], partner[likely]))
                )
                has_gained[copies] = True
                failures[tried[~(found.is_copy | found.is_likely)]] += 1
        return int(has_gained.sum())

    def stragglers(self, queries: Tensor) -> Tensor:
        """Return the queries whose groups have at most half as many pictures as the larger groups have."""
        sizes = self.groups.bincount()[self.groups]
        return queries[sizes[queries] <= sizes.float().quantile(0.75) / 2]

    def link_likely(self) -> None:
        """Link the pairs that are likely copies, the likeliest first, as long as their groups stay small."""
        groups = self.groups.numpy().copy()
        for _, first, second in sorted(self._likely, reverse=True):
            if groups[first] != groups[second]:
                members = (groups == groups[first]) | (groups == groups[second])
                if members.sum() <= _LARGEST_LIKELY_GROUP:
                    groups[members] = min(groups[first], groups[second])
        self.groups = torch.from_numpy(groups)

    def _partners(self, queries: Tensor, by_signature: int) -> tuple[Tensor, Tensor]:
        """Return the positions of each query's partners, and which of those are worth comparing."""
        is_allowed = self._may_link(queries)
        proposed = [
            candidates.nearest(self.signatures, queries, is_allowed, by_signature),
            candidates.nearest(self.layouts, queries, is_allowed, _BY_LAYOUT),
            (queries[:, None] + torch.tensor(_NEIGHBOURS)).clamp(0, len(self.labels) - 1),
        ]
        partners = torch.cat(proposed, 1).sort(1).values
        is_repeated = partners.diff(dim=1, prepend=partners[:, :1] - 1) == 0
        return partners, is_allowed.gather(1, partners) & ~is_repeated

    def _may_link(self, queries: Tensor) -> Tensor:
        """Return, for each query, which pictures are of its class and not yet in its group."""
        return (self.labels[queries, None] == self.labels) & (self.groups[queries, None] != self.groups)

    def _link(self, first: Tensor, second: Tensor) -> None:
        self.groups = torch.from_numpy(linking.linked(self.groups.numpy(), first.numpy(), second.numpy()))
