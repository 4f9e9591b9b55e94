"""Links the near-duplicates among some thousand pictures, any two of which may be compared."""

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

_MOST_AT_ONCE, _BYTES_AT_ONCE = 512, 4_000_000
# A picture's partners: the nearest by signature and by layout, and its neighbours in the order of the files.
_BY_LAYOUT = 3
_NEIGHBOURS = (-2, -1, 1, 2)
_SAME_LAYOUT = 0.97
_PRIOR_WEIGHT = 0.2  # of the signatures' correlation, beside that in the best pose
_LARGEST_LIKELY_GROUP = 10


class Effort(NamedTuple):
    """How hard to look for a picture's moved copies."""

    by_signature: int  # partners
    most_aligned: int  # of all the partners
    most_failures: int


def thumbnail_blocks(pictures: Split, side: int) -> Iterator[Tensor]:
    size = max(1, min(_MOST_AT_ONCE, _BYTES_AT_ONCE // math.prod(pictures.store.shape[1:])))
    for start in range(0, len(pictures), size):
        yield thumbnails(pictures.take(slice(start, start + size)).pixels(), side)


class Cell:
    """The pictures' thumbnails and descriptions, with the links that have been found.

    Attributes:
        groups: For each picture, the position in the cell of the first one that it is linked with.
    """

    def __init__(self, pictures: Split, groups: np.ndarray, side: int) -> None:
        self.groups = torch.from_numpy(linking.by_value(groups))
        self.labels = torch.from_numpy(pictures.labels)
        self._likely: list[tuple[float, int, int]] = []  # the evidence, and the two pictures
        described = []
        for block in thumbnail_blocks(pictures, side):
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

    def link_moved(self, queries: Tensor, effort: Effort) -> int:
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
                evidence = found.evidence[found.is_likely]
                self._likely += zip(evidence.tolist(), queries[likely].tolist(), partner[likely].tolist())
                has_gained[copies] = True
                failures[tried[~(found.is_copy | found.is_likely)]] += 1
        return int(has_gained.sum())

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
