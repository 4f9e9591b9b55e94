"""Every native kernel against plain PyTorch in float64, in value and gradient, on each instruction set."""

import copy

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from netcarve import kernels
from netcarve.kernels.library import runnable

sides, batches, threads = st.integers(1, 13), st.integers(1, 5), st.integers(1, 3)


def agree(fast, plain, tensors, kernel):
    mine = fast(*tensors)
    assert type(mine.grad_fn).__name__.startswith(f"{kernel}Backward")
    upstream = torch.randn_like(mine)
    found = [mine, *torch.autograd.grad(mine, [x for x in tensors if x.requires_grad], upstream)]
    torch.set_num_threads(1)  # with more threads than free cores, the reference's many small steps mostly wait
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in tensors]
    theirs = plain(*exact)
    wanted = [theirs, *torch.autograd.grad(theirs, [x for x in exact if x.requires_grad], upstream.double())]
    for a, b in zip(found, wanted):
        torch.testing.assert_close(a.double(), b, rtol=0, atol=1e-4 * max(1, b.abs().max().item()))


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@given(
    st.integers(1, 20),
    st.sampled_from([3, 4, 7, 8, 14]),
    st.sampled_from([3, 4, 7, 11]),
    st.integers(1, 90),
    st.integers(1, 90),
    threads,
)
def test_winograd(native, batch, height, width, inputs, outputs, threads):
    torch.set_num_threads(threads)
    tensors = [leaf(batch, inputs, height, width), leaf(outputs + 2, inputs + 1, 5, 5)[:outputs, :inputs, 1:4, 1:4]]
    agree(lambda x, w: kernels.conv2d(x, w, 1, 1), lambda x, w: F.conv2d(x, w, None, 1, 1), tensors, "_Winograd")


