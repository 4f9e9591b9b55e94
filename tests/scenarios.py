"""What every process checks of the engine. test_engine_processes.py runs this under torchrun."""

import copy
import random
import sys

import numpy as np
import pytest
import torch
from support import batches, same_state, sgd, small_net, train_by_hand
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import netcarve
from netcarve.batch_parts import BatchPart
from netcarve.compat.nni import SPOSSupernetTrainer, mutables
from netcarve.compat.nni.darts import DartsTrainer
from netcarve.engine import (
    Accuracy,
    Checkpoints,
    ConfusionMatrix,
    Events,
    Loss,
    alone,
    audit_transfers,
    create_supervised_evaluator,
    create_supervised_trainer,
)
from netcarve.engine.processes import place, team
from netcarve.models import CapsNet
from netcarve.space import LayerChoice, activate, choices, extract, sample

RANK, SIZE = team().rank, team().size
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
SCENARIOS = []
scenario = SCENARIOS.append


def equal_everywhere(*modules):
    for module in modules:
        for other in team().gather(module.state_dict()):
            torch.testing.assert_close(module.state_dict(), other, rtol=0, atol=0)


def twins(make):
    model = make()
    return model, copy.deepcopy(model)


def supernet():
    def choice():
        return LayerChoice([nn.Linear(36, 36), nn.Sequential(nn.Linear(36, 36), nn.Tanh()), nn.Identity()])

    return nn.Sequential(nn.Flatten(), choice(), choice(), nn.Linear(36, 3))


@scenario
def the_same_data_gives_the_update_of_one_process():
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]), ignore_index=1)
    for loss_fn in (nn.functional.cross_entropy, weighted, nn.CrossEntropyLoss(reduction="sum")):
        model, twin = twins(lambda: small_net(norm=False))
        data = [(x, y.index_fill(0, torch.tensor(0), 2)) for size in (8, 7, 1, 2) for x, y in batches(1, size)]
        seen = []
        model.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(len(inputs[0])))
        create_supervised_trainer(model, sgd(model), loss_fn).run(data)
        same_state(model, train_by_hand(twin, sgd(twin), data, loss_fn), **CLOSE)
        equal_everywhere(model)
        assert sum(team().gather(seen[0])) == 8


@scenario
def a_shuffled_loader_and_the_output_are_those_of_one_process():
    def outputs(model):
        torch.manual_seed(5)
        loader = DataLoader(TensorDataset(*batches(1, 22)[0]), 8, shuffle=True)
        trainer = create_supervised_trainer(
            model, sgd(model), nn.CrossEntropyLoss(), output_transform=lambda *parts: parts, max_grad_norm=0.5
        )
        found = []
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: found.append(trainer.state.output))
        trainer.run(loader, max_epochs=2)
        return found

    model, twin = twins(lambda: small_net(norm=False))
    with alone():
        expected = outputs(twin)
    torch.testing.assert_close(outputs(model), expected, **CLOSE)


@scenario
def data_of_their_own_adds_up_even_when_one_runs_out():
    model, twin = twins(lambda: small_net(norm=False))
    data = batches(3, 9)
    own = [(x[RANK::SIZE], y[RANK::SIZE]) for x, y in data[:2]] + data[2:] * (RANK == 1)
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0])))
    assert trainer.run(own, max_epochs=2).iteration == 6
    same_state(model, train_by_hand(twin, sgd(twin), data * 2, trainer.process_function.passes.loss_fn), **CLOSE)


@scenario
def unseeded_processes_draw_one_path_and_stay_equal():
    torch.manual_seed(RANK)
    random.seed(RANK)
    model = nn.Sequential(small_net(dropout=0.3)[:3], nn.Conv2d(4, 1, 1), supernet())
    trainer, paths = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss()), []

    @trainer.on(Events.ITERATION_STARTED)
    def draw():
        paths.append((sample(model), random.random()))
        activate(model, paths[-1][0])

    trainer.run(batches(8, 7) + batches(1, 3))
    assert len({path for path, _ in paths}) > 2 and all(other == paths for other in team().gather(paths))
    assert model[0][0][1].num_batches_tracked == 9 and model[0][0][1].running_mean.any()
    equal_everywhere(model)


@scenario
def a_changing_path_behind_ddp_leaves_the_others_alone():
    model, twin = twins(supernet)
    wrapped, optimizer = nn.parallel.DistributedDataParallel(model), sgd(twin)
    assert choices(wrapped) == choices(twin)
    trainer = create_supervised_trainer(wrapped, sgd(model), nn.CrossEntropyLoss())
    trainer.add_event_handler(
        Events.ITERATION_STARTED, lambda: activate(wrapped, sample(wrapped, trainer.state.iteration))
    )
    trainer.run(data := batches(6))
    for step, batch in enumerate(data, 1):
        activate(twin, sample(twin, step))
        train_by_hand(twin, optimizer, [batch])
    same_state(model, twin, **CLOSE)
    same_state(extract(wrapped, sample(twin, 0)), extract(twin, sample(twin, 0)), **CLOSE)


