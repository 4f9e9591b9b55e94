"""Every native kernel against plain PyTorch in float64, in value and gradient, on each instruction set."""

import pytest
import torch
from comparing import agree
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from netcarve import kernels
from netcarve.kernels import library, nodes, operations
from netcarve.models.backbones.layers import InvertedResidual
from netcarve.models.backbones.resnet import BasicBlock

ONLY_KERNELS = {"_Chain", "_Moments", "Clone", "Mul"}  # the last two are of copying the input and the weights
ACTIVATIONS = [nn.Identity, nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish]

batches, threads, channels = st.integers(1, 5), st.integers(1, 3), st.integers(1, 40)
sides = st.integers(1, 13) | st.integers(17, 41)  # from 17 rows on, a picture may be cut into bands
precisions = st.sampled_from(["float32", "float32", "bfloat16", "pairs"])


@pytest.fixture
def check(native, monkeypatch):
    """check(module, shape, threads, precision) is `agree`. In "pairs", the products are of bfloat16 values too."""
    has_pairs = kernels.instruction_set() != "avx512" or library.multiplies_pairs()  # the others emulate them
    monkeypatch.setattr(nodes, "_FEWEST_VALUES_TO_REMAKE", 0)

    def run(module, shape, threads, precision, cache=2**24, **options):
        monkeypatch.setattr(nodes, "_CACHE_BYTES", cache)
        monkeypatch.setattr(library, "multiplies_pairs", lambda: precision == "pairs" and has_pairs)
        return set(agree(module, shape, threads, precision != "float32", **options))

    return run


@given(batches, sides, sides, channels, channels, st.sampled_from([1, 1, 2, 3, 7]), st.data(), threads, precisions)
def test_a_dense_convolution(check, batch, height, width, inputs, outputs, kernel, data, threads, precision):
    stride, padding = data.draw(st.tuples(st.integers(1, 3), st.integers(0, kernel - 1)))
    assume(kernel <= min(height, width) + 2 * padding and height * width > 1)
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=data.draw(st.booleans()))
    assert "Convolution" not in check(conv, (batch, inputs, height, width), threads, precision)


