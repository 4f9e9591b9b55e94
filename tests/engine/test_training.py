import copy
from collections import namedtuple

import pytest
import torch
from support import batches, same_state, sgd, small_net, train_by_hand
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from netcarve import Diverged, InputError
from netcarve.engine import (
    Accuracy,
    ConfusionMatrix,
    Events,
    Loss,
    TopKCategoricalAccuracy,
    audit_transfers,
    create_supervised_evaluator,
    create_supervised_trainer,
)
from netcarve.schedules import poly_decay


def test_training_equals_a_plain_loop():
    reference = copy.deepcopy(model := small_net().eval())
    state = create_supervised_trainer(model, sgd(model), F.cross_entropy).run(batches(), max_epochs=2)
    same_state(model, train_by_hand(reference.train(), sgd(reference), batches() * 2))
    assert state.output.ndim == 0 and not state.output.requires_grad


def test_mixed_precision_follows_the_weights_inside_a_callers_autocast():
    inside = copy.deepcopy(alone := small_net())
    create_supervised_trainer(alone, sgd(alone), F.cross_entropy, amp_mode="bf16").run(batches())
    with torch.autocast("cpu", enabled=False):
        create_supervised_trainer(inside, sgd(inside), F.cross_entropy, amp_mode="bf16").run(batches())
    same_state(inside, alone)


def test_accumulation_equals_a_larger_batch():
    reference = copy.deepcopy(model := small_net(norm=False))
    halves = [half for x, y in batches() for half in zip(x.chunk(2), y.chunk(2))]
    create_supervised_trainer(model, sgd(model), F.cross_entropy, gradient_accumulation_steps=2).run(halves)
    same_state(model, train_by_hand(reference, sgd(reference), batches()), atol=1e-6, rtol=1e-5)


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.decoder = small_net(), nn.Linear(3, 36)

    def forward(self, x):
        return (scores := self.body(x)), scores.tanh()

    def loss(self, inputs, outputs, targets):
        return F.cross_entropy(outputs[0], targets) + F.mse_loss(self.decoder(outputs[1]), inputs.flatten(1))


@pytest.fixture(params=["bare", "DataParallel", "compile", "DDP", "compile of DDP"])
def wrap(request, tmp_path):
    if request.param == "DataParallel" and torch.cuda.is_available():
        pytest.skip("it would move the model to the card")
    if "DDP" in request.param:
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
        request.addfinalizer(torch.distributed.destroy_process_group)

    def wrapped(model):
        model = nn.parallel.DistributedDataParallel(model) if "DDP" in request.param else model
        model = torch.compile(model, backend="eager") if "compile" in request.param else model
        return nn.DataParallel(model) if request.param == "DataParallel" else model

    return wrapped


def test_a_models_own_loss_is_found_behind_wrappers(wrap):
    reference = copy.deepcopy(model := OwnLoss())
    create_supervised_trainer(wrap(model), sgd(model)).run(batches())
    optimizer = sgd(reference)
    for x, y in batches():
        train_by_hand(reference, optimizer, [(x, y)], lambda outputs, y, x=x: reference.loss(x, outputs, y))
    same_state(model, reference, atol=1e-6, rtol=1e-5)


def test_mistakes_are_named():
    with pytest.raises(InputError, match="pass loss_fn"):
        create_supervised_trainer(model := small_net(), sgd(model))
    with pytest.raises(InputError, match=r"no device 'cuda:99'.*present: .*cpu"):
        create_supervised_trainer(model, sgd(model), F.cross_entropy, "cuda:99")
    with pytest.raises(InputError, match="prepare_batch"):
        create_supervised_trainer(model, sgd(model), F.cross_entropy).run([{"x": 1, "y": 2}])
    model[1].to("meta")
    with pytest.raises(InputError, match=r"split across devices: cpu \(0.0.weight\), meta \(1.0.weight\)"):
        create_supervised_evaluator(model, {}, "auto")


