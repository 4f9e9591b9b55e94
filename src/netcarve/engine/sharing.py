"""Which samples each of several processes takes.

If all have the same first batch, they read the same data, and each takes its part of every batch. Otherwise each
has data of its own, as under a DistributedSampler, and one that runs out waits on the others' steps.
"""

import functools
import logging
import pickle
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DistributedSampler

from netcarve.engine import nested, processes
from netcarve.engine.snapshots import all_random_state, random_state, set_all_random_state
from netcarve.patching import patch_forward
from netcarve.wrappers import wrappers

log = logging.getLogger(__name__)
NO_BATCH: tuple = (None, None)  # known by its identity


def _checksum(batch: Any) -> int:
    def of(tensor: torch.Tensor) -> int:
        return zlib.crc32(tensor.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data)

    try:
        return zlib.crc32(pickle.dumps(nested.map_tensors(of, batch)))  # with any arrays and text
    except (pickle.PicklingError, TypeError, AttributeError):
        return hash(tuple(map(of, nested.tensors_in(batch))))


def sampler_of(data: Any) -> DistributedSampler | None:
    samplers = (getattr(owner, "sampler", None) for owner in (data, getattr(data, "batch_sampler", None)))
    return next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)


class Sharing:
    """One engine's share of the work."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.team, self.device = model, processes.Team(), torch.device("cpu")
        self.same: bool | None = None  # whether all read the same data; None until its first batch
        self.data: Any = None

    @contextmanager
    def running(self, device: torch.device, data: Any) -> Iterator[None]:
        """All start from the random state of the first, so that they shuffle and draw paths alike."""
        self.team, self.device, self.data, self.same = processes.team(), device, data, None
        bypassed: dict[nn.Module, Any] = {  # their own messages would hang on a changing path, or on a retry
            wrapper: wrapper.module
            for wrapper in wrappers(self.model)
            if isinstance(wrapper, nn.parallel.DistributedDataParallel)
        }
        if self.team.size > 1:
            self._draw_alike()
            norms = [module for module in self.model.modules() if isinstance(module, nn.SyncBatchNorm)]
            bypassed |= {norm: functools.partial(nn.modules.batchnorm._BatchNorm.forward, norm) for norm in norms}
            if norms and self.model.training:
                log.warning("SyncBatchNorm normalises each process's samples by themselves here.")
        with patch_forward(bypassed):
            yield

    def _draw_alike(self) -> None:
        first = self.team.gather(all_random_state(self.device) if self.team.leads else None)[0]
        set_all_random_state(first, self.device)

    def length(self, own: int | None) -> int | None:
        """The batches of an epoch, if all agree on them."""
        return own if len(set(processes.team().gather(own))) == 1 else None

    def batches(self, own: Iterator[Any]) -> Iterator[Any]:
        return own if self.team.size == 1 else self._in_step(own)

    def _in_step(self, own: Iterator[Any]) -> Iterator[Any]:
        while True:
            self.decide(batch := next(own, NO_BATCH))
            if not (batch is not NO_BATCH if self.same else self.agree([batch is not NO_BATCH])[0]):
                return
            yield batch

    def decide(self, batch: Any) -> None:
        if self.same is None:
            found = self.team.gather((0, 0) if batch is NO_BATCH else (nested.batch_size(batch), _checksum(batch)))
            self.same = len(set(found)) == 1 and self._sampler is None
            count = found[0][0] if self.same else sum(size for size, _ in found)
            log.info("%d processes on %s devices share a global batch of %d.", self.team.size, self.device.type, count)

    def agree(self, values: list[Any]) -> list[float]:
        """The largest of each value. A random state that has drifted, as by dropout on unequal parts, is set right."""
        with torch._C.DisableTorchFunction():  # the state is on the host, so an audit need not list this
            mark = zlib.crc32(b"".join(x.numpy().tobytes() for x in random_state(self.device).values()))
        numpy: Any = np.random.get_state()
        mark = hash((mark, random.getstate()[1], zlib.crc32(numpy[1]), numpy[2])) % 2**48
        *found, highest, lowest = self.team.most([*values, mark, -mark])
        if highest != -lowest:
            self._draw_alike()
        return found

    def part(self, size: int, least: int) -> tuple[slice, bool]:
        """This process's rows of a shared batch, and whether they count: one that is left over repeats another's."""
        parts = max(1, min(self.team.size, size // least))
        index = self.team.rank % parts
        return slice(size * index // parts, size * (index + 1) // parts), self.team.rank < parts

    @property
    def _sampler(self) -> DistributedSampler | None:
        return sampler if (sampler := sampler_of(self.data)) is not None and sampler.num_replicas > 1 else None

    def genuine(self) -> int | None:
        """How many of this process's samples are not a DistributedSampler's padding."""
        sampler: Any = self._sampler
        return None if sampler is None else len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
