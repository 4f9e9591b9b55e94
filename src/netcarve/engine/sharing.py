"""Which samples each of several processes takes.

If all have the same first batch, they read the same data, and each takes its part of every batch. Otherwise each
has data of its own, as under a DistributedSampler, and one that runs out waits on the others' steps. netcarve's own
feeds count as the same data, but make only a process's `BatchPart`.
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

from netcarve.batch_parts import BatchPart
from netcarve.engine import nested, processes
from netcarve.engine.snapshots import all_random_state, random_state, set_all_random_state
from netcarve.patching import patch_forward
from netcarve.wrappers import wrappers

log = logging.getLogger(__name__)
NO_BATCH: tuple = (None, None)  # known by its identity


def _tensor_checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data)


def _checksum(batch: Any) -> int:
    try:
        return zlib.crc32(pickle.dumps(nested.map_tensors(_tensor_checksum, batch)))  # with any arrays and text
    except (pickle.PicklingError, TypeError, AttributeError):
        return hash(tuple(map(_tensor_checksum, nested.tensors_in(batch))))


def sampler_of(data: Any) -> DistributedSampler | None:
    samplers = (getattr(owner, "sampler", None) for owner in (data, getattr(data, "batch_sampler", None)))
    return next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)


class Sharing:
    """One engine's share of the work."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.team = processes.Team()
        self.device = torch.device("cpu")
        self.same_data: bool | None = None  # whether all read the same data; None until its first batch
        self.data: Any = None

    @contextmanager
    def running(self, device: torch.device, data: Any) -> Iterator[None]:
        """Surround a run. All start from the first's random state, so that they shuffle and draw paths alike."""
        self.team = processes.team()
        self.device, self.data = device, data
        self.same_data = None
        bypassed: dict[nn.Module, Any] = {  # their own messages would hang on a changing path, or on a retry
            wrapper: wrapper.module
            for wrapper in wrappers(self.model)
            if isinstance(wrapper, nn.parallel.DistributedDataParallel)
        }
        if self.team.size > 1:
            self._sync_random_state()
            norms = [module for module in self.model.modules() if isinstance(module, nn.SyncBatchNorm)]
            bypassed |= {norm: functools.partial(nn.modules.batchnorm._BatchNorm.forward, norm) for norm in norms}
            if norms and self.model.training:
                log.warning("SyncBatchNorm normalises each process's samples by themselves here.")
        with patch_forward(bypassed):
            yield

    def _sync_random_state(self) -> None:
        first = self.team.gather(all_random_state(self.device) if self.team.leads else None)[0]
        set_all_random_state(first, self.device)

    def length(self, local: int | None) -> int | None:
        """Return the number of batches in an epoch, or None if the processes differ on it."""
        return local if len(set(processes.team().gather(local))) == 1 else None

    def batches(self, local: Iterator[Any]) -> Iterator[Any]:
        """Return this process's batches, followed by `NO_BATCH` for as long as another process has more."""
        return local if self.team.size == 1 else self._in_step(local)

    def _in_step(self, local: Iterator[Any]) -> Iterator[Any]:
        while True:
            batch = next(local, NO_BATCH)
            self.detect_same_data(batch)
            has_batch = batch is not NO_BATCH
            any_has_batch = has_batch if self.same_data else self.agree([has_batch])[0]
            if not any_has_batch:
                return
            yield batch

    def detect_same_data(self, batch: Any) -> None:
        """Set `same_data` by comparing the processes' first batches."""
        if self.same_data is None:
            shown = batch.labels if isinstance(batch, BatchPart) else batch
            batches = self.team.gather((0, 0) if batch is NO_BATCH else (nested.batch_size(shown), _checksum(shown)))
            self.same_data = len(set(batches)) == 1 and self._sampler is None
            count = batches[0][0] if self.same_data else sum(size for size, _ in batches)
            log.info("%d processes on %s devices share a global batch of %d.", self.team.size, self.device.type, count)

    def agree(self, values: list[Any]) -> list[float]:
        """Return the maximum of each value, and realign random states that drifted, as by dropout on unequal parts."""
        with torch._C.DisableTorchFunction():  # the state is on the host, so an audit need not list this
            torch_state = zlib.crc32(b"".join(x.numpy().tobytes() for x in random_state(self.device).values()))
        numpy_state: Any = np.random.get_state()
        digest = hash((torch_state, random.getstate()[1], zlib.crc32(numpy_state[1]), numpy_state[2])) % 2**48
        *maxima, highest, minus_lowest = self.team.most([*values, digest, -digest])
        if highest != -minus_lowest:
            self._sync_random_state()
        return maxima

    def local_rows(self, size: int, smallest: int) -> tuple[slice, bool]:
        """Return this process's rows of a shared batch, and whether they count: a spare process repeats another's."""
        parts = max(1, min(self.team.size, size // smallest))
        index = self.team.rank % parts
        return slice(size * index // parts, size * (index + 1) // parts), self.team.rank < parts

    @property
    def _sampler(self) -> DistributedSampler | None:
        sampler = sampler_of(self.data)
        return sampler if sampler is not None and sampler.num_replicas > 1 else None

    def unpadded_length(self) -> int | None:
        """Return how many of this process's samples are not a DistributedSampler's padding, or None without one."""
        sampler: Any = self._sampler
        return None if sampler is None else len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
