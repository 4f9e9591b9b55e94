"""Supernet training in pictures per second: netcarve against the fastest plain PyTorch, and a textbook loop.

    python benchmarks/supernet_speed.py DATA --macs 17e6 [--device cuda] [--workers 0 2]

All train the same supernet on the same paths at the same batch size. The textbook loop is NCHW, float32, SGD,
and a DataLoader that shifts, mirrors and normalises each picture; it gets its best number of workers. The other
ways of PyTorch have fused SGD and no data to load: they train on one batch that is ready. They compile each path.
"""

import argparse
import copy
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import plain_pytorch
import torch
from measuring import print_row
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Split
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source
from netcarve.data.splits import make_splits
from netcarve.engine import MemoryPlan, devices, host
from netcarve.job import resources
from netcarve.limits import Limits
from netcarve.methods import sizing
from netcarve.methods.carve.prior import PriorScore
from netcarve.methods.carve.shortlist import shortlist
from netcarve.models import elastic
from netcarve.models.elastic import scaling
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.space import Shapes
from netcarve.space.paths import labelled, select
from netcarve.tasks import Classification
from netcarve.training.clock import Budget, Stopwatch
from netcarve.training.context import Context
from netcarve.training.precision import family_of, fastest_arithmetic
from netcarve.training.recipe import Recipe
from netcarve.training.trainer import Trainer

SHIFT = 2


class Pictures(Dataset):
    def __init__(self, split: Split, mean: list[float], std: list[float]) -> None:
        self.images, self.labels = torch.from_numpy(split.pixels()).permute(0, 3, 1, 2).contiguous(), split.labels
        self.mean, self.std = torch.tensor(mean).view(-1, 1, 1), torch.tensor(std).view(-1, 1, 1)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, (y, x) = self.images[index], torch.randint(2 * SHIFT + 1, (2,)).tolist()
        image = F.pad(image, [SHIFT] * 4, "reflect")[:, y : y + image.shape[1], x : x + image.shape[2]]
        image = image.flip(2) if torch.rand(()) < 0.5 else image
        return (image / 255 - self.mean) / self.std, int(self.labels[index])


def endless(loader: DataLoader) -> Iterator:
    while True:
        yield from loader


def plain_ways(networks: Sequence[nn.Module], shape: Sequence[int], device: str) -> dict[str, Callable[[], None]]:
    """Return, for each way of PyTorch, a function that takes one step with each network."""
    x = plain_pytorch.channels_last(torch.randn(*shape, device=device))
    labels = torch.randint(2, shape[:1], device=device)

    def steps_in(way: plain_pytorch.Way) -> Callable[[], None]:
        models = [way.prepare(copy.deepcopy(network).to(device)) for network in networks]
        optimizers = [torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True) for model in models]

        def each_once() -> None:
            for model, optimizer in zip(models, optimizers):
                optimizer.zero_grad()
                with way.precision(device):
                    loss = F.cross_entropy(model(x), labels, label_smoothing=0.2)
                loss.backward()
                optimizer.step()

        return each_once

    return {name: steps_in(way) for name, way in plain_pytorch.ways(device).items()}


def print_speeds(
    speeds: dict[str, float], textbook: str, networks: Sequence[nn.Module], shape: Sequence[int], device: str
) -> None:
    """Print pictures a second. The names of the textbook entrants begin with `textbook`."""
    picture = torch.zeros(2, *shape[1:])
    flops = 3 * statistics.mean(plain_pytorch.forward_flops(lambda one=one: one(picture)) for one in networks) / 2
    peak = plain_pytorch.peak(device)
    theirs = max(speed for name, speed in speeds.items() if name.startswith(textbook))
    best = max(theirs, *(speeds[way] for way in plain_pytorch.ways(device)))
    for name, speed in speeds.items():
        ratios = f"{speed / best:.1f}x the fastest PyTorch", f"{speed / theirs:.1f}x {textbook}"
        print_row(name, f"{speed:,.0f} pictures/s", *ratios, f"{speed * flops / peak:.0%} of peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--macs", type=float, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--paths", type=int, default=4, help="so many of the shortlist, evenly spaced")
    args = parser.parse_args()

    data, runtime = make_splits(read_source(args.data, ReadOptions()), 0), resources.choose_runtime(args.device, False)
    task, limits, device = (
        Shapes(data.shape, len(data.classes)),
        Limits(int(args.macs)),
        torch.device(runtime.device),
    )
    batch = sizing.batch_size(len(data.train), 1e9, task, runtime)
    space = ElasticSpace(task, limits)
    paths = shortlist(space.baseline(), PriorScore(space, runtime, batch, 20), 0)
    supernet = elastic.build(task.input_shape, task.classes, scaling.options_around(paths[0]))
    paths = paths[:: math.ceil(len(paths) / args.paths)]
    networks, shape = [space.network(path) for path in paths], (batch, *task.input_shape)
    runtime = fastest_arithmetic(runtime, family_of(networks[0])).applied_to(runtime)

    def textbook(workers: int) -> Callable[[], None]:
        model = copy.deepcopy(supernet).to(device)
        found, optimizer = labelled(model), torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4)
        pictures = Pictures(data.train, *data.statistics())
        options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": device.type == "cuda"}
        batches = endless(DataLoader(pictures, batch, shuffle=True, drop_last=True, **options))

        def each_path_once() -> None:
            for path, (x, y) in zip(paths, batches):
                select(found, path)
                optimizer.zero_grad()
                F.cross_entropy(model(x.to(device)), y.to(device), label_smoothing=0.2).backward()
                optimizer.step()

        return each_path_once

    feed, budget = Feed(data.train, device, *data.statistics(), True), Budget(Stopwatch(), 10_000)
    recipe = Recipe(batch, budget.steps, Augmentation(True, SHIFT))
    training = Trainer(
        copy.deepcopy(supernet),
        Context(feed, feed, Classification(data.classes), runtime, recipe, MemoryPlan(batch, False, 0, 0), 0, budget),
    )
    found, cycle = labelled(training.model), itertools.cycle(paths)

    def product() -> None:
        with runtime.applied():
            training.train((training.step + len(paths)) / budget.steps, lambda: select(found, next(cycle)))

    entrants = {f"textbook, {workers} workers": textbook(workers) for workers in args.workers}
    entrants |= plain_ways(networks, shape, runtime.device) | {"netcarve": product}
    speeds: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(args.rounds + 1):
        for name, entrant in entrants.items():
            start = time.perf_counter()
            entrant()
            devices.wait_for(device)
            speeds[name].append(len(paths) * batch / (time.perf_counter() - start))
    medians = {name: statistics.median(each[1:]) for name, each in speeds.items()}
    print(f"Batch {batch}, {runtime}")
    print_speeds(medians, "textbook", networks, shape, runtime.device)


if __name__ == "__main__":
    with host.keeping_memory(True):
        main()
