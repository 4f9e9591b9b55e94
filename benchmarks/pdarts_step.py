"""One weight step of P-DARTS, as a search takes it, against plain PyTorch.

    python benchmarks/pdarts_step.py           every network, against each way of PyTorch and the textbook step
    python benchmarks/pdarts_step.py --eager   without the compiled ways, which take many minutes at first
    python benchmarks/pdarts_step.py --json    netcarve's stage 1 alone, in the form of darts_step.py

The textbook step is that of darts_step.py: NCHW and float32, as in the authors' code. The other ways run the same
model. They compile each edge or operation by itself, so that like ones are compiled only once.
"""

import argparse
import itertools
import json
import statistics
import time
from contextlib import nullcontext
from pathlib import Path

from measuring import measure, print_row

# Layers, and the operations that are left on every edge, by their place in the standard list.
STAGES = {"stage1": (5, range(8)), "stage2": (11, (0, 1, 3, 4, 7)), "stage3": (17, (0, 3, 4))}
NETWORKS = [*STAGES, "evaluation"]


def netcarve_model(name):
    from netcarve.models import darts_network, darts_supernet, genotype
    from netcarve.models.darts.operations import STANDARD

    if name not in STAGES:
        return darts_network(genotype("PDARTS"))
    return darts_supernet(layers=STAGES[name][0], operations=[STANDARD[place] for place in STAGES[name][1]])


def netcarve_steps(args, mark):
    """The product's own loop: batches, augmentation, the guards against failure, clipping and the update."""
    import dataclasses

    import numpy as np
    import torch

    from netcarve.data.augmentation import Augmentation
    from netcarve.data.batches import Feed
    from netcarve.data.dataset import Split
    from netcarve.engine import MemoryPlan
    from netcarve.job.resources import choose_runtime
    from netcarve.methods.darts.bilevel import Bilevel
    from netcarve.methods.darts.pdarts import PDarts
    from netcarve.methods.darts.relaxation import Logits
    from netcarve.tasks import Classification
    from netcarve.training.clock import Budget, Stopwatch
    from netcarve.training.context import Context
    from netcarve.training.epochs import EpochLoop
    from netcarve.training.recipe import Recipe

    random, count, steps = np.random.default_rng(0), 4 * args.batch, args.steps + 1
    split = Split(random.integers(256, size=(count, 32, 32, 3), dtype="u1"), np.arange(count), np.arange(count) % 10)
    feed = Feed(split, torch.device(args.device), [0.5] * 3, [0.25] * 3, True)
    runtime = dataclasses.replace(choose_runtime(args.device, False), precision=args.precision)
    recipe, plan = Recipe(args.batch, steps, Augmentation(True, 4, classic=True)), MemoryPlan(args.batch, False, 0, 0)
    context = Context(feed, feed, Classification("0123456789"), runtime, recipe, plan, 0, Budget(Stopwatch(), steps))
    model, options = netcarve_model(args.network), {**PDarts.all_defaults(), "warmup": 25}
    if args.network in STAGES:
        training = Bilevel(model, Logits(model), context, (feed, feed), options, lambda _: 0.1)
    else:
        training = EpochLoop(model, context, feed, options)
    with runtime.applied():
        mark()
        batches = (training.batch(feed, 0) for _ in range(steps))
        training.trainer.train(after_step=mark, batches=batches)


def textbook_steps(args, mark):
    import darts_step
    import plain_pytorch
    import torch

    if args.network in STAGES:
        layers, kept = STAGES[args.network]
        model = darts_step.Supernet(depth=layers)
        for edge in (module for module in model.modules() if isinstance(module, darts_step.Edge)):
            edge.operations = torch.nn.ModuleList(edge.operations[place - 1] for place in kept[1:])
    else:
        model = netcarve_model(args.network)  # ordinary layers, unless a training loop routes them to the kernels
    weights = [p for name, p in model.to(args.device).named_parameters() if name != "alphas"]
    optimizer = torch.optim.SGD(weights, 0.025, 0.9, weight_decay=3e-4)
    x, y = torch.randn(args.batch, 3, 32, 32, device=args.device), torch.randint(10, (args.batch,), device=args.device)
    mark()
    way = plain_pytorch.ways(args.device).get(args.way)
    if way:
        edges = [module for module in model.modules() if isinstance(module, darts_step.Edge)]
        blocks = edges or [
            edge[0] for cell in model.cells for node in cell.nodes for edge in node.layers if edge._modules
        ]
        way.prepare(model, [*blocks, *(part for cell in model.cells for part in (cell.older, cell.newer))])
        x = plain_pytorch.channels_last(x)
    for _ in range(args.steps + 1):
        model.zero_grad()
        with way.precision(args.device) if way else nullcontext():
            loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 5)
        optimizer.step()
        mark()


