"""Single Path One-Shot against NNI and plain PyTorch: the speed of supernet training, and of evolution.

    python benchmarks/spos_speed.py DATA --macs 20e6

It needs NNI 2.8 beside netcarve: pip install nni==2.8 "setuptools<80". All entrants have the ShuffleNet space at
one size. NNI's trainer insists on CUDA, so that one check is answered for it. The ways of plain PyTorch have no data
to load, and train a single path, which has each kind of block in turn. So they need to compile only that.
"""

import argparse
import itertools
import os
import random
import statistics
import tempfile
import time
from unittest import mock

import torch
from nni.algorithms.nas.pytorch import spos as their_spos
from nni.nas.pytorch import mutables as their_mutables
from supernet_speed import SHIFT, Pictures, endless, plain_ways, print_speeds
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from netcarve.compat import nni as ours
from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source
from netcarve.data.splits import make_splits
from netcarve.engine import MemoryPlan, host
from netcarve.job import resources
from netcarve.limits import Limits
from netcarve.methods import SinglePath, find_best
from netcarve.methods.searchers import Generations
from netcarve.models.space import Shapes
from netcarve.models.spos import BLOCKS, LABELS, ShuffleNetSpace
from netcarve.space.paths import labelled, select
from netcarve.tasks import Classification
from netcarve.training.clock import Budget, Stopwatch
from netcarve.training.context import Context
from netcarve.training.evaluation import CALIBRATION_PICTURES, VALIDATION_PICTURES, evaluate
from netcarve.training.precision import fastest_arithmetic
from netcarve.training.recipe import Recipe

BATCH, STEPS = 128, 10


def accuracy(output, target):
    return {"acc1": (output.argmax(1) == target).float().mean().item()}


def legacy_model(space, mutables, weights=None):
    model = space.supernet()
    model.load_state_dict(weights or model.state_dict())
    for label in LABELS:
        setattr(model, label, mutables.LayerChoice(list(getattr(model, label).candidates), key=label))
    return model


def legacy_training(space, mutables, spos, loader):
    model, batches = legacy_model(space, mutables), endless(loader)
    optimizer = torch.optim.SGD(model.parameters(), 0.03, 0.9, weight_decay=4e-5)
    with mock.patch("torch.cuda.is_available", return_value=spos is their_spos):
        loss = nn.CrossEntropyLoss(label_smoothing=0.1)
        trainer = spos.SPOSSupernetTrainer(model, loss, accuracy, optimizer, 1, None, None, device=torch.device("cpu"))

    def some_steps():
        trainer.train_loader = itertools.islice(batches, STEPS)
        trainer.train(validate=False)

    return some_steps


def own_training(space, context, recipe):
    method = SinglePath(space, context, {**SinglePath.all_defaults(), "recipe": recipe})
    training, found = method._trainer, labelled(method.model)

    def some_steps():
        def draw():
            select(found, method.path(random.Random(training.step)))

        last = training.step + STEPS
        with context.runtime.products():
            training.train(lambda: training.step >= last, draw)

    return some_steps


def compare_training(space, context, loaders, rounds):
    entrants = {
        f"NNI, {n} workers": legacy_training(space, their_mutables, their_spos, each) for n, each in loaders.items()
    }
    entrants |= {"the same script on netcarve": legacy_training(space, ours, ours, loaders[0])}
    entrants |= {f"spos, recipe={recipe}": own_training(space, context, recipe) for recipe in ("paper", "netcarve")}
    networks = [space.network(space.resolve(dict(zip(LABELS, itertools.cycle(BLOCKS)))))]
    shape = (BATCH, *space.shapes.input_shape)
    for name, step in plain_ways(networks, shape, "cpu").items():
        entrants[name] = lambda step=step: [step() for _ in range(STEPS)]
    speeds = {name: [] for name in entrants}
    for _ in range(rounds + 1):
        for name, entrant in entrants.items():
            start = time.perf_counter()
            entrant()
            speeds[name].append(STEPS * BATCH / (time.perf_counter() - start))
    speeds = {name: statistics.median(each[1:]) for name, each in speeds.items()}
    print_speeds(speeds, "NNI", networks, shape, "cpu")


