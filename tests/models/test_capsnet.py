import copy
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import oracles, python, same_state, shapes, temperature_of
from torch import nn
from torch.nn import functional as F

import netcarve
from netcarve.engine import create_supervised_trainer
from netcarve.kernels.wide import toom_cook
from netcarve.limits import Limits
from netcarve.models import CapsNet
from netcarve.models.capsules import layers
from netcarve.models.capsules.network import margin_loss
from netcarve.models.capsules.space import CapsuleSpace
from netcarve.models.space import Shapes
from netcarve.space import activate, cost, extract, sample
from netcarve.tasks import Classification
from netcarve.training.evaluation import Evaluation, create_evaluator
from netcarve.training.prediction import as_input

ORACLE = oracles("capsnet")


def small(shape=(1, 12, 12), classes=3):
    return CapsNet(shape, classes, stem_width=6, primary_kinds=3)


def count(module):
    return sum(p.numel() for p in module.parameters())


def test_the_sizes_are_the_papers():
    model = CapsNet()
    assert count(model) == ORACLE["params_with_decoder"] == 8_215_568
    assert [*map(count, model.children())] == [
        ORACLE[key] for key in ("conv1", "primary_caps", "digit_caps", "decoder")
    ]
    lengths, capsules = model(torch.rand(1, 1, 28, 28))
    assert capsules.shape == (1, 10, 16) and torch.allclose(lengths, capsules.norm(dim=2), atol=1e-4)
    assert lengths.max() < 0.5 and CapsNet((3, 32, 32)).routed.weight.numel() == 2048 * 10 * 16 * 8


@pytest.mark.parametrize("rounds", [1, 2, 3])
def test_the_routing_oracle(rounds):
    example = ORACLE["routing_example"]
    weight = torch.tensor(example["u_hat_input_by_output_by_dim"]).permute(1, 2, 0)
    found = layers.route(torch.ones(1, 3, 1, 1), weight, rounds)[0]
    torch.testing.assert_close(found, torch.tensor(example[f"v_after_{rounds}_iterations"]), atol=2e-6, rtol=0)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 5), st.integers(1, 4))
def test_routing_equals_the_papers_procedure_sample_by_sample(kinds, size, classes, rounds):
    layer = layers.RoutedCapsules(kinds * size, size, 2, 3, classes, 4, rounds).double()
    maps, expected = torch.randn(3, kinds * size, 2, 3, dtype=torch.double, requires_grad=True), []

    def squash(s):
        return s * s.norm(dim=-1, keepdim=True) / (1 + s.square().sum(-1, keepdim=True))

    for one in maps:
        u = squash(one.view(kinds, size, 6).mT)
        predictions = torch.einsum("joksp,kps->kpjo", layer.weight.view(classes, 4, kinds, size, 6), u).flatten(0, 1)
        logits = torch.zeros(kinds * 6, classes, 1)
        for _ in range(rounds):
            v = squash((logits.softmax(1) * predictions).sum(0))
            logits = logits + (predictions * v).sum(2, keepdim=True)
        expected.append(v)
    pair = [(y, torch.autograd.grad(y.sin().sum(), (maps, layer.weight))) for y in (layer(maps), torch.stack(expected))]
    torch.testing.assert_close(*pair, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_squash(dtype):
    assert layers.squash(torch.tensor([3.0, 4.0], dtype=dtype)).tolist() == pytest.approx(
        [0.576923, 0.769231], 1e-3 if dtype.itemsize == 2 else 1e-5
    )
    zero = torch.zeros(2, 8, dtype=dtype, requires_grad=True)
    (layers.squash(zero).sum() + layers.lengths(zero).sum()).backward()
    assert not layers.squash(zero).any() and zero.grad.isfinite().all()


def test_half_precision_and_labels_that_do_not_fit():
    model, x = small().bfloat16(), torch.rand(4, 1, 12, 12).bfloat16()
    assert model.loss(x, model(x), torch.arange(4) % 3).isfinite()
    with pytest.raises(netcarve.InputError, match="do not go with 4 pictures"):
        model.loss(x, model(x), torch.arange(2))


def test_the_loss_and_the_decoders_mask():
    lengths = torch.tensor([[0.8, 0.3, 0.05], [0.95, 0.0, 0.1]])
    assert margin_loss(lengths, torch.eye(3)[[0, 0]]).tolist() == pytest.approx([0.03, 0])
    model, x, labels = small(), torch.rand(2, 1, 12, 12), torch.tensor([2, 1])
    capsules = F.normalize(torch.randn(2, 3, 16), dim=2) * lengths[..., None]
    for training, kept in ((True, labels), (False, torch.tensor([0, 0]))):
        alone = capsules * torch.eye(3)[kept][..., None]
        error = (model.decoder(alone.mT.flatten(1)) - x.flatten(1)).square().sum(1)
        expected = (margin_loss(lengths, torch.eye(3)[labels]) + 0.0005 * error).mean()
        for targets in (labels, labels.int(), labels[:, None], F.one_hot(labels, 3), torch.eye(3)[labels]):
            torch.testing.assert_close(model.train(training).loss(x, (lengths, capsules), targets), expected)


@settings(max_examples=20)
@given(st.integers(1, 3), st.integers(1, 150), st.integers(1, 40), st.integers(1, 30))
def test_any_size_and_any_device(channels, height, width, classes):
    with torch.device("meta"):
        model, x = small((channels, height, width), classes), torch.rand(2, channels, height, width)
    outputs = model(x)
    assert outputs[0].shape == (2, classes) and model.reconstruct(outputs[1]).shape == x.shape
    assert model.loss(x, outputs, torch.zeros(2, dtype=torch.long)).is_meta


@given(st.integers(9, 26), st.integers(9, 26), st.integers(1, 3))
def test_the_fast_convolution_equals_its_twin(height, width, batch):
    x, weight = torch.randn(batch, 5, height, width, requires_grad=True), torch.randn(4, 5, 9, 9, requires_grad=True)
    pair = [
        (y, torch.autograd.grad(y.square().sum() / 100, (x, weight)))
        for y in (toom_cook(x, weight), F.conv2d(x, weight, None, 2))
    ]
    torch.testing.assert_close(*pair, atol=2e-3, rtol=1e-4)


def test_a_wide_network_trains_on_the_fast_convolution_to_the_same_values(native):
    model, x = CapsNet((1, 20, 20), 2, stem_width=96, primary_kinds=12), torch.rand(2, 1, 20, 20)
    with torch.no_grad():
        expected = model(x)
    assert "Convolution" not in model.primary(torch.rand(1, 96, 12, 12)).grad_fn.name()
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_the_engine_trains_it_by_its_own_loss(wrap):
    model, x, y = small(), torch.rand(6, 1, 12, 12), torch.arange(6) % 3
    twin = copy.deepcopy(model)
    create_supervised_trainer(wrap(model), torch.optim.SGD(model.parameters(), 1)).run([(x, y)])
    twin.loss(x, twin(x), y).backward()
    torch.optim.SGD(twin.parameters(), 1).step()
    assert all(p.grad.any() for p in model.decoder.parameters())
    same_state(model, twin, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 9, 20), (1, 3, 3), (1, 70, 80)])
