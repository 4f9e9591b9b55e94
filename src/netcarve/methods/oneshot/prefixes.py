"""Lets candidates that begin alike share the outputs of their first blocks."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from netcarve.kernels.in_place import versions
from netcarve.patching import patch_forward
from netcarve.space.choice import Choice
from netcarve.space.layers import Elastic
from netcarve.space.values import Variable


def _choices_in(module: nn.Module) -> list[Choice]:
    return [inner for inner in module.modules() if isinstance(inner, Choice)]


def _blocks(module: nn.Module, loose: list[Choice]) -> Iterator[nn.Module]:
    """Yield the largest parts that are one choice or have none. Add the choices that lie in no block to `loose`."""
    for child in module.children():
        if isinstance(child, Variable):
            loose += _choices_in(child)
        elif isinstance(child, Choice | Elastic):
            yield child
        elif _choices_in(child) or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _blocks(child, loose)
        else:
            yield child


class _Cached(NamedTuple):
    key: Any  # the block and its selections
    output: Tensor
    version: int  # of the output, which a later layer may overwrite


class Prefixes:
    """Caches, for each batch, the output of every block of the last path, up to `most` bytes for each picture.

    The bound is per picture so that all batches cache the same blocks.

    A block is skipped while it, and all that ran before it, have the selections that they had then. Its batch
    norms still hold the statistics of that pass. So the model's forward may be any code that is repeatable.
    """

    def __init__(self, model: nn.Module, most: float) -> None:
        self.loose: list[Choice] = []
        self.blocks = {block: _choices_in(block) for block in _blocks(model, self.loose)}
        owners = Counter(inner for block in self.blocks for inner in block.modules() if inner._buffers)
        # Statistics that two blocks share would be those of whichever ran last.
        self.most = most if max(owners.values(), default=1) == 1 else 0
        self.lanes: dict[Hashable, list[_Cached]] = {}  # the cache of each batch
        self.skipped = self._pictures = 0
        self._lane: list[_Cached] | None = None
        self._ran: list[nn.Module] = []
        self._inside_block = False

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """Within this block, the model's blocks look for a cached output before they run."""
        forwards = {block: functools.partial(self._call, block, block.forward) for block in self.blocks}
        with patch_forward(forwards, repatch=True):
            yield

    def begin(self, batch: Hashable | None, pictures: int) -> None:
        """Say which batch the next pass is of, and its size. None stands for one that will not come again."""
        self._lane = None if batch is None else self.lanes.setdefault(batch, [])
        self._ran = []
        self._pictures = pictures

    def _call(self, block: nn.Module, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        lane = self._lane
        if lane is None or self._inside_block:
            return forward(*inputs, **options)
        if block in self._ran and next(block.buffers(), None) is not None:
            self.most = 0  # the statistics of a block that runs twice would be those of its last run
            for other in self.lanes.values():
                other.clear()
        index = len(self._ran)
        self._ran.append(block)
        choices = self.blocks[block] + self.loose if index == 0 else self.blocks[block]
        key = (block, [choice.selection for choice in choices])
        if index < len(lane) and lane[index].key == key and lane[index].output._version == lane[index].version:
            self.skipped += 1
            return lane[index].output
        del lane[index:]
        before = versions((inputs, options))
        self._inside_block = True
        try:
            output = forward(*inputs, **options)
        finally:
            self._inside_block = False
        if versions((inputs, options)) != before:  # skipping this block would leave out its change to them
            return output
        room = self.most * self._pictures - sum(cached.output.nbytes for cached in lane)
        if index == len(lane) and isinstance(output, Tensor) and output.nbytes <= room:
            lane.append(_Cached(key, output, output._version))
        return output