def plain_evolution(space, weights, context, loader, evaluations):
    """As the tester of NNI's example scores a candidate, but in one process and on netcarve's few pictures."""
    model, batches = legacy_model(space, their_mutables, weights), endless(loader)
    mutator, norms = (
        their_spos.SPOSSupernetTrainingMutator(model),
        [m for m in model.modules() if isinstance(m, nn.BatchNorm2d)],
    )
    x, y = next(context.validation.some(VALIDATION_PICTURES).in_order(VALIDATION_PICTURES))
    held = DataLoader(TensorDataset(x.contiguous(), y), 200)

    @torch.no_grad()
    def evaluate(path):
        mutator._cache = {label: [block == path[label] for block in BLOCKS] for label in LABELS}
        model.train()
        for seen, (x, _) in enumerate(itertools.islice(batches, CALIBRATION_PICTURES // BATCH), 1):
            for norm in norms:
                norm.momentum = 1 / seen
            model(x)
        model.eval()
        return sum((model(x).argmax(1) == y).sum().item() for x, y in held)

    return find_best(dict.fromkeys(LABELS, BLOCKS), evaluate, evaluations, context.seed, space.meter.fits, Generations)


def compare_evolution(space, context, loader, fresh, evaluations):
    method = SinglePath(space, context, {**SinglePath.all_defaults(), "evaluations": evaluations, "share": 1})
    with host.keeping_memory(True):
        method._train_supernet()

    def product():
        with host.keeping_memory(True):
            method.phase = "search"
            return method.search()[0]

    entrants = {
        "NNI's model, plain scoring": lambda: plain_evolution(
            space, method.model.state_dict(), context, loader, evaluations
        )
    }
    for name, entrant in (entrants | {"netcarve": product}).items():
        start = time.perf_counter()
        winner, speed = entrant(), evaluations / (time.perf_counter() - start)
        found = evaluate(method.model, fresh, winner, len(fresh.validation)).accuracy
        print(
            f"{name:28} {speed:6.2f} candidates/s; its winner has {found:.2%} on unseen pictures",
            flush=True,
        )
    drawn = [method.path(random.Random(seed)) for seed in range(5)]
    print(
        "five random paths there:",
        *(f"{evaluate(method.model, fresh, p, len(fresh.validation)).accuracy:.2%}" for p in drawn),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    for flag, default in {"macs": 20e6, "rounds": 3, "steps": 500, "evaluations": 120}.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    args = parser.parse_args()
    data, runtime = make_splits(read_source(args.data, ReadOptions()), 0), resources.choose_runtime("cpu", False)
    runtime = fastest_arithmetic(runtime, "separable").applied_to(runtime)
    space = ShuffleNetSpace(Shapes(data.shape, len(data.classes)), Limits(int(args.macs)))
    trained, unseen = data.train.take(slice(5000, None)), data.train.take(slice(5000))
    loaders = {
        n: DataLoader(
            Pictures(trained, *data.statistics()), BATCH, True, num_workers=n, persistent_workers=n > 0, drop_last=True
        )
        for n in (0, 2)
    }

    def context(validation):
        feeds = (Feed(split, torch.device("cpu"), *data.statistics(), True) for split in (trained, validation))
        recipe, plan = Recipe(BATCH, args.steps, Augmentation(True, SHIFT)), MemoryPlan(BATCH, False, 0, 10**10)
        return Context(
            *feeds,
            Classification(data.classes),
            runtime,
            recipe,
            plan,
            0,
            Budget(Stopwatch(), args.steps),
            stage_memory=[plan],
        )

    print(space.info.describe(space.baseline()), runtime)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # NNI's trainer writes logs where it runs
        if args.rounds:
            with host.keeping_memory(True):
                compare_training(space, context(data.validation), loaders, args.rounds)
        if args.evaluations:
            compare_evolution(space, context(data.validation), loaders[0], context(unseen), args.evaluations)


if __name__ == "__main__":
    main()
