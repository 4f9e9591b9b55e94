"""Looks at single training steps: whether the host waits for the device, and how fast they are."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Split
from netcarve.engine import Audit, Events, MemoryPlan, audit_transfers, devices
from netcarve.job.commands.check.base import Bench, Check, Outcome
from netcarve.limits import Limits
from netcarve.methods.darts.bilevel import Bilevel
from netcarve.methods.darts.method import Darts
from netcarve.methods.darts.relaxation import Logits
from netcarve.models import darts_supernet
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.space import Shapes
from netcarve.tasks import Classification
from netcarve.training.clock import Budget, Stopwatch
from netcarve.training.context import Context
from netcarve.training.recipe import Recipe
from netcarve.training.trainer import Trainer

_SHAPES = Shapes((3, 32, 32), 10)
_WARM_UP = 2  # steps, which make the optimizer's state
NETWORKS = ("default network", "DARTS supernet")
# The batch size and the number of timed steps, on a CPU and on a card.
_TIMED = {NETWORKS[0]: ((256, 6), (256, 30)), NETWORKS[1]: ((8, 2), (32, 8))}


def checks(bench: Bench) -> Iterator[Check]:
    for name in NETWORKS[:1] if bench.is_quick else NETWORKS:
        yield f"waits: {name}", functools.partial(_never_waits, name, bench)
        yield f"speed: {name}", functools.partial(_speed, name, bench)


def _training(name: str, bench: Bench, batch_size: int, steps: int) -> tuple[Trainer, Callable[[], None]]:
    """Return the trainer of a network's weights, and the function that runs all the steps."""
    rng = np.random.default_rng(0)
    count = batch_size * steps
    split = Split(rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8), np.arange(count), np.arange(count) % 10)
    feed = Feed(split, bench.device, [0.5] * 3, [0.25] * 3, resident=True)
    recipe = Recipe(batch_size, steps, Augmentation(mirror=True, shift=2))
    task = Classification([str(label) for label in range(10)])
    memory, clock = MemoryPlan(batch_size, False, 0, 0), Budget(Stopwatch(), steps)
    context = Context(feed, feed.some(2), task, bench.runtime, recipe, memory, 0, clock)
    if name == NETWORKS[0]:
        space = ElasticSpace(_SHAPES, Limits(macs=17_000_000))
        trainer = Trainer(space.network(space.baseline()), context)
        return trainer, trainer.train
    model = darts_supernet(_SHAPES.input_shape, _SHAPES.classes, layers=5)
    options = {**Darts.all_defaults(), "periods": 1, "warmup": 0}
    stage = Bilevel(model, Logits(model), context, (feed, feed), options, lambda _: 0.0)
    return stage.trainer, stage.fit


def audited_step(name: str, bench: Bench) -> Audit:
    """Return the audit of one step, with the making of its batch. That of DARTS updates the architecture too."""
    audits = []
    with bench.runtime.applied(), ExitStack() as stack:
        trainer, train = _training(name, bench, 8, _WARM_UP + 2)

        @trainer.engine.on(Events.GET_BATCH_STARTED(once=_WARM_UP + 1))
        def begin() -> None:
            audits.append(stack.enter_context(audit_transfers()))
            if bench.device.type == "cuda":  # CUDA itself sees the waits inside an operation too
                stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
                torch.cuda.set_sync_debug_mode("error")

        trainer.engine.add_event_handler(Events.ITERATION_COMPLETED, stack.close)
        train()
    return audits[0]


def _never_waits(name: str, bench: Bench) -> Outcome:
    audit = audited_step(name, bench)
    waits = [wait for wait in audit.waits if not (bench.device.type == "mps" and "finite.py" in wait.source)]
    figures = {"launches": len(audit.launches), "copies": len(audit.copies), "waits": list(map(list, waits))}
    return Outcome(not waits, f"{len(waits)} waits among {len(audit.launches):,} operations in a step", figures)


def _speed(name: str, bench: Bench) -> Outcome:
    on_cpu, on_card = _TIMED[name]
    batch_size, timed = on_cpu if bench.device.type == "cpu" else on_card
    batch_size, steps = (8, _WARM_UP + 1) if bench.is_quick else (batch_size, _WARM_UP + timed)
    ends: list[float] = []

    def note_time() -> None:
        devices.wait_for(bench.device)
        ends.append(time.perf_counter())

    with bench.runtime.applied():
        trainer, train = _training(name, bench, batch_size, steps)
        trainer.engine.add_event_handler(Events.ITERATION_COMPLETED, note_time)
        textbook = _textbook_step(name, trainer, batch_size)
        train()
    with replace(bench.runtime, kernels="plain", contiguous=False).applied():
        for _ in range(steps):
            textbook()
            note_time()
    own, plain = (statistics.median(np.diff(part)[_WARM_UP - 1 :]) for part in (ends[:steps], ends[steps:]))
    summary = f"{1000 * own:,.0f} ms a step, {plain / own:.1f} times as fast as textbook PyTorch"
    return Outcome(None, summary, {"seconds": own, "textbook_seconds": plain, "batch_size": batch_size})


def _textbook_step(name: str, trainer: Trainer, batch_size: int) -> Callable[[], None]:
    """Return a step as the papers' code takes it: float32, the usual layout, SGD, and each candidate by itself."""
    device = trainer.context.train.device
    model = copy.deepcopy(trainer.model)._apply(lambda x: x.clone(memory_format=torch.contiguous_format))
    optimizers: list[torch.optim.Optimizer] = [torch.optim.SGD(model.parameters(), 0.01, 0.9)]
    logits = Logits(model).to(device) if name == NETWORKS[1] else None
    if logits:
        optimizers.insert(0, torch.optim.Adam(logits.parameters(), 3e-4))
        for layer in model.modules():
            if isinstance(layer, nn.Sequential):
                layer.register_forward_hook(lambda *_: None)  # a layer with a hook is never fused with others
    x = torch.randn(batch_size, *_SHAPES.input_shape).to(device)
    y = torch.randint(_SHAPES.classes, (batch_size,)).to(device)

    def step() -> None:
        for optimizer in optimizers:
            optimizer.zero_grad()
            if logits:
                logits.mix()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    return step
