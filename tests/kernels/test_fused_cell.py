"""The fused node against the textbook one in float64: outputs, gradients and batch-norm statistics."""

import copy
import sys

import darts_step
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from netcarve import kernels
from netcarve.kernels.stacked_mixture import stacked_mixture
from netcarve.methods.darts.relaxation import Logits
from netcarve.models import darts_network, darts_supernet, genotype
from netcarve.models.darts.operations import STANDARD, operation
from netcarve.space import InputChoice, LayerChoice

NAMES = [*STANDARD, "sep_conv_7x7", "dil_conv_7x7", "conv_3x3"]  # the last has no fused form


def stack(monkeypatch):
    """Take the GPU's way on the CPU."""
    monkeypatch.setattr(sys.modules["netcarve.kernels.mixture"], "native_mixture", stacked_mixture)
    monkeypatch.setattr(sys.modules["netcarve.kernels.mixture"], "suits", lambda *_: True)


def close(mine, theirs, tolerance=3e-4):
    assert len(mine) == len(theirs)
    for a, b in zip(mine, theirs):
        torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=tolerance * max(1, b.abs().max().item()))


def everything(y, upstream, leaves, model):
    gradients = torch.autograd.grad(y, leaves, upstream.to(y.dtype), materialize_grads=True)
    return [y, *gradients, *model.buffers()]


@st.composite
def nodes(draw, most_threads=3):
    count, kept = draw(st.integers(1, 3)), draw(st.integers(2, 8))
    pruned = st.lists(st.sampled_from(NAMES), min_size=kept, max_size=kept, unique=True)
    edges = [(draw(pruned), draw(st.integers(1, 2)), draw(st.integers(0, 1))) for _ in range(count)]
    sizes = draw(st.tuples(st.integers(3, 5), st.integers(2, 35), st.integers(2, 11), st.integers(1, 11)))
    return edges, sizes, *(draw(st.booleans()) for _ in range(2)), draw(st.integers(1, most_threads))


def check_node(case):
    edges, (batch, channels, height, width), searching, training, threads = case
    torch.manual_seed(0)
    layers = [LayerChoice({n: operation(n, channels, stride, searching) for n in names}) for names, stride, _ in edges]
    node = InputChoice(len(edges), 1, layers=layers).train(training)
    for tensor in node.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5 if tensor.ndim == 1 else tensor)
    exact = copy.deepcopy(node).double()
    inputs = [torch.randn(batch, channels, s * height - odd * (s - 1), s * width) for _, s, odd in edges]
    mine = [x.requires_grad_() for x in (torch.rand(len(edges)), torch.rand(len(edges), len(edges[0][0])), *inputs)]
    theirs = [x.detach().double().requires_grad_() for x in mine]
    node.mix(mine[0])
    for edge, row in zip(layers, mine[1]):
        edge.mix(row)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    y = node(mine[2:])
    found = everything(y, upstream := torch.randn_like(y), [*mine, *node.parameters()], node)
    torch.set_num_threads(before)
    parts = zip(theirs[0], theirs[1], exact.layers, theirs[2:])
    textbook = sum(beta * alpha * op(x) for beta, row, edge, x in parts for alpha, op in zip(row, edge.candidates))
    close(found, everything(textbook, upstream, [*theirs, *exact.parameters()], exact))


@settings(max_examples=25)
@given(nodes())
def test_a_native_node_equals_the_textbook_one(native, case):
    check_node(case)


@settings(max_examples=25)
@given(nodes(most_threads=1))  # it is all PyTorch's own operations
def test_a_stacked_node_equals_the_textbook_one(monkeypatch, case):
    stack(monkeypatch)
    check_node(case)


@pytest.mark.parametrize("way", ["native", "stacked", "plain"])
def test_the_supernet_equals_the_benchmarks_textbook_one(way, monkeypatch):
    theirs, mine = darts_step.Supernet(c=4, depth=3).double(), darts_supernet(channels=4, layers=3)
    for module in theirs.modules():
        module.p = 0
    theirs.alphas.data.normal_()
    weights = [p for p in theirs.parameters() if p is not theirs.alphas]
    for a, b in zip(mine.parameters(), weights, strict=True):
        a.data.copy_(b)
    logits, x = Logits(mine), torch.randn(3, 3, 12, 12)
    for row, alpha in zip(logits.rows, theirs.alphas.flatten(0, 1), strict=True):
        row.data.copy_(alpha)
    if way == "stacked":
        stack(monkeypatch)
    with kernels.using("plain" if way == "plain" else kernels.instruction_set()), kernels.accelerated(mine):
        logits.mix()
        found = everything(y := mine(x), upstream := torch.randn_like(y), [*logits.rows, *mine.parameters()], mine)
    y, dalphas, *rest = everything(theirs(x.double()), upstream, [theirs.alphas, *weights], theirs)
    close(found, [y, *dalphas.flatten(0, 1), *rest], 2e-3)