def rates_used(schedule, **options):
    optimizer, seen = torch.optim.SGD((model := small_net()).parameters(), 0.1), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(optimizer.param_groups[0]["lr"]))
    create_supervised_trainer(model, optimizer, F.cross_entropy, schedule=schedule(optimizer), **options).run(
        batches(2), 2
    )
    return seen


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("schedule", "options", "rates"),
    [
        (lambda _: poly_decay(0.4, 4, 1), {}, [0.4, 0.3, 0.2, 0.1]),
        (lambda _: poly_decay(0.4, 4, 1), {"gradient_accumulation_steps": 2}, [0.4, 0.3]),
        (lambda _: poly_decay(0.4, 4, 1), {"schedule_unit": "epoch"}, [0.4, 0.4, 0.3, 0.3]),
        (lambda o: lr_scheduler.ExponentialLR(o, 0.5), {}, [0.1, 0.05, 0.025, 0.0125]),
        (lambda o: lr_scheduler.ExponentialLR(o, 0.5), {"schedule_unit": "epoch"}, [0.1, 0.1, 0.05, 0.05]),
    ],
)
def test_each_update_gets_its_rate(schedule, options, rates):
    assert rates_used(schedule, **options) == pytest.approx(rates)


def test_a_plateau_scheduler_gets_each_epochs_mean_loss():
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer := sgd(model := small_net()))
    trainer, losses = create_supervised_trainer(model, optimizer, F.cross_entropy, schedule=scheduler), []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(trainer.state.output.item()))
    trainer.run(batches(3))
    assert scheduler.best == pytest.approx(sum(losses) / 3)


def test_a_non_finite_batch_leaves_no_trace_and_many_end_the_run(caplog):
    reference, good = copy.deepcopy(model := small_net()), batches()
    bad = (good[0][0] * torch.inf, good[0][1])
    trainer = create_supervised_trainer(model, sgd(model), F.cross_entropy)
    trainer.run([bad, *good[:2], bad, *good[2:]])
    same_state(model, train_by_hand(reference, sgd(reference), good))
    assert "not finite" in caplog.text
    with pytest.raises(Diverged, match="lower the learning rate"):
        trainer.run([bad] * 500)
    same_state(model, reference)


def test_metrics_count_every_sample_once():
    scores, labels = torch.randn(11, 4), torch.randint(4, (11,))

    class Count:
        def reset(self):
            self.count = 0

        def update(self, output):
            self.count += len(output[1])

        def compute(self):
            return self.count

    metrics = {"top1": Accuracy(), "top2": TopKCategoricalAccuracy(2), "loss": Loss(nn.CrossEntropyLoss())}
    evaluator = create_supervised_evaluator(nn.Identity(), metrics | {"matrix": ConfusionMatrix(4), "count": Count()})
    for _ in range(2):
        found = evaluator.run(list(zip(scores.split(5), labels.split(5)))).metrics
    ranks = (scores > scores[range(11), labels, None]).sum(1)
    assert (found["top1"], found["top2"]) == (int((ranks < 1).sum()) / 11, int((ranks < 2).sum()) / 11)
    assert found["loss"] == pytest.approx(F.cross_entropy(scores, labels).item()) and found["count"] == 11
    assert torch.equal(found["matrix"], F.one_hot(labels, 4).T @ F.one_hot(scores.argmax(1), 4))


def test_evaluation_restores_each_modules_mode_and_takes_nested_batches():
    pair, modes = namedtuple("pair", "a b"), []
    model = small_net()
    model[1].eval()
    before = [module.training for module in model.modules()]

    def call(model, x):
        modes.append((model.training, torch.is_grad_enabled()))
        return model(x["image"].a)

    x, y = batches()[0]
    create_supervised_evaluator(model, {"a": Accuracy()}, model_fn=call, micro_batch=4).run(
        [({"image": pair(x, "b")}, y)]
    )
    assert modes == [(False, False)] * 2 and [module.training for module in model.modules()] == before


def test_the_audit_names_each_wait_by_its_line():
    x = torch.ones(3)
    with audit_transfers() as audit:
        x.sum().item()
        x.tolist()
        x[x > 0]
    assert [wait.operation for wait in audit.waits] == ["_local_scalar_dense", "tolist", "index"]
    lines = [int(wait.source.removeprefix(f"{__file__}:")) for wait in audit.waits]
    assert lines == [lines[0], lines[0] + 1, lines[0] + 2] and "Waits: 3" in str(audit)


def test_a_step_on_the_cpu_has_nothing_that_would_wait_on_a_device():
    trainer = create_supervised_trainer(model := small_net(), torch.optim.Adam(model.parameters()), F.cross_entropy)
    with audit_transfers() as audit:
        trainer.run(batches())
    assert audit.waits == audit.copies == [] and "convolution_backward" in str(audit)