@settings(max_examples=20)
@given(st.integers(1, 9), st.sampled_from([3, 4, 7, 8, 14, 23]), st.sampled_from([3, 4, 7, 11, 30]), st.data(), threads)
def test_winograd(check, batch, height, width, data, threads):
    inputs, outputs, precision = data.draw(st.tuples(st.integers(8, 90), st.integers(8, 90), precisions))
    assert operations.winograd_pays(height, width, inputs, outputs)
    row = nn.Sequential(nn.BatchNorm2d(inputs).eval(), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
    assert check(row, (batch, inputs, height, width), threads, precision) <= ONLY_KERNELS


@settings(max_examples=12)
@given(batches, st.integers(1, 8), st.integers(1, 8), st.integers(129, 150), st.integers(129, 150), threads, precisions)
def test_a_wide_convolution_on_small_maps(check, batch, height, width, inputs, outputs, threads, precision):
    ran = check(nn.Conv2d(inputs, outputs, 3, padding=1), (batch, inputs, height, width), threads, precision)
    assert "_SmallMaps" in ran


@given(batches, sides, sides, channels, st.data(), threads, precisions)
def test_a_depthwise_convolution_with_uneven_padding(check, batch, height, width, channels, data, threads, precision):
    kernel, dilation = data.draw(st.sampled_from([(3, 1), (5, 1), (7, 1), (3, 2), (5, 2)]))
    reach = (kernel - 1) * dilation + 1
    left, right, top, bottom = data.draw(st.tuples(*[st.integers(0, reach - 1)] * 4))
    assume(reach <= min(height + top + bottom, width + left + right))
    conv = nn.Conv2d(channels, channels, kernel, data.draw(st.integers(1, 2)), dilation=dilation, groups=channels)
    row = nn.Sequential(nn.ZeroPad2d((left, right, top, bottom)), conv)
    assert check(row, (batch, channels, height, width), threads, precision) <= ONLY_KERNELS


@given(batches, sides, sides, channels, st.data(), threads)
def test_a_pool(check, batch, height, width, channels, data, threads):
    kernel = data.draw(st.tuples(st.integers(1, min(height, 5)), st.integers(1, min(width, 5))))
    stride, ceil_mode = data.draw(st.tuples(st.integers(1, 3), st.booleans()))
    options = {"stride": stride, "padding": data.draw(st.integers(0, min(kernel) // 2)), "ceil_mode": ceil_mode}
    pools = [nn.MaxPool2d(kernel, **options), nn.AvgPool2d(kernel, count_include_pad=False, **options)]
    pool = data.draw(st.sampled_from([*pools, nn.AdaptiveAvgPool2d(1)]))
    assert check(pool, (batch, channels, height, width), threads, "float32") <= ONLY_KERNELS


@given(batches, sides, sides, channels, st.tuples(st.integers(1, 13), st.integers(1, 13)) | st.just((2, 2)))
def test_a_max_pool_shares_ties_as_pytorch_does(native, batch, height, width, channels, window):
    x = torch.randint(-3, 3, (batch, channels, height, width)).float().requires_grad_()
    mine, theirs = kernels.max_pool(x, window), F.max_pool2d(x, window, ceil_mode=True)
    upstream = torch.randn_like(theirs)
    assert type(mine.grad_fn).__name__ == "_ChainBackward" and torch.equal(mine, theirs)
    assert torch.equal(*(torch.autograd.grad(y, x, upstream)[0] for y in (mine, theirs)))


@given(sides, sides, channels, st.sampled_from(ACTIVATIONS), st.data(), threads)
def test_a_batch_norm_and_its_statistics(check, height, width, channels, activation, data, threads):
    affine, tracks, training = data.draw(st.tuples(st.booleans(), st.booleans(), st.booleans()))
    norm = nn.BatchNorm2d(channels, 0.01, data.draw(st.sampled_from([0.3, None])), affine, tracks).train(training)
    assert (
        check(
            nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), norm, activation()),
            (4, channels, height, width),
            threads,
            "float32",
        )
        <= ONLY_KERNELS
    )


@given(st.integers(2, 5), sides, sides, st.integers(2, 20), st.data(), threads, precisions)
def test_an_inverted_bottleneck(check, batch, height, width, inputs, data, threads, precision):
    assume(height * width > 4)
    kernel, stride, outputs = data.draw(
        st.tuples(st.sampled_from([3, 5]), st.integers(1, 2), st.sampled_from([inputs, 24]))
    )
    activation, gated, tf = data.draw(st.tuples(st.sampled_from(ACTIVATIONS), st.booleans(), st.booleans()))
    block = InvertedResidual(inputs, 3 * inputs, outputs, kernel, stride, activation, gated, tf)
    block.train(data.draw(st.booleans()))
    for parameter in block.parameters():
        parameter.requires_grad_(data.draw(st.sampled_from([True, True, False])))
    options = {"input_grad": data.draw(st.booleans()), "cache": data.draw(st.sampled_from([0, 2**24]))}
    ran = check(block, (batch, inputs, height, width), threads, precision, **options)
    assert not ran & {"Convolution", "NativeBatchNorm", "ConstantPadNd"}


@settings(max_examples=20)
@given(st.integers(2, 5), sides, sides, st.integers(2, 30), st.integers(1, 2), st.booleans(), threads, precisions)
def test_a_residual_block(check, batch, height, width, channels, stride, training, threads, precision):
    assume(height * width > 4)
    block = nn.Sequential(nn.Conv2d(3, channels, 1), BasicBlock(channels, 17, channels, stride)).train(training)
    assert check(block, (batch, 3, height, width), threads, precision) <= ONLY_KERNELS | {"Slice"}


@st.composite
def rows_of_layers(draw):
    layers, width = [], 3
    for kind in draw(st.lists(st.sampled_from(["dense", "pointwise", "depthwise", "pool"]), min_size=2, max_size=5)):
        outputs, stride, bias = draw(st.tuples(channels, st.sampled_from([1, 1, 2]), st.booleans()))
        if kind == "pool":
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        elif kind == "depthwise":
            layers.append(nn.Conv2d(width, width, 5, stride, 2, groups=width, bias=bias))
        else:
            geometry = (3, stride, 1) if kind == "dense" else (1,)
            layers.append(nn.Conv2d(width, outputs, *geometry, bias=bias))
            width = outputs
        if draw(st.booleans()):
            layers.append(nn.BatchNorm2d(width, 0.1).train(draw(st.booleans())))
        layers.append(draw(st.sampled_from(ACTIVATIONS))())
    return nn.Sequential(*layers)


@given(rows_of_layers(), sides, sides, st.booleans(), threads, precisions)
def test_a_row_of_layers_trains_or_infers(check, row, height, width, infers, threads, precision):
    with torch.set_grad_enabled(not infers):
        assert "Convolution" not in check(
            row, (4, 3, height, width), threads, precision, cache=0, input_grad=not infers
        )


def test_a_pool_after_a_gated_bottleneck_leaves_the_gradient_through_its_statistics(check):
    block = InvertedResidual(4, 16, 6, 3, 1, nn.SiLU, gated=True, tf=False)
    block.bn3 = nn.MaxPool2d(2)
    check(block, (3, 4, 6, 6), 1, "float32", cache=0)


def test_statistics_survive_a_large_mean(native, monkeypatch):
    monkeypatch.setattr(nodes, "_FEWEST_VALUES_TO_REMAKE", 0)
    x = torch.randn(4, 5, 30, 30) + 1000
    for outputs in (5, 20):  # the second's come from the input's covariance
        row = nn.Sequential(nn.Conv2d(5, outputs, 1), nn.BatchNorm2d(outputs))
        with kernels.accelerated(row):
            deviations = row(x).std((0, 2, 3))
        torch.testing.assert_close(deviations, torch.ones_like(deviations), atol=2e-3, rtol=0)


def test_the_single_operations_equal_pytorchs(native):
    x, weight, mean, variance = (
        torch.randn(3, 3, 9, 7),
        torch.randn(6, 3, 5, 5)[..., 1:4, 1:4],
        torch.randn(3),
        torch.ones(3),
    )
    pooled = F.max_pool2d(F.conv2d(x, weight, None, 1, 1), 2, ceil_mode=True)
    torch.testing.assert_close(kernels.conv2d(x, weight, 1, 1, pool=2), pooled, atol=1e-4, rtol=0)
    normalised = kernels.batch_norm(x * 50, mean, variance, None, None, False, activation="silu")
    torch.testing.assert_close(normalised, F.silu(F.batch_norm(x * 50, mean, variance)), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_is_not_swallowed(native, dtype):
    x = torch.randn(2, 3, 4, 4)
    x.view(torch.int32)[0, 1, 2, 2] = -1  # a NaN with every bit set, which rounding must not carry over into zero
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        assert kernels.conv2d(x, torch.randn(5, 3, 1, 1)).isnan().sum() == 5
    assert kernels.max_pool(x.to(dtype), (2, 2)).isnan().sum() == 1
    for activation in ("relu", "silu", "relu6", "hardswish"):
        y = kernels.batch_norm(x.to(dtype), torch.zeros(3), torch.ones(3), None, None, False, activation=activation)
        assert torch.equal(y.isnan(), x.isnan())
    row = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1, groups=3), nn.BatchNorm2d(3), nn.ReLU())
    with kernels.accelerated(row):
        assert row(x).isnan().all((0, 2, 3)).tolist() == [False, True, False]


def test_mismatched_shapes_get_pytorchs_error_and_never_reach_c():
    with pytest.raises(RuntimeError, match="channels"):
        kernels.conv2d(torch.randn(2, 8, 8, 8), torch.randn(4, 6, 3, 3), 1, 1)
    with pytest.raises(RuntimeError, match="elements"):
        kernels.batch_norm(torch.randn(2, 8, 4, 4), torch.zeros(3), torch.ones(3), None, None, True)