@given(
    batches,
    sides,
    sides,
    st.integers(1, 4),
    st.integers(1, 50),
    st.sampled_from([1, 3, 5, 9]),
    st.integers(1, 4),
    st.integers(1, 3),
    threads,
)
def test_stem_with_its_pool(native, batch, height, width, inputs, outputs, kernel, stride, pool, threads):
    torch.set_num_threads(threads)
    agree(
        lambda x, w: kernels.conv2d(x, w, stride, kernel // 2, pool=pool),
        lambda x, w: F.max_pool2d(F.conv2d(x, w, None, stride, kernel // 2), pool, ceil_mode=True),
        [torch.randn(batch, inputs, height, width), leaf(outputs, inputs, kernel, kernel)],
        "_Stem",
    )


@given(
    batches,
    sides,
    sides,
    st.integers(2, 40),
    st.sampled_from([1, 2, 3, 5, 7]),
    st.integers(1, 3),
    st.integers(1, 2),
    st.booleans(),
    threads,
)
def test_depthwise(native, batch, height, width, channels, kernel, stride, dilation, padded, threads):
    torch.set_num_threads(threads)
    geometry = (stride, kernel // 2 * dilation * padded, dilation, channels)
    assume((kernel - 1) * dilation < min(height, width) + 2 * geometry[1])
    tensors = [leaf(batch, channels, height, width), leaf(channels, 1, kernel, kernel)]
    agree(
        lambda x, w: kernels.conv2d(x, w, *geometry),
        lambda x, w: F.conv2d(x, w, None, *geometry),
        tensors,
        "_Depthwise",
    )


@given(batches, sides, sides, st.integers(1, 40), st.tuples(sides, sides) | st.just((2, 2)), threads)
def test_max_pool_with_ties(native, batch, height, width, channels, window, threads):
    torch.set_num_threads(threads)
    x = torch.randint(-3, 3, (batch, channels, height, width)).float().requires_grad_()
    agree(lambda x: kernels.max_pool(x, window), lambda x: F.max_pool2d(x, window, ceil_mode=True), [x], "_MaxPool")


@given(
    st.integers(4, 9),
    sides,
    sides,
    st.integers(1, 40),
    st.sampled_from(["identity", "relu", "silu", "relu6"]),
    st.booleans(),
    threads,
)
def test_batch_norm_and_its_statistics(native, batch, height, width, channels, activation, affine, threads):
    torch.set_num_threads(threads)
    mine = [torch.randn(channels), torch.rand(channels) + 0.5]
    theirs = [statistic.double() for statistic in mine]
    act = {"identity": nn.Identity(), "relu": F.relu, "silu": F.silu, "relu6": F.relu6}[activation]
    x = (torch.randn(batch, channels, height, width) + 5).requires_grad_()
    agree(
        lambda x, w=None, b=None: kernels.batch_norm(x, *mine, w, b, True, 0.3, activation=activation),
        lambda x, w=None, b=None: act(F.batch_norm(x, *theirs, w, b, True, 0.3)),
        [x, leaf(channels), leaf(channels)] if affine else [x],
        "_BatchNorm",
    )
    torch.testing.assert_close(mine, [statistic.float() for statistic in theirs])
    torch.set_num_threads(threads)
    with torch.no_grad():
        found = kernels.batch_norm(x * 50 - 250, *mine, None, None, False, activation=activation)
        torch.testing.assert_close(found, act(F.batch_norm(x * 50 - 250, *mine)), atol=1e-4, rtol=1e-5)


def test_a_nan_is_not_swallowed(native):
    x = torch.randn(2, 3, 4, 4)
    x[0, 1, 2, 2] = torch.nan
    assert kernels.max_pool(x, (2, 2)).isnan().sum() == 1
    for activation in ("relu", "silu", "relu6"):
        y = kernels.batch_norm(x, torch.zeros(3), torch.ones(3), None, None, True, activation=activation)
        assert y.isnan().all((0, 2, 3)).tolist() == [False, True, False]


@pytest.mark.parametrize("instruction_set", [runnable()[0], "plain"])
def test_an_accelerated_model_trains_as_the_plain_one(instruction_set):
    plain = nn.Sequential(
        *(nn.Conv2d(3, 12, 3, padding=1, bias=False), nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(12), nn.SiLU()),
        *(nn.Conv2d(12, 20, 3, padding=1, bias=False), nn.BatchNorm2d(20, affine=False), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(20, 20, 5, padding=2, groups=20, bias=False), nn.Conv2d(20, 8, (1, 3), padding="same")),
        *(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 4)),
    )
    fast, x, seen = copy.deepcopy(plain), torch.randn(6, 3, 15, 13), []
    fast[6].register_forward_hook(lambda *_: seen.append(1))
    with kernels.using(instruction_set), kernels.accelerated(fast):
        fast(x).square().sum().backward()
    plain(x).square().sum().backward()
    for a, b in zip(fast.parameters(), plain.parameters()):
        torch.testing.assert_close(a.grad, b.grad, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert seen == [1] and "forward" not in vars(fast)


def test_mismatched_shapes_get_pytorchs_error_and_never_reach_c():
    with pytest.raises(RuntimeError, match="channels"):
        kernels.conv2d(torch.randn(2, 8, 8, 8), torch.randn(4, 6, 3, 3), 1, 1)
    with pytest.raises(RuntimeError, match="elements"):
        kernels.batch_norm(torch.randn(2, 8, 4, 4), torch.zeros(3), torch.ones(3), None, None, True)


@given(
    st.integers(2, 12),
    sides,
    sides,
    st.integers(2, 30),
    threads,
    st.lists(
        st.tuples(st.booleans(), st.sampled_from([0, 1, 3, 7]), st.integers(1, 2), st.sampled_from([0, 0, 1, 9, 16])),
        min_size=1,
        max_size=3,
    ),
    st.booleans(),
)
def test_a_row_of_units(native, batch, height, width, channels, threads, units, rectified):
    """A unit is: a ReLU or not, a depthwise kernel, its stride, and new channels, the same (1) or no mixer."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    x, layers = leaf(batch + 4, channels, height, width), []
    for relu, kernel, stride, outputs in units:
        layers += [nn.ReLU()] * relu
        if kernel:
            layers.append(nn.Conv2d(channels, channels, kernel, stride, kernel // 2, groups=channels, bias=False))
        if outputs or not kernel:
            layers.append(nn.Conv2d(channels, channels := outputs if outputs > 1 else channels, 1, bias=False))
        layers.append(nn.BatchNorm2d(channels, eps=0.1))
    exact = copy.deepcopy(row := nn.Sequential(*layers, *[nn.ReLU()] * rectified)).double()
    with kernels.accelerated(row):
        agree(
            lambda x, *_: row(x),
            lambda x, *w: torch.func.functional_call(exact, dict(zip(dict(exact.named_parameters()), w)), x),
            [x, *row.parameters()],
            "_Mixture",
        )
    torch.testing.assert_close(row.state_dict(), exact.float().state_dict(), atol=1e-4, rtol=1e-4)
