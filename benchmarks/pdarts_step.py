"""One weight step of P-DARTS, as a search takes it, against the textbook step of darts_step.py.

python benchmarks/pdarts_step.py           every network, against its textbook form
python benchmarks/pdarts_step.py --json    netcarve's stage 1 alone, in the form of darts_step.py
"""

import argparse
import itertools
import json
import statistics
import time
from pathlib import Path

from measuring import measure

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
    from netcarve.engine import MemoryPlan, host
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
    with runtime.applied(), host.keeping_memory(True):
        mark()
        batches = (training.batch(feed, 0) for _ in range(steps))
        training.trainer.train(after_step=mark, batches=batches)


def textbook_steps(args, mark):
    import darts_step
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
    for _ in range(args.steps + 1):
        model.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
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

    (textbook_steps if args.textbook else netcarve_steps)(args, mark)
    seconds = statistics.median(after[0] - before[0] for before, after in itertools.pairwise(marks[1:]))
    return {"seconds": round(seconds, 3), "memory_mb": (marks[-1][1] - marks[0][1]) // 2**20}


def arithmetic(args):
    """The rate of a large matrix product, and each network's MACs for one picture."""
    import torch

    from netcarve.methods.darts.relaxation import Logits

    matrix, times, macs = torch.randn(2048, 2048, device=args.device), [], {}
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    for name in NETWORKS:
        model, counts = netcarve_model(name).eval(), macs.setdefault(name, [])
        for layer in model.modules():
            if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
                layer.register_forward_hook(lambda m, _, y, to=counts: to.append(y.numel() * m.weight[0].numel()))
        if name in STAGES:
            Logits(model).mix()
        model(torch.zeros(1, 3, 32, 32))
    return {"peak": 2048**3 / min(times), **{name: sum(counts) for name, counts in macs.items()}}


def compare(args):
    def run(script, *flags):
        common = ("--batch", args.batch, "--steps", args.steps, "--device", args.device)
        return json.loads(measure(Path(__file__).with_name(script), *common, *flags).output)

    def median(runs):
        return {key: statistics.median(found[key] for found in runs) for key in runs[0]}

    me = Path(__file__).name
    facts = run(me, "--arithmetic")
    print(f"A large matrix product runs at {2 * facts['peak'] / 1e9:.0f} GFLOP/s.")
    for name in [args.network] if args.network else NETWORKS:
        own = (me, "--json", "--network", name)
        baseline = ("darts_step.py",) if name == "stage1" else (*own, "--textbook")
        rounds = [(run(*baseline), run(*own, "--precision", args.precision)) for _ in range(args.rounds)]
        theirs, mine = map(median, zip(*rounds))
        print(
            f"{name:10} textbook {theirs['seconds']:6.3f} s {theirs['memory_mb']:5.0f} MB, netcarve "
            f"{mine['seconds']:6.3f} s {mine['memory_mb']:5.0f} MB: "
            f"{theirs['seconds'] / mine['seconds']:.1f}x the speed, "
            f"{mine['memory_mb'] / theirs['memory_mb']:.2f}x the memory, "
            f"{3 * facts[name] * args.batch / mine['seconds'] / facts['peak']:.0%} of the matrix product's rate",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, default in {"batch": 32, "steps": 5, "rounds": 3, "device": "cpu"}.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--network", choices=NETWORKS)
    parser.add_argument("--json", action="store_true")
    for hidden in ("--textbook", "--arithmetic"):
        parser.add_argument(hidden, action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.json or arguments.arithmetic:
        arguments.network = arguments.network or "stage1"
        print(json.dumps(arithmetic(arguments) if arguments.arithmetic else figures(arguments)))
    else:
        compare(arguments)