@scenario
def different_paths_and_sparse_gradients_do_no_harm():
    model = supernet()
    activate(model, {"1": RANK, "2": 0})
    create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss()).run(batches())
    table, twin = twins(lambda: nn.Embedding(9, 3, sparse=True))
    data = [(torch.arange(6), torch.arange(6) % 3)] * 2
    create_supervised_trainer(table, torch.optim.SparseAdam(table.parameters()), nn.CrossEntropyLoss()).run(data)
    same_state(table, train_by_hand(twin, torch.optim.SparseAdam(twin.parameters()), data), **CLOSE)
    equal_everywhere(model, table)


class Tight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, room, where):
        ctx.fails = len(x) > room
        if ctx.fails and where == "forward":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.fails:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return gradient, None, None


def tighten(model, room, where):
    if RANK == 1:
        model[1].register_forward_hook(lambda _, __, y: Tight.apply(y, room, where))


@scenario
def one_process_runs_out_of_memory_and_recovers():
    for where in ("forward", "backward"):
        model, twin = twins(lambda: small_net(norm=False))
        tighten(model, 2, where)
        trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
        trainer.run(data := batches(3, 18))
        assert (trainer.process_function.recovery.micro_batch is not None) == (RANK == 1)
        same_state(model, train_by_hand(twin, sgd(twin), data), **CLOSE)
        equal_everywhere(model)
        found = create_supervised_evaluator(model).run(data[:1]).output[0]
        torch.testing.assert_close(found, twin(data[0][0]), **CLOSE)


@scenario
def a_failure_in_one_process_is_raised_in_all():
    model, twin = twins(small_net)
    tighten(model, 0, "backward")
    with pytest.raises(netcarve.OutOfMemory):
        create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss()).run(batches())
    same_state(model, twin)
    twin.register_forward_hook(lambda *_: 1 / (RANK - 1) and None)
    for engine in (
        create_supervised_trainer(twin, sgd(twin), nn.CrossEntropyLoss()),
        create_supervised_evaluator(twin),
    ):
        with pytest.raises(ZeroDivisionError if RANK == 1 else netcarve.ProcessLost, match="division by zero"):
            engine.run(batches())


@scenario
def a_nan_in_one_process_is_skipped_by_all():
    model, twin = twins(small_net)
    ((x, y),) = batches(1)
    x[-1] = torch.nan
    create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss()).run([(x, y)])
    same_state(model, twin)


@scenario
def evaluation_counts_each_sample_once():
    model = small_net().eval()
    for count in (1, 2, 11):
        ((x, y),), data = batches(1, count), TensorDataset(*batches(1, count)[0])
        expected = torch.bincount(3 * y + model(x).argmax(1), minlength=9).view(3, 3)
        for loader in (
            DataLoader(data, 4, shuffle=True),
            DataLoader(data, 2, sampler=DistributedSampler(data)),
            [(x, y)] * (RANK == SIZE - 1),
            iter([(x[i : i + 1], y[i : i + 1]) for i in range(RANK, count, SIZE)]),
        ):
            metrics = {"counts": ConfusionMatrix(3), "accuracy": Accuracy(), "loss": Loss(nn.CrossEntropyLoss())}
            found = create_supervised_evaluator(model, metrics).run(loader).metrics
            assert torch.equal(found["counts"], expected) and found["accuracy"] == expected.trace().item() / count
            assert found["loss"] == pytest.approx(nn.functional.cross_entropy(model(x), y).item(), rel=1e-4)


@scenario
def capsnet_trains_its_decoder():
    model, twin = twins(lambda: CapsNet((1, 6, 6), 3, stem_width=4, primary_kinds=2))
    ((x, y),) = batches(1, 7)
    create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0)).run([(x.sigmoid(), y)])
    twin.loss(x.sigmoid(), twin(x.sigmoid()), y).backward()
    assert twin.decoder[0].weight.grad.any()
    for ours, theirs in zip(model.parameters(), twin.parameters()):
        assert (ours.grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm()


@scenario
def a_launcher_need_not_say_which_processes_share_a_machine():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("LOCAL_WORLD_SIZE", "LOCAL_RANK"):
            patch.delenv(name)
            assert place() == (RANK, SIZE)


@scenario
def parts_of_a_batch_give_the_update_of_the_whole():
    model, twin = twins(lambda: small_net(norm=False))
    data, loss = batches(3, 8), nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))
    rows = team().part.rows(8)
    trainer = create_supervised_trainer(model, sgd(model), loss, output_transform=lambda x, y, scores, _: (scores, y))
    scores, labels = trainer.run([BatchPart((x[rows], y[rows]), rows, y) for x, y in data]).output
    assert len(scores) == 8 and torch.equal(labels, data[-1][1])
    same_state(model, train_by_hand(twin, sgd(twin), data, loss), **CLOSE)


