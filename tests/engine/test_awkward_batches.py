"""Streams whose len() errs, steps that change their batch in place, and batches of one sample."""

import copy
import itertools

import pytest
import torch
from support import batches, same_state, sgd, small_net, train_by_hand
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from netcarve import InputError
from netcarve.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer

CLOSE = {"atol": 1e-6, "rtol": 1e-5}


class Numbers(IterableDataset):
    def __init__(self, count, claimed):
        self.count, self.claimed = count, claimed

    def __len__(self):
        return self.claimed

    def __iter__(self):
        worker = get_worker_info()
        start, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return itertools.islice(itertools.count(), start, self.count, step)


def recorder():
    epochs = {}
    return Engine(lambda engine, batch: epochs.setdefault(engine.state.epoch, []).append(batch)), epochs


@pytest.mark.parametrize("claimed", [0, 2, 3, 5])
def test_an_epoch_is_one_pass_over_a_stream(claimed):
    engine, epochs = recorder()
    engine.run(Numbers(3, claimed), max_epochs=2)
    assert epochs == {1: [0, 1, 2], 2: [0, 1, 2]}


@pytest.mark.filterwarnings("ignore:.*worker")
def test_the_short_batches_of_workers_all_count():
    engine, epochs = recorder()
    engine.run(loader := DataLoader(Numbers(6, 6), 2, num_workers=2))
    assert len(loader) == 3 and sorted(torch.cat(epochs[1]).tolist()) == [*range(6)]


@pytest.mark.parametrize(("length", "wanted"), [(2, {1: [0, 1], 2: [2, 0]}), (None, {1: [0, 1, 2], 2: [0, 1, 2]})])
def test_a_resumed_stream_keeps_its_kind_of_epoch(length, wanted):
    engine, epochs = recorder()
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), engine.terminate)
    engine.run(Numbers(3, 2), max_epochs=2, epoch_length=length)
    resumed = Engine(engine.process_function)
    resumed.load_state_dict(engine.state_dict())
    resumed.run(Numbers(3, 2))
    assert epochs == wanted


def test_a_stream_without_an_end_falls_back_on_its_len(caplog):
    engine, epochs = recorder()
    engine.run(Numbers(None, 4), max_epochs=2)
    assert [len(seen) for seen in epochs.values()] == [100, 4] and "epoch_length" in caplog.text


class Doubling(nn.Module):
    def forward(self, x):
        return x.mul_(2)


def failing_once(model):
    """Make a model run out of memory in its first pass, after its last layer."""
    failures = [MemoryError()]

    def fail(*_):
        if failures:
            raise failures.pop()

    model[-1].register_forward_hook(fail)
    return model


@pytest.mark.parametrize(
    ("first", "options", "twin"),
    [
        (Doubling, {}, lambda x: 2 * x),
        (Doubling, {"recompute": True}, lambda x: 2 * x),
        (lambda: nn.LeakyReLU(0.5, inplace=True), {}, lambda x: F.leaky_relu(x, 0.5)),
        (nn.Identity, {"model_fn": lambda model, x: model(x.mul_(2))}, lambda x: 2 * x),
        (nn.Identity, {"prepare_batch": lambda batch, **_: (batch[0].mul_(2), batch[1])}, lambda x: 2 * x),
        (nn.Identity, {"differentiate": lambda backward, b: backward((b[0].mul_(2), b[1]))}, lambda x: 2 * x),
    ],
)
def test_a_retried_step_sees_the_batch_as_it_was(first, options, twin):
    reference = copy.deepcopy(body := small_net(norm=False))
    model = failing_once(nn.Sequential(first(), *body))
    create_supervised_trainer(model, sgd(model), F.cross_entropy, **options).run(batches(1), max_epochs=2)
    same_state(body, train_by_hand(reference, sgd(reference), [(twin(x), y) for x, y in batches(1)] * 2), **CLOSE)


@pytest.mark.parametrize("as_array", [False, True])
def test_a_retried_evaluation_sees_a_nested_batch_as_it_was(as_array):
    def prepare(batch, **_):
        return torch.as_tensor(batch["views"].pop()).add_(1), batch["label"]

    ((x, y),), body = batches(1), small_net().eval()
    wanted = body(2 * (x + 1))
    evaluator = create_supervised_evaluator(failing_once(nn.Sequential(Doubling(), body)), prepare_batch=prepare)
    found, _ = evaluator.run([{"views": [x.numpy() if as_array else x], "label": y}]).output
    torch.testing.assert_close(found, wanted)


def test_each_pass_of_a_step_sees_the_batch_as_it_was():
    reference = copy.deepcopy(body := small_net(norm=False))
    model = nn.Sequential(Doubling(), body)
    create_supervised_trainer(
        model, sgd(model), F.cross_entropy, differentiate=lambda backward, batch: backward(batch) + backward(batch)
    ).run(batches(1))
    doubled = [(2 * x, y) for x, y in batches(1)]
    same_state(
        body, train_by_hand(reference, sgd(reference), doubled, lambda *pair: 2 * F.cross_entropy(*pair)), **CLOSE
    )


def test_known_layers_get_the_batch_itself():
    (batch,), model = batches(1), nn.Sequential(small_net(), nn.ReLU(inplace=True))
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    trainer.run([batch])
    assert trainer.process_function.passes.forward.prepare(batch, batch[0].device)[0] is batch[0]


def test_a_batch_of_one_names_the_way_out_and_leaves_the_model_whole():
    model = nn.Sequential(small_net(), nn.BatchNorm1d(3))
    before = copy.deepcopy(model)
    with pytest.raises(InputError, match="drop_last"):
        create_supervised_trainer(model, sgd(model), F.cross_entropy).run(batches(1, size=1))
    same_state(model, before)


def test_one_picture_trains_if_its_pixels_give_statistics():
    reference = copy.deepcopy(model := small_net())
    create_supervised_trainer(model, sgd(model), F.cross_entropy).run(batches(1, size=1))
    same_state(model, train_by_hand(reference, sgd(reference), batches(1, size=1)))