def figures(args):
    import torch
    from darts_step import peak_bytes

    device, marks = torch.device(args.device), []

    def mark():
        torch.zeros((), device=device).item()  # waits for the device
        marks.append((time.perf_counter(), peak_bytes(device)))

    from netcarve.engine import host

    with nullcontext() if args.way == "textbook" else host.keeping_memory(True):
        (textbook_steps if args.way else netcarve_steps)(args, mark)
    seconds = statistics.median(after[0] - before[0] for before, after in itertools.pairwise(marks[1:]))
    return {"seconds": round(seconds, 3), "memory_mb": (marks[-1][1] - marks[0][1]) // 2**20}


def arithmetic(args):
    """The machine's peak, PyTorch's ways, and the FLOPs of a step of each network."""
    import plain_pytorch
    import torch

    from netcarve import kernels
    from netcarve.methods.darts.relaxation import Logits

    facts = {"peak": plain_pytorch.peak(args.device), "ways": list(plain_pytorch.ways(args.device))}
    for name in NETWORKS:
        model = netcarve_model(name).eval()
        if name in STAGES:
            Logits(model).mix()
        with kernels.using("plain"):
            facts[name] = (
                3 * args.batch * plain_pytorch.forward_flops(lambda model=model: model(torch.zeros(1, 3, 32, 32)))
            )
    return facts


def compare(args):
    def run(script, *flags):
        common = ("--batch", args.batch, "--steps", args.steps, "--device", args.device)
        return json.loads(measure(Path(__file__).with_name(script), *common, *flags).output)

    def median(runs):
        return {key: statistics.median(found[key] for found in runs) for key in runs[0]}

    me = Path(__file__).name
    facts = run(me, "--arithmetic")
    ways = [way for way in facts["ways"] if not (args.eager and "compiled" in way)]
    print(f"The machine's peak is {facts['peak'] / 1e9:.0f} GFLOP/s.")
    for name in [args.network] if args.network else NETWORKS:
        own = (me, "--json", "--network", name)
        entrants = {"textbook": ("darts_step.py",) if name == "stage1" else (*own, "--way", "textbook")}
        entrants |= {way: (*own, "--way", way) for way in ways}
        entrants |= {f"netcarve {precision}": (*own, "--precision", precision) for precision in ("fp32", "bf16")}
        rounds = [[run(*command) for command in entrants.values()] for _ in range(args.rounds)]
        found = dict(zip(entrants, map(median, zip(*rounds))))
        best = min(found[way]["seconds"] for way in ("textbook", *ways))
        for entrant, one in found.items():
            seconds = one["seconds"]
            speeds = (
                f"{best / seconds:.1f}x the fastest PyTorch",
                f"{found['textbook']['seconds'] / seconds:.1f}x the textbook",
            )
            share = f"{facts[name] / seconds / facts['peak']:.1%} of peak"
            print_row(name, entrant, f"{seconds:.3f} s", f"{one['memory_mb']:.0f} MB", *speeds, share)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, default in {"batch": 32, "steps": 5, "rounds": 3, "device": "cpu"}.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--network", choices=NETWORKS)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--arithmetic", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--way", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.json or arguments.arithmetic:
        arguments.network = arguments.network or "stage1"
        print(json.dumps(arithmetic(arguments) if arguments.arithmetic else figures(arguments)))
    else:
        compare(arguments)
