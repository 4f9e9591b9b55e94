import copy
import sys
import weakref

import pytest
import torch
from support import batches, python, same_state, sgd, small_net, train_by_hand
from torch import nn
from torch.nn import functional as F

from netcarve import InputError, OutOfMemory
from netcarve.engine import Accuracy, create_supervised_evaluator, create_supervised_trainer, host, plan_memory

FAILURES = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("MPS backend out of memory"),
    RuntimeError("GET was unable to find an engine to execute this computation"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    RuntimeError("could not create a primitive"),
    MemoryError(),
]
CLOSE = {"atol": 1e-6, "rtol": 1e-5}


def fail(layer, when, error=FAILURES[0], backward=False):
    """Make a layer run out of memory `when(batch size)`. Returns the sizes that it got through."""
    sizes = []

    def check(module, tensors):
        if when(len(tensors[0])):
            raise copy.copy(error)
        sizes.append(len(tensors[0]))

    (layer.register_full_backward_pre_hook if backward else layer.register_forward_pre_hook)(check)
    return sizes


@pytest.mark.parametrize("backward", [False, True])
def test_recomputing_comes_first_and_changes_nothing(backward, caplog):
    reference, attempts = copy.deepcopy(model := small_net(dropout=0.3)), iter([False, True])
    sizes = fail(model[1][0], lambda _: next(attempts, False), backward=backward)
    data = batches()
    torch.manual_seed(5)
    create_supervised_trainer(model, sgd(model), F.cross_entropy).run(data)
    torch.manual_seed(5)
    same_state(model, train_by_hand(reference, sgd(reference), data))
    assert set(sizes) == {8} and len(sizes) == (4 if backward else 7)
    assert [record.getMessage() for record in caplog.records] == [
        "Out of memory on cpu: retrying with activations recomputed."
    ]


@pytest.mark.parametrize("error", FAILURES)
@pytest.mark.parametrize("backward", [False, True])
def test_pieces_make_one_update_of_the_whole_batch(error, backward):
    reference, steps = copy.deepcopy(model := small_net(norm=False)), []
    fail(model[1][0], lambda size: size > 3, error, backward)
    trainer = create_supervised_trainer(model, sgd(model), F.cross_entropy, schedule=lambda s: steps.append(s) or 0.05)
    trainer.run(batches(size=11))
    same_state(model, train_by_hand(reference, sgd(reference), batches(size=11)), **CLOSE)
    assert steps == [0, 1, 2, 3] and torch.backends.mkldnn.enabled


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(torch.tensor([1.0, 5, 0.2])),
        nn.CrossEntropyLoss(ignore_index=1),
        nn.CrossEntropyLoss(reduction="sum"),
    ],
)
def test_pieces_respect_the_losss_own_weighting(loss):
    reference = copy.deepcopy(model := small_net(norm=False))
    create_supervised_trainer(model, sgd(model), loss, micro_batch=1).run(batches(2))
    same_state(model, train_by_hand(reference, sgd(reference), batches(2), loss), **CLOSE)


def test_a_failure_midway_through_accumulation_keeps_the_earlier_gradients():
    reference, attempts = copy.deepcopy(model := small_net(norm=False)), iter([False, True])
    fail(model[1][0], lambda _: next(attempts, False), backward=True)
    ((x, y),) = batches(1)
    trainer = create_supervised_trainer(model, sgd(model), F.cross_entropy, gradient_accumulation_steps=2)
    trainer.run(list(zip(x.chunk(2), y.chunk(2))))
    same_state(model, train_by_hand(reference, sgd(reference), [(x, y)]), **CLOSE)


def test_batch_norm_never_gets_one_sample_and_the_last_failure_leaves_the_model_whole(caplog):
    sizes = fail((model := small_net())[2], lambda size: size > 3)
    create_supervised_trainer(model, sgd(model), F.cross_entropy, micro_batch=1).run(batches(1, size=7))
    assert sorted(sizes) == [2, 2, 3] and "per piece" in caplog.text
    before = copy.deepcopy(model.state_dict())
    fail(model[2], lambda size: size > 1)
    with pytest.raises(OutOfMemory, match=r"on cpu, which has .*B free, even with 2 samples"):
        create_supervised_trainer(model, sgd(model), F.cross_entropy).run(batches(1))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_the_failed_steps_tensors_are_gone_before_the_retry():
    model, made, alive = small_net(norm=False), [], []
    model[0].register_forward_pre_hook(lambda *_: alive.append(sum(ref() is not None for ref in made)))
    model[0].register_forward_hook(lambda module, x, y: made.append(weakref.ref(y)))
    fail(model[4], lambda size: size > 4)
    create_supervised_trainer(model, sgd(model), F.cross_entropy).run(batches(1))
    assert alive[:3] == [0, 0, 0]


def test_other_errors_are_not_retried():
    sizes = fail((model := small_net())[0], lambda _: False)
    fail(model[1], lambda _: True, RuntimeError("CUDA error: an illegal memory access was encountered"))
    with pytest.raises(RuntimeError, match="illegal"):
        create_supervised_trainer(model, sgd(model), F.cross_entropy).run(batches())
    assert sizes == [8]


def test_evaluation_recovers_and_counts_every_sample():
    model, ((x, y),) = small_net(), batches(1, size=13)
    expected = int((model.eval()(x).argmax(1) == y).sum()) / 13
    sizes = fail(model.train()[1], lambda size: size > 1)
    assert create_supervised_evaluator(model, {"a": Accuracy()}).run([(x, y)]).metrics["a"] == expected
    assert sizes[-13:] == [1] * 13 and model.training


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_a_real_allocation_failure_is_survived():
    done = python("-c", """
import gc, resource, psutil, torch
from netcarve.engine import create_supervised_trainer
from torch import nn
model = nn.Sequential(nn.Upsample(600), nn.PReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.1), torch.nn.functional.mse_loss)
trainer.run([(-torch.ones(2, 1, 2, 2), torch.zeros(2, 1))])
gc.freeze()  # or each retry's collection would look through all of PyTorch
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 150_000_000, -1))
trainer.run([(-torch.ones(128, 1, 2, 2), torch.zeros(128, 1))])
print(round(model[1].weight.item(), 3))
""")  # fmt: skip
    assert done.stdout.strip() == "0.16" and "in pieces of" in done.stderr  # 0.25 * 0.8 * 0.8


def test_the_plan_recomputes_then_splits_then_refuses():
    model = nn.Sequential(*(small_net()[1] for _ in range(12)), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    before, example = copy.deepcopy(model), (torch.randn(1, 4, 128, 128), torch.zeros(1).long())

    def plan(room):
        return plan_memory(model, example, 128, room and host.resident_memory() + room, F.cross_entropy)

    whole = plan(None)
    kept = 128 * 12 * 2 * 4 * 128 * 128 * 4  # each block keeps its convolution's and its ReLU's output
    assert 1 < (whole.peak - host.resident_memory()) / kept < 1.3
    assert (whole.micro_batch, whole.recompute) == (128, False)
    assert ((lean := plan(kept)).micro_batch, lean.recompute) == (128, True)
    assert 2 <= (split := plan(kept // 4)).micro_batch < 64 and split.peak <= split.budget
    with pytest.raises(InputError, match="needs about"):
        plan(1_000_000)
    same_state(model, before)
    assert all(p.grad is None for p in model.parameters())
