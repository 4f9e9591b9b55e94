"""Forward and backward time of each native kernel, against its plain twin in channels-last.

python benchmarks/kernels.py
"""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from netcarve import kernels
from netcarve.engine import host

BATCH, ROUNDS = 256, 15


def tensor(*shape: int) -> Tensor:
    return torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()


def compare(name: str, function: Callable[..., Tensor], *inputs: Tensor) -> None:
    upstream, leaves = torch.randn_like(function(*inputs)), [x for x in inputs if x.requires_grad]
    times: dict[str, list[float]] = {kernels.instruction_set(): [], "plain": []}
    for _ in range(ROUNDS):
        for way, each in times.items():
            with kernels.using(way):
                start = time.perf_counter()
                torch.autograd.grad(function(*inputs), leaves, upstream)
                each.append(1000 * (time.perf_counter() - start))
    native, plain = map(statistics.median, times.values())
    print(f"{name:46} {native:6.1f} ms against {plain:6.1f} ms: {plain / native:4.1f}x")


def main() -> None:
    print(kernels.describe())
    pictures = tensor(BATCH, 3, 32, 32).detach()
    compare(
        "stem 3 to 32 and pool, 32x32", lambda x, w: kernels.conv2d(x, w, 1, 1, pool=2), pictures, tensor(32, 3, 3, 3)
    )
    for width, side in ((32, 16), (64, 8), (128, 4)):
        inputs = tensor(BATCH, width, side, side), tensor(width, width, 3, 3)
        compare(f"3x3, {width} channels, {side}x{side}", lambda x, w: kernels.conv2d(x, w, 1, 1), *inputs)
    for size, dilation in ((3, 1), (5, 1), (5, 2)):
        geometry = (1, size // 2 * dilation, dilation, 96)
        name, inputs = (
            f"depthwise {size}x{size}, dilation {dilation}, 96 channels, 8x8",
            (tensor(BATCH, 96, 8, 8), tensor(96, 1, size, size)),
        )
        compare(name, lambda x, w, geometry=geometry: kernels.conv2d(x, w, *geometry), *inputs)
    x, vectors = tensor(BATCH, 32, 16, 16), [torch.ones(32) for _ in range(4)]
    compare(
        "batch norm and SiLU, 32 channels, 16x16", lambda x: kernels.batch_norm(x, *vectors, True, activation="silu"), x
    )
    compare("max pool, 32 channels, 16x16", lambda x: kernels.max_pool(x, (2, 2)), x)


if __name__ == "__main__":
    with host.keeping_memory(True):
        main()
