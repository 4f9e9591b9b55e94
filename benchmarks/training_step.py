"""One forward and backward pass on netcarve's kernels, against the fastest plain PyTorch.

    python benchmarks/training_step.py [--networks Lite0 ResNet-18] [--rounds 15]

All entrants have the same network and batch, and take turns. netcarve computes as it would choose to on this machine.
Compiling is not timed, and takes some minutes at first.
"""

import argparse
import copy
import statistics
import time

import plain_pytorch
import torch
from measuring import print_row
from torch.nn import functional as F

from netcarve import kernels
from netcarve.engine import host
from netcarve.job.resources import choose_runtime
from netcarve.limits import Limits
from netcarve.models.backbones import ARCHITECTURES
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.space import Shapes
from netcarve.training.precision import family_of, fastest_arithmetic


def default_network():
    space = ElasticSpace(Shapes((3, 32, 32), 10), Limits(17_000_000))
    return space.network(space.baseline())


# How to build each, the side of its pictures, and its batch.
NETWORKS = {
    "Lite0": (lambda: ARCHITECTURES["tf_efficientnet_lite0"](3, 10), 128, 32),
    "MobileNetV3": (lambda: ARCHITECTURES["mobilenetv3_large_100"](3, 10), 128, 32),
    "MobileNetV4": (lambda: ARCHITECTURES["mobilenetv4_conv_small"](3, 10), 224, 32),
    "ResNet-18": (lambda: ARCHITECTURES["resnet18"](3, 10), 96, 32),
    "Default": (default_network, 32, 256),
}


def step_of(model, x, labels, precision):
    def step():
        model.zero_grad()
        with precision():
            loss = F.cross_entropy(model(x), labels)
        loss.backward()

    return step


def compare(name, rounds, peak):
    build, side, batch = NETWORKS[name]
    model, x, labels = build(), torch.randn(batch, 3, side, side), torch.randint(10, (batch,))
    flops = 3 * plain_pytorch.forward_flops(lambda: model(x))
    steps = {"NCHW": step_of(copy.deepcopy(model), x, labels, torch.enable_grad)}
    x = plain_pytorch.channels_last(x)
    for label, way in plain_pytorch.ways().items():
        steps[label] = step_of(way.prepare(copy.deepcopy(model)), x, labels, way.precision)
    runtime = choose_runtime("cpu", False)
    runtime = fastest_arithmetic(runtime, family_of(model)).applied_to(runtime)
    steps["netcarve"] = step_of(model.to(memory_format=torch.channels_last), x, labels, runtime.computing)
    times = {label: [] for label in steps}
    with kernels.accelerated(model):
        for _ in range(rounds + 2):
            for label, step in steps.items():
                start = time.perf_counter()
                step()
                times[label].append(time.perf_counter() - start)
    seconds = {label: statistics.median(each[2:]) for label, each in times.items()}
    cells = [f"{1000 * each:.0f} ms" for each in seconds.values()]
    mine = seconds.pop("netcarve")
    best = min(seconds.values())
    shares = [f"{flops / each / peak:.0%}" for each in (best, mine)]
    print_row(name, *cells[:-1], f"{cells[-1]}, {runtime.precision}", f"{best / mine:.1f}x", *shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    with host.keeping_memory(True):  # for all entrants: PyTorch is slower when it has to fault its pages in again
        peak = plain_pytorch.peak()
        print(f"Kernels: {kernels.describe()}. The machine's peak is {peak / 1e9:.0f} GFLOP/s.")
        print_row("network", "NCHW", *plain_pytorch.ways(), "netcarve", "speed", "PyTorch of peak", "netcarve of peak")
        for name in args.networks:
            compare(name, args.rounds, peak)


if __name__ == "__main__":
    main()