@scenario
def the_first_process_alone_keeps_checkpoints():
    def run(folder, epochs):
        torch.manual_seed(3)
        model = small_net(dropout=0.2)
        trainer = create_supervised_trainer(model, optimizer := sgd(model), nn.CrossEntropyLoss())
        Checkpoints(f"{folder}-{RANK}").attach(trainer, model=model, optimizer=optimizer)
        trainer.run(DataLoader(TensorDataset(*batches(1, 21)[0]), 7, shuffle=True), max_epochs=epochs)
        return model

    run("broken", 1)
    same_state(run("broken", 3), run("whole", 3))
    assert bool(Checkpoints(f"broken-{RANK}")._files()) == (RANK == 0)


@scenario
def what_one_process_does_alone_leaves_the_shuffle_and_the_paths_alike():
    model, data, seen, drawn = small_net(), TensorDataset(batches(1, 12)[0][0], torch.arange(12)), [], []
    trainer = create_supervised_trainer(model, sgd(model), lambda scores, y: seen.extend(y.tolist()) or scores.mean())

    @trainer.on(Events.EPOCH_COMPLETED)
    def evaluate():
        with alone():
            RANK or create_supervised_evaluator(model).run(DataLoader(data, 4))

    trainer.run(DataLoader(data, 6, shuffle=True), max_epochs=3)
    assert sorted(y for own in team().gather(seen) for y in own) == sorted([*range(12)] * 3)
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: drawn.append((random.random(), np.random.rand())))
    trainer.run(([random.random(), np.random.rand(RANK)][:RANK], batch)[1] for batch in batches(3, seed=RANK))
    assert all(other == drawn for other in team().gather(drawn))


@scenario
def a_distributed_sampler_resumes_within_an_epoch_and_with_fewer_processes():
    def run(seen, sampler, stop=None):
        model = small_net(norm=False)
        trainer = create_supervised_trainer(
            model, sgd(model), lambda scores, y: seen.extend(y.tolist()) or scores.mean()
        )
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: sampler.set_epoch(trainer.state.epoch))
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: trainer.state.iteration == stop and trainer.terminate()
        )
        if saved:
            trainer.load_state_dict(saved)
        trainer.run(DataLoader(data, 2, sampler=sampler), max_epochs=1)
        return trainer.state_dict()

    data, saved, first = TensorDataset(batches(1, 8 * SIZE)[0][0], torch.arange(8 * SIZE)), None, []
    saved = run(first, DistributedSampler(data), stop=2)
    run(rest := [], DistributedSampler(data))
    with alone():
        run(single := [], DistributedSampler(data, 1, 0))
    for later in ([y for own in team().gather(rest) for y in own], single):
        assert sorted(sum(team().gather(first), later)) == [*range(8 * SIZE)]


@scenario
def arrays_of_their_own_and_of_other_shapes_are_all_evaluated():
    batch = np.ones((2, 3 + RANK, 5), np.float32), np.zeros((2, 5), np.int64)
    evaluator = create_supervised_evaluator(
        nn.Identity(),
        {"width": Loss(lambda scores, y: torch.tensor(float(scores.shape[1])))},
        prepare_batch=lambda pair, **_: [*map(torch.from_numpy, pair)],
    )
    assert evaluator.run([batch]).metrics["width"] == 3 + (SIZE - 1) / 2


@scenario
def an_assigned_buffer_and_sync_batch_norm_stay_equal():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(small_net())
    model.register_buffer("mean", torch.zeros(()))
    model.register_forward_pre_hook(lambda _, inputs: setattr(model, "mean", model.mean + inputs[0].mean()))
    create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss()).run(data := batches())
    torch.testing.assert_close(model.mean, sum(x.mean() for x, _ in data), **CLOSE)
    equal_everywhere(model)


@scenario
def a_step_reads_nothing_back():
    model = small_net()
    with create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss()).stepping() as step:
        step(batches()[0])
        with audit_transfers() as audit:
            step(batches()[1])
    assert audit.operations and not audit.waits, audit.waits


@scenario
def nnis_trainers_match_one_process():
    def train(kind):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), mutables.LayerChoice([nn.Linear(36, 3), nn.Linear(36, 3)], key="a"))
        given, data = (model, nn.CrossEntropyLoss(), lambda *_: {}, sgd(model), 2), TensorDataset(*batches(1, 24)[0])
        if kind is DartsTrainer:
            trainer = kind(*given, data, data, batch_size=6, workers=0, arc_learning_rate=0.01, unrolled=True)
        else:
            trainer = kind(*given, DataLoader(data, 6, shuffle=True), DataLoader(data, 6))
        trainer.train()
        return nn.ModuleList([model, trainer.mutator])

    for kind in (SPOSSupernetTrainer, DartsTrainer):
        with alone():
            expected = train(kind)
        same_state(found := train(kind), expected, rtol=1e-3, atol=1e-4)
        equal_everywhere(found)


if __name__ == "__main__":
    assert distributed.get_world_size() == SIZE == int(sys.argv[1])
    for check in SCENARIOS:
        torch.manual_seed(0)
        check()
        if RANK == 0:
            print("passed:", check.__name__, flush=True)
    distributed.destroy_process_group()
    assert team().size == 1