def test_the_evaluation_network_on_the_kernels_equals_the_plain_one():
    mine, x = darts_network(genotype("AmoebaNet"), (3, 9, 14), channels=6, layers=4), torch.randn(4, 3, 9, 14)
    theirs, upstream = copy.deepcopy(mine).double(), torch.randn(4, 10)
    with kernels.accelerated(mine):
        found = everything(mine(x), upstream, [*mine.parameters()], mine)
    close(found, everything(theirs(x.double()), upstream, [*theirs.parameters()], theirs), 2e-3)


def test_skip_dropout_has_its_rate_and_the_same_mask_both_ways(native):
    x, weights = torch.rand(8, 13, 20, 20).add(1).requires_grad_(), torch.tensor([0.5], requires_grad=True)
    y, other = (kernels.mixture([(x, nn.Identity())], weights, 0.3) for _ in range(2))
    assert type(y.grad_fn).__name__ == "_MixtureBackward"
    kept, upstream = y != 0, torch.randn_like(y)
    assert kept.float().mean().item() == pytest.approx(0.7, abs=0.01)
    for a, b in [(kept, other != 0), (kept[:, 1:], kept[:, :-1]), (kept[1:], kept[:-1])]:
        assert (a & b).float().mean().item() == pytest.approx(0.49, abs=0.015)
    wanted = everything(weights * x * kept / 0.7, upstream, [x, weights], nn.Identity())
    close(everything(y, upstream, [x, weights], nn.Identity()), wanted)


def test_pools_share_ties_as_pytorch_does_and_let_a_nan_through(native):
    x, pool = torch.randint(2, (2, 5, 6, 7)).float().requires_grad_(), nn.MaxPool2d(3, 1, 1)
    upstream, one = torch.randn_like(x), torch.ones(1)
    close(everything(kernels.mixture([(x, pool)], one), upstream, [x], pool), everything(pool(x), upstream, [x], pool))
    x.data[0, 1, 2, 2] = torch.nan
    for layer in (pool, operation("dil_conv_3x3", 5, 1, True).eval()):
        assert torch.equal(kernels.mixture([(x, layer)], one).isnan(), layer(x).isnan())


def test_the_gpus_way_needs_fewer_than_half_the_operations(monkeypatch):
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += not function.is_view and function is not torch.ops.aten._unsafe_view.default
            return function(*args, **(kwargs or {}))

    stack(monkeypatch)
    mine, theirs, x = darts_supernet(channels=2, layers=5), darts_step.Supernet(c=2), torch.randn(2, 3, 8, 8)
    Logits(mine).requires_grad_(False).mix(0.1)
    with Counting() as few:
        mine(x).sum().backward()
    with Counting() as many:
        theirs(x).sum().backward()
    print(few.count, many.count)
    assert few.count < many.count / 2


@pytest.mark.parametrize("way", ["native", "stacked", "plain"])
def test_an_operation_that_overwrites_its_input_leaves_it_to_the_others(way, monkeypatch):
    if way == "stacked":
        stack(monkeypatch)
    conv, pool = nn.Conv2d(3, 3, 1), nn.MaxPool2d(3, 1, 1)
    x, weights = torch.randn(2, 3, 4, 4, requires_grad=True), torch.rand(3, requires_grad=True)
    layers = [pool, nn.Sequential(nn.ReLU(inplace=True), conv), nn.Identity()]
    with kernels.using("plain" if way == "plain" else kernels.instruction_set()):
        y = kernels.mixture([(x, layer) for layer in layers], weights)
    textbook = weights[0] * pool(x) + weights[1] * conv(x.relu()) + weights[2] * x
    upstream, leaves = torch.randn_like(y), [x, weights, conv.weight]
    close(everything(y, upstream, leaves, conv), everything(textbook, upstream, leaves, conv))
