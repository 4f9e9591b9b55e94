"""Finds, loads and calls the C library that suits this processor."""

import array
import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

PLAIN = "plain"
Argument = Tensor | array.array | int | float | None
_forced: str | None = None


def runnable() -> list[str]:
    """Return the instruction sets that this processor has, best first."""
    capability = torch.backends.cpu.get_cpu_capability()
    return [*{"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(capability, []), "portable"]


@functools.cache
def _load(name: str) -> ctypes.CDLL | str:
    """Return the library, or the reason why there is none."""
    path = Path(__file__).with_name(f"lib{name}.so")
    if name not in runnable():
        return f"this processor cannot run {name!r}"
    if not path.exists():
        return "they were not built; that needs Linux and GCC when netcarve is installed"
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        return f"they do not load beside this PyTorch build: {error}"


def _requested() -> str:
    return _forced or os.environ.get("NETCARVE_KERNELS") or runnable()[0]


def instruction_set() -> str:
    """Return the kernels in use: "avx512", "avx2", "portable", or "plain" for PyTorch's own."""
    name = _requested()
    return PLAIN if isinstance(_load(name), str) else name


def describe() -> str:
    """Return a phrase that tells users which kernels are in use, and why if they are the plain ones."""
    name = _requested()
    if name == PLAIN:
        return "plain PyTorch (asked for)"
    problem = _load(name)
    return f"plain PyTorch, which is slower ({problem})" if isinstance(problem, str) else f"native, {name}"


@contextmanager
def using(name: str) -> Iterator[None]:
    """Use the instruction set `name` within a block, or PyTorch's own operations if it is not available."""
    global _forced
    before, _forced = _forced, name
    try:
        yield
    finally:
        _forced = before


def suits(x: Tensor, *others: Tensor | None) -> bool:
    """Return whether the kernels may read these tensors: plain float32 memory, with pictures in `x`."""
    return (
        x.ndim == 4
        and x.numel() > 0
        and all(is_cpu_float32(tensor) for tensor in (x, *others) if tensor is not None)
        and not torch.is_autocast_enabled("cpu")
        and instruction_set() != PLAIN
    )


def is_cpu_float32(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32


def constant(name: str) -> int:
    return getattr(_load(instruction_set()), name)()


def padded(count: int, unit: str = "lanes") -> int:
    """Round `count` up to whole vectors, or to whole tiles of the matrix product."""
    return count + -count % constant(unit)


def call(name: str, *arguments: Argument) -> None:
    """Run a kernel. Every kernel takes the thread count last."""
    values = [_to_c(argument) for argument in (*arguments, torch.get_num_threads())]
    if getattr(_load(instruction_set()), name)(*values):
        raise MemoryError(f"The {name} kernel could not allocate its scratch memory.")


def _to_c(value: Argument) -> object:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_double(value)
    if isinstance(value, array.array):
        return ctypes.c_void_p(value.buffer_info()[0])
    return ctypes.c_void_p(None if value is None else value.data_ptr())


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def empty(*shape: int) -> Tensor:
    """Return an N x C x H x W tensor as the kernels write it, whatever PyTorch's defaults are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)
