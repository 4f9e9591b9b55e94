"""These run on a CUDA card if there is one, and on a simulated device if not."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from support import batches, context_for, sgd, shapes, small_net, train_by_hand, write_dinov2, write_resnet
from torch import nn
from torch.nn import functional as F

from netcarve import Diverged
from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Split
from netcarve.data.pool import Pool
from netcarve.engine import (
    Accuracy,
    ConfusionMatrix,
    Events,
    Loss,
    MemoryPlan,
    audit_transfers,
    create_supervised_evaluator,
    create_supervised_trainer,
    finite,
    plan_memory,
)
from netcarve.engine.runtime import Runtime
from netcarve.limits import Limits
from netcarve.methods.auto.backbone import Backbone
from netcarve.methods.auto.candidate import UserChoices
from netcarve.methods.auto.fine_tune import FineTune
from netcarve.methods.auto.selection import Selection
from netcarve.methods.auto.teacher import load_teacher
from netcarve.methods.darts.bilevel import Bilevel
from netcarve.methods.darts.method import Darts
from netcarve.methods.darts.relaxation import Logits
from netcarve.methods.transfer.method import Transfer
from netcarve.models import darts_supernet, elastic
from netcarve.models.cuts.original import Original
from netcarve.models.cuts.space import CutSpace
from netcarve.models.elastic import scaling
from netcarve.models.pretrained import load_backbone, load_model
from netcarve.models.space import Shapes
from netcarve.schedules import cosine_decay
from netcarve.space import activate, sample
from netcarve.tasks import Classification
from netcarve.training.clock import Budget, Stopwatch
from netcarve.training.context import Context
from netcarve.training.muon import Muon, orthogonalise
from netcarve.training.recipe import Recipe
from netcarve.training.trainer import Trainer


def at_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate
    return optimizer


OPTIMIZERS = {
    "sgd": sgd,
    "fused sgd": lambda model: torch.optim.SGD(model.parameters(), 0.05, 0.9, fused=True),
    "adam": lambda model: torch.optim.Adam(model.parameters(), 0.01, eps=1e-3),
    "fused adam": lambda model: torch.optim.Adam(model.parameters(), 0.01, eps=1e-3, fused=True),
    "muon": lambda model: at_rate(Muon(model), 0.02),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), eps=1e-3),
}


def on_host(model):
    return {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}


def close(model, reference):
    torch.testing.assert_close(on_host(model), on_host(reference), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_named_device_moves_model_loss_batches_and_optimizer(device, optimizer, steps_before):
    reference, data, loss = copy.deepcopy(model := small_net()), batches(), nn.CrossEntropyLoss(torch.rand(3))
    train_by_hand(reference, OPTIMIZERS[optimizer](reference), data, loss)
    train_by_hand(model, mine := OPTIMIZERS[optimizer](model), data[:steps_before], loss)
    nested = [({"pair": [x, "text"]}, y) for x, y in data[steps_before:]]
    create_supervised_trainer(model, mine, loss, device, model_fn=lambda model, x: model(x["pair"][0])).run(nested)
    assert {p.device for p in model.parameters()} == {device} == {loss.weight.device}
    close(model, reference)


@pytest.mark.parametrize("name", [None, "auto"])
def test_none_and_auto_mean_the_models_own_device(device, name):
    model = small_net().to(device)
    assert create_supervised_trainer(model, sgd(model), F.cross_entropy, name).run(batches()).output.device == device


@pytest.mark.parametrize("swap", [False, True])
def test_a_trainer_and_an_evaluator_on_different_devices_take_turns(device, swap):
    reference, seen = copy.deepcopy(model := small_net()), []
    here, there = (torch.device("cpu"), device) if swap else (device, torch.device("cpu"))
    trainer = create_supervised_trainer(model, sgd(model), F.cross_entropy, here)
    metrics = {"a": Accuracy(), "l": Loss(nn.CrossEntropyLoss(torch.ones(3))), "c": ConfusionMatrix(3)}
    evaluator = create_supervised_evaluator(model, metrics, there)
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED,
        lambda: seen.append((trainer.state.output.device, evaluator.run(batches(1)).output[0].device)),
    )
    trainer.run(batches())
    assert seen == [(here, there)] * 4 and evaluator.state.metrics["c"].sum() == 8
    close(model, train_by_hand(reference, sgd(reference), batches()))


def audited(trainer, iteration):
    """Returns a list that will hold the audit of one iteration, the making of its batch included."""
    manager, audits = audit_transfers(), []
    trainer.add_event_handler(Events.GET_BATCH_STARTED(once=iteration), lambda: audits.append(manager.__enter__()))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=iteration), lambda: manager.__exit__(None, None, None))
    return audits


@pytest.mark.parametrize("options", [{}, {"micro_batch": 3, "recompute": True}])
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "fused adam"])
def test_a_step_copies_its_batch_and_never_waits(device, optimizer, options):
    model, schedule = small_net(), cosine_decay(0.01, 9)
    trainer = create_supervised_trainer(
        model, OPTIMIZERS[optimizer](model), nn.CrossEntropyLoss(), device, schedule=schedule, **options
    )
    audits = audited(trainer, 2)
    trainer.run(batches())
    assert audits[0].waits == [] and [copy.device for copy in audits[0].copies] == [f"cpu -> {device}"] * 2


@pytest.mark.parametrize("resident", [True, False])
def test_a_supernet_step_copies_its_batch_and_never_waits(device, resident):
    (images, labels), task = shapes(40), Shapes((1, 12, 12), 3)
    split, recipe = Split(images, np.arange(3, 40), labels[3:]), Recipe(8, 3, Augmentation(True, 1, 0.5))
    feed, on_cpu = (Feed(split, place, [0.2], [0.3], resident) for place in (device, torch.device("cpu")))
    for mine, theirs in zip(
        *(next(f.training(8, recipe.augmentation, 0)) + f.plain(np.arange(5)) for f in (feed, on_cpu))
    ):
        torch.testing.assert_close(mine.cpu(), theirs)
    runtime = Runtime(str(device), "bf16" if device.type == "cuda" else "fp32", 1, "plain", False)
    context = Context(
        feed, feed, Classification("abc"), runtime, recipe, MemoryPlan(8, False, 0, 0), 0, Budget(Stopwatch(), 3)
    )
    supernet = elastic.build(task.input_shape, 3, scaling.options_around(scaling.reference(task, Limits(2e5))))
    training = Trainer(supernet, context)
    audits = audited(training.engine, 2)
    training.train(before_step=lambda: activate(supernet, sample(supernet, training.step)))
    assert audits[0].waits == [] and len(audits[0].copies) == (1 if resident else 2), audits[0].copies


def test_a_distorted_batch_equals_the_cpus_and_never_waits(device):
    images, labels = shapes(40)
    split = Split(images, np.arange(40), labels)
    augmentation = Augmentation(vflip=True, scale=0.4, rotate=15, colour=0.3, mixup=0.2)
    feed, on_cpu = (Feed(split, place, [0.2], [0.3], True) for place in (device, torch.device("cpu")))
    with audit_transfers() as audit:
        x, _ = next(feed.training(8, augmentation, 0))
    assert audit.waits == []
    torch.testing.assert_close(x.cpu(), next(on_cpu.training(8, augmentation, 0))[0], atol=0.02, rtol=0)


def test_the_audit_sees_copies_and_waits(device):
    with audit_transfers() as audit:
        x = torch.ones(3).to(device)
        x.sum().item()
        x.cpu()
    assert [copy.device for copy in audit.copies] == [f"cpu -> {device}", f"{device} -> cpu"]
    assert [wait.device for wait in audit.waits] == [str(device)] * 2


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_non_finite_update_is_masked_on_the_device(device, optimizer):
    model, good = small_net(), batches()
    bad = (good[0][0] * torch.nan, good[0][1])
    trainer = create_supervised_trainer(model, OPTIMIZERS[optimizer](model), F.cross_entropy, device)
    for _ in range(2):  # as the very first step, and once the optimizer has state
        before = on_host(model)
        trainer.run([bad])
        torch.testing.assert_close(on_host(model), before, atol=0, rtol=0)
        trainer.run(good[:2])
        assert all(x.isfinite().all() and not torch.equal(x, before[name]) for name, x in on_host(model).items())
    if optimizer == "sgd":
        with pytest.raises(Diverged):
            trainer.run([bad] * 30)


@pytest.mark.parametrize("optimizer", ["muon", "fused adam", "fused sgd"])
def test_a_fused_optimizer_skips_without_a_copy_and_keeps_its_state(device, optimizer, monkeypatch):
    reference, data = copy.deepcopy(model := small_net()), batches()
    trainer = create_supervised_trainer(model, OPTIMIZERS[optimizer](model), F.cross_entropy, device)
    trainer.run(data[:1])
    monkeypatch.setattr(finite, "Snapshot", None)
    trainer.run([(data[0][0] * torch.nan, data[0][1]), *data[1:]])
    close(model, train_by_hand(reference, OPTIMIZERS[optimizer](reference), data))


def test_the_plan_counts_the_copies_that_another_optimizer_needs(device):
    model, batch = nn.Linear(2000, 2000).to(device), (torch.randn(2, 2000), torch.zeros(2).long())
    plans = [
        plan_memory(model, batch, 2, None, F.cross_entropy, optimizer=OPTIMIZERS[name](model))
        for name in ("adam", "fused adam")
    ]
    assert plans[0].peak - plans[1].peak == pytest.approx(6 * model.weight.nbytes, rel=0.3)


def test_orthogonalise_is_the_quintic_on_the_singular_values(device):
    u, s, v = torch.linalg.svd(matrix := torch.randn(1, 24, 100), full_matrices=False)
    s = s / s.norm()
    for _ in range(4):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    # A card may multiply in TF32, whose 11 bits the iteration magnifies.
    assert (orthogonalise(matrix.to(device)).cpu() - u * s[:, None] @ v).norm() < 0.03 * s.norm()


@pytest.mark.parametrize(("order", "partial"), [(1, 1), (2, 2)])
def test_a_darts_step_equals_the_cpus_and_never_waits(device, order, partial):
    model, stages = darts_supernet((1, 6, 6), 3, channels=4, layers=3, nodes=2, partial=partial), []
    options = {**Darts.defaults, "order": order}
    for place, (network, logits) in zip((device, "cpu"), map(copy.deepcopy, [(model, Logits(model, True))] * 2)):
        context = context_for(*shapes(8, (6, 6)), 8, 2, place)
        stages.append(Bilevel(network, logits, context, (context.train,) * 2, options, lambda _: 0.0))
    audits = audited(stages[0].trainer.engine, 2)
    for stage in stages:
        stage.fit()
    assert audits[0].waits == [] and len(audits[0].copies) == 2, audits[0].copies
    torch.testing.assert_close(*(on_host(stage.model) for stage in stages), atol=2e-3, rtol=2e-2)


@pytest.mark.parametrize("classes", [["0", "1", "2"], ["other", "classes"]])
def test_a_cut_is_scored_as_on_the_cpu_and_its_distillation_never_waits(device, classes):
    layers = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, len(classes)))
    network.classes = classes
    task = Shapes((1, 12, 12), 3)
    space = CutSpace(task, Limits(), {}, Original(load_model(network, None, task)))
    cut = space.whole | {"0 (16 channels)": 8}
    contexts = [
        dataclasses.replace(context_for(*shapes(24), 8, 9, place), shortlist=[cut]) for place in (device, "cpu")
    ]
    here, on_cpu = (Transfer(space, context, {"candidates": 1}) for context in contexts)
    assert here.score(cut).loss == pytest.approx(on_cpu.score(cut).loss, rel=0.05)
    training = here.finish(here.build_network(cut), contexts[0])
    audits = audited(training.trainer.engine, 2)
    training.run()
    assert audits[0].waits == [] and len(audits[0].copies) == 1, audits[0].copies


@pytest.mark.parametrize("rounds", [1, 2])
def test_a_selection_finds_what_it_does_on_the_cpu_and_its_taught_training_never_waits(rounds, device, tmp_path):
    images, labels = shapes(24, (32, 32))
    original = Original(load_backbone(str(write_resnet(tmp_path / "weights.safetensors")), 1))
    space = CutSpace(Shapes((1, 32, 32), 3), Limits(), {}, original)
    asked = UserChoices(["fp32"], 32, None, None, needs_teacher=True, seconds=None, epochs=1, memory=None)

    def select(place):
        context = context_for(images, labels, 8, 4, place)
        context = dataclasses.replace(context, pool=Pool(context.train, 16, 4, False), joins_validation=True)
        teacher = load_teacher(str(write_dinov2(tmp_path / "teacher.safetensors")))
        return context, Selection(context, asked, [Backbone(space, context, ([0.2], [0.3]))], None, teacher, {}).run()

    (context, choice), (_, on_cpu) = select(device), select("cpu")
    assert choice.winner == on_cpu.winner
    torch.testing.assert_close(choice.lessons.maps, on_cpu.lessons.maps, atol=0.1, rtol=0.1)
    chosen = choice.fine_tuning
    recipe = dataclasses.replace(chosen.recipe, batch_size=8, steps=4 * rounds, rounds=rounds)
    context = dataclasses.replace(context, recipe=recipe, start_weights=chosen.weights, lessons=choice.lessons)
    method = FineTune(space, context, {"frozen_stages": 1, "dropout": 0.1, "reports": 1})
    training = method.finish(method.build_network(chosen.architecture), context)
    audits = audited(training.trainer.engine, 2)
    training.run()
    assert audits[0].waits == [] and len(training.validation_outputs) == 4
