"""How often first contact raises a false alarm, which faults it finds, and how long it takes.

    python benchmarks/first_contact.py [--seeds 10]

Each seed gives a network other weights. The fault makes the weight gradient of each convolution in channels-last a
fifth too small. It is put into PyTorch's own operations, so that comparison runs without the native kernels.
"""

import argparse
import statistics
import time
from dataclasses import replace

import torch
from measuring import print_row
from torch.utils._python_dispatch import TorchDispatchMode

from netcarve.job.resources import choose_runtime
from netcarve.limits import Limits
from netcarve.methods.darts.method import Darts
from netcarve.models.backbones.catalogue import ARCHITECTURES
from netcarve.models.catalogue import SPACES
from netcarve.models.space import Shapes
from netcarve.training.first_contact import Trial, judge

aten = torch.ops.aten
SMALL, LARGE = (3, 32, 32), (3, 160, 160)


def of_space(name, **limits):
    space = SPACES[name](Shapes(SMALL, 10), Limits(**limits))
    if name == "darts":
        return lambda: next(Darts.search_networks(space, Darts.all_defaults()))
    architecture = space.baseline()
    return lambda: space.network(architecture)


NETWORKS = {
    "default": (of_space("elastic", macs=17_000_000), SMALL, "bf16"),
    "DARTS supernet": (of_space("darts"), SMALL, "fp32"),
    "ShuffleNet": (of_space("shufflenet"), SMALL, "fp32"),
    "ResNet-18": (lambda: ARCHITECTURES["resnet18"](3, 10), LARGE, "bf16"),
    "Lite0": (lambda: ARCHITECTURES["tf_efficientnet_lite0"](3, 10), LARGE, "fp32"),
}


class Fault(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is aten.convolution_backward.default and not args[1].is_contiguous() and result[1] is not None:
            return result[0], 0.8 * result[1], result[2]
        return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = parser.parse_args().seeds
    print_row("network", "precision", "seconds", "false alarms", "faults found")
    for name, (build, shape, precision) in NETWORKS.items():
        runtime = replace(choose_runtime("cpu", False), precision=precision)
        times, alarms, found = [], 0, 0
        for seed in range(seeds):
            torch.manual_seed(seed)
            start = time.perf_counter()
            alarms += bool(judge(network := build(), shape, runtime).warnings)
            times.append(time.perf_counter() - start)
            with Fault():
                found += not Trial(network, shape).compare(replace(runtime, kernels="plain", precision="fp32")).agrees
        print_row(name, precision, f"{statistics.median(times):.2f}", f"{alarms} of {seeds}", f"{found} of {seeds}")


if __name__ == "__main__":
    main()
