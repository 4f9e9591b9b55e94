"""Finds, loads and calls the C library that suits this processor."""

import array
import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

PLAIN = "plain"
Argument = Tensor | array.array | bytes | int | float | None
Shape = tuple[int, int, int, int]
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
        return "they were not built; that needs GCC or clang, on Linux or macOS, when netcarve is installed"
    try:
        library = ctypes.CDLL(str(path))
        library.use_threads(ctypes.CDLL(torch._C.__file__).torch_parallel_for)  # see csrc/threads.h
    except (OSError, AttributeError) as error:
        return f"they do not load beside this PyTorch build: {error}"
    return library


@functools.cache
def _best_built() -> str:
    """An old compiler may have built only the lesser instruction sets."""
    return next((name for name in runnable() if not isinstance(_load(name), str)), runnable()[0])


def _requested() -> str:
    return _forced or os.environ.get("NETCARVE_KERNELS") or _best_built()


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


def fixed() -> AbstractContextManager:
    """Keep the present instruction set within a block, so that each call need not read the environment."""
    return using(_requested())


@contextmanager
def using(name: str) -> Iterator[None]:
    """Use the instruction set `name` within a block, or PyTorch's own operations if it is not available."""
    global _forced
    before, _forced = _forced, name
    try:
        yield
    finally:
        _forced = before


def multiplies_pairs() -> bool:
    """Return whether the kernels in use have an instruction for dot products of bfloat16 values."""
    return instruction_set() == "avx512" and torch.cpu._is_avx512_bf16_supported()


def is_in_pairs(dtype: torch.dtype) -> bool:
    """Return whether the dense products of a result of this type are of bfloat16 values."""
    return dtype == torch.bfloat16 and multiplies_pairs()


def computing_dtype() -> torch.dtype:
    """Return the type that a convolution of float32 weights gives on a CPU: autocast's, if that is on."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


def is_readable(x: Tensor) -> bool:
    """Return whether a tensor is pictures in plain memory, in one of the two types that the kernels read."""
    return _is_plain(x) and x.ndim == 4 and x.dtype in (torch.float32, torch.bfloat16) and x.numel() > 0


def is_cpu_float32(tensor: Tensor) -> bool:
    return _is_plain(tensor) and tensor.dtype == torch.float32


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided


def suits(pictures: Iterable[Tensor], weights: Tensor) -> bool:
    """Return whether kernels are in use, and may read these pictures in the type that a convolution would give."""
    dtype = computing_dtype()
    are_readable = all(is_readable(x) and x.dtype == dtype for x in pictures)
    return are_readable and is_cpu_float32(weights) and instruction_set() != PLAIN


def _function(name: str) -> Any:
    return getattr(_load(instruction_set()), name)


def padded(count: int) -> int:
    """Round a count of channels up to whole vectors."""
    return count + -count % _function("lanes")()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def call(name: str, *arguments: Argument) -> None:
    """Run a kernel. Every kernel takes the thread count last."""
    if _function(name)(*map(_to_c, (*arguments, torch.get_num_threads()))):
        raise MemoryError(f"The {name} kernel could not allocate its scratch memory.")


def _to_c(value: Argument) -> object:
    if isinstance(value, bytes):
        return value
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_double(value)
    if isinstance(value, array.array):
        return ctypes.c_void_p(value.buffer_info()[0])
    return ctypes.c_void_p(address(value))


def kernel_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Mark the `backward` of a kernel. It runs on the instruction set that its `forward` noted as `ctx.kernels`."""

    @once_differentiable
    @functools.wraps(backward)
    def on_the_same_kernels(ctx: Any, *gradients: Any) -> Any:
        if ctx.kernels == _forced:
            return backward(ctx, *gradients)
        with using(ctx.kernels):
            return backward(ctx, *gradients)

    return on_the_same_kernels


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return an N x C x H x W tensor as the kernels write it, whatever PyTorch's defaults are."""
    return torch.empty(shape, dtype=dtype, device="cpu", memory_format=torch.channels_last)