@pytest.mark.parametrize("seed", range(3))
def test_a_path_equals_its_network_and_its_cost_is_counted(seed, shape):
    space = CapsuleSpace(Shapes(shape, 3), Limits(macs=1))
    supernet, x = space.supernet(), torch.rand(2, *shape)
    activate(supernet, path := sample(supernet, seed))
    network = space.network(path)
    network.load_state_dict(extract(supernet).state_dict())
    torch.testing.assert_close(
        network.loss(x, network(x), torch.arange(2)), supernet.loss(x, supernet(x), torch.arange(2))
    )
    assert space.cost(path) == (count(network) - count(network.decoder), cost(network, shape).macs)


def test_candidates_are_scored_by_the_models_own_loss():
    model, x, y = small().eval(), torch.rand(6, 1, 12, 12), torch.arange(6) % 3
    totals = create_evaluator(model, Classification("abc"), None).run([(x, y)]).output
    assert Evaluation.from_totals(totals).loss == pytest.approx(model.loss(x, model(x), y).item())


def test_a_search_learns_by_that_loss_and_draws_its_reconstructions(shapes_npz):
    run = netcarve.search(shapes_npz, space="capsnet", epochs=18, max_macs="1M", device="cpu", progress=False)
    assert run.accuracy["test"] > 0.8 and run.macs <= 1e6 and run.result["candidates"] >= 12
    assert json.loads((run.path / "settings.json").read_text())["data"]["std"] == [1]
    sheet = np.asarray(Image.open(run.path / "reconstructions.png").convert("L"), float)
    given_, made = (sheet[:60, left : left + 60] for left in (0, 64))
    assert abs(given_.mean() - made.mean()) < 35  # an untrained decoder gives 128 everywhere
    Image.fromarray(shapes(1, seed=9)[0][0, ..., 0]).save("new.png")
    (answer,) = run.predict("new.png", device="cpu")
    weighed = run.model(as_input(shapes(1, seed=9)[0])) ** (1 / temperature_of(run))
    assert answer["probability"] == pytest.approx((weighed.max() / weighed.sum()).item(), abs=1e-3)


def test_the_published_network_trains_from_the_command_line(tmp_path):
    images, labels = shapes(30, (8, 8))
    np.savez("d.npz", x=images, y=labels)
    done = python("-m", "netcarve", "train", "d.npz", "--arch", "capsnet", "--epochs", 1, "--device", "cpu")
    assert done.returncode == 0 and "reconstructions.png" in done.stdout and not done.stderr, done.stderr
    assert netcarve.open_run("runs/d").architecture["primary.kinds"] == 32
    assert "import netcarve" not in (tmp_path / "runs/d/model/model.py").read_text()
