"""`accelerated` on models as people write them: it finds the patterns, and no code can tell that it did."""

import copy

import pytest
import torch
from comparing import agree, distance, one_pass
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from netcarve import kernels
from netcarve.kernels.library import runnable
from netcarve.models.backbones import ARCHITECTURES
from netcarve.models.backbones.layers import InvertedResidual

SHAPE = (3, 8, 6, 6)
pytestmark = pytest.mark.usefixtures("threads_restored")


@pytest.fixture
def threads_restored():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        return dy * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class SwishLayer(nn.Module):
    def forward(self, x):
        return Swish.apply(x)


def block(forward):
    """Return a module of two convolutions and a batch norm, with this `forward`."""

    def construct(self):
        nn.Module.__init__(self)
        self.first, self.second = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.norm = nn.BatchNorm2d(8)
        self.overwrite = nn.LeakyReLU(0.3, inplace=True)
        self.swish = Swish.apply
        self.seen = []
        self.dense = nn.Conv2d(8, 8, 3, padding=1)
        self.hidden = (SwishLayer(),)

    return type("Block", (nn.Module,), {"__init__": construct, "forward": forward})()


def shortcut_in_place(self, x):
    out = self.second(F.relu(self.norm(self.first(x)), inplace=True))
    out += x
    return out.relu_()


def functional_gate(self, x):
    y = F.hardswish(self.norm(self.first(x)))
    return self.second(torch.sigmoid(y.mean((2, 3), keepdim=True)) * y)


def used_twice(self, x):
    y = self.norm(self.first(x))
    return torch.cat([self.second(y), 1 - y, x + y], dim=1).view(len(x), -1)[:, ::2]


def branching_on_shape(self, x):
    y = self.norm(self.first(x))
    if y.shape[2] % 2 == 0 and y.size(1) == 8 and self.training:
        y = F.pad(y, (0, 1, 0, 1))
    return self.second(y)


def input_changes_after_use(self, x):
    y = self.first(x)
    x.view(-1).mul_(2)
    z = self.second(x)
    x[:, 0] = 1
    w = self.first(x)
    return y + z + w + self.overwrite(x)


def alias_changes(self, x):
    y = self.first(x)
    z, same = self.second(y), y
    y.relu_()
    return z + same


def divided_in_place(self, x):
    y = self.first(F.relu(x))
    x /= 2
    x.transpose_(2, 3)
    return y + self.second(x)


def weights_change_back(self, x):
    kept = self.first.weight.data.clone()
    self.first.weight.data.sign_()
    y = self.first(x)
    self.first.weight.data.copy_(kept)
    return y


def preactivated_shortcut(self, x):
    y = self.first(x)
    y += self.second(F.relu(y))
    return y


def overwritten_after_activation(self, x):
    x += self.dense(F.relu(x))
    return x


def unregistered_module(self, x):
    return self.second(self.hidden[0](self.first(x)))


def default_argument(self, x, swish=Swish.apply):
    return self.second(swish(self.first(x)))


def autograd_function(self, x):
    return self.second(Swish.apply(self.norm(self.first(x))))


def stored_autograd_function(self, x):
    return self.second(self.swish(self.norm(self.first(x))))


def without_grad(self, x):
    with torch.no_grad():
        y = self.first(x)
    return self.second(y)


def checkpointed(self, x):
    return checkpoint(self.second, self.first(x), use_reentrant=False)


def by_type(self, x):
    y = self.first(x)
    return self.second(y) if isinstance(y, torch.Tensor) else y


def by_is_tensor(self, x):
    y = self.first(x)
    return self.second(y) if torch.is_tensor(y) else y


def storing(self, x):
    self.features = self.first(x)
    return self.second(self.features)


def appending(self, x):
    y = self.first(x)
    self.seen.append(y)
    return self.second(y)


@pytest.mark.parametrize("forward", [shortcut_in_place, functional_gate, used_twice, branching_on_shape])
def test_patterns_are_found_in_a_users_own_forward(native, forward):
    ran = agree(block(forward), SHAPE)
    assert not {"Convolution", "NativeBatchNorm", "Relu", "Hardswish", "ConstantPadNd", "Mean"} & set(ran)


@pytest.mark.parametrize("forward", [input_changes_after_use, alias_changes, divided_in_place, weights_change_back])
def test_work_that_was_put_off_reads_a_tensor_before_it_changes(native, forward):
    with torch.no_grad():
        agree(block(forward), SHAPE, input_grad=False)


@pytest.mark.parametrize(
    "forward",
    [
        autograd_function,
        stored_autograd_function,
        without_grad,
        checkpointed,
        unregistered_module,
        default_argument,
        preactivated_shortcut,
        overwritten_after_activation,
    ],
)
def test_code_that_uses_autograd_keeps_its_gradients(native, forward):
    assert "_Chain" in agree(block(forward), SHAPE)


@pytest.mark.parametrize("forward", [by_type, by_is_tensor, storing, appending])
def test_code_that_could_tell_gets_real_tensors(native, forward):
    model = nn.Sequential(nn.BatchNorm2d(8), block(forward))
    agree(model, SHAPE)
    with kernels.accelerated(model):
        model(torch.randn(SHAPE))
    assert all(type(x) is torch.Tensor for x in (*model[1].seen, getattr(model[1], "features", torch.ones(1))))


def test_a_hook_that_comes_within_the_block_sees_tensors_and_their_gradients(native):
    model, seen = nn.Sequential(block(shortcut_in_place), nn.AdaptiveAvgPool2d(1)), []
    with kernels.accelerated(model), kernels.accelerated(model[0]):
        model[0].second.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0]))
        (gradient,) = torch.autograd.grad(model(torch.randn(SHAPE)).sum(), seen)
    assert gradient.any() and not any("forward" in vars(module) for module in model.modules())


def test_a_hook_on_a_grandchild_and_a_new_child_get_tensors(native):
    model, seen = block(lambda self, x: self.inner.second(self.first(x))), []
    model.inner = block(storing)
    with kernels.accelerated(model):
        with model.inner.second.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            model(torch.randn(SHAPE))
        model.inner.second = block(appending)
        model(torch.randn(SHAPE))
    assert [type(x) for x in (*seen, *model.inner.second.seen)] == [torch.Tensor] * 2


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripted_modules_and_function_transforms_run_in_pytorch():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), torch.jit.script(nn.Sequential(nn.Conv2d(8, 8, 1))))
    x = torch.randn(SHAPE)
    expected = model(x), torch.func.grad(lambda x: model[0](x).square().sum())(x)
    with kernels.accelerated(model):
        found = model(x), torch.func.grad(lambda x: model[0](x).square().sum())(x)
    torch.testing.assert_close(found, expected)


def test_the_backward_pass_stays_on_the_kernels_of_the_forward_pass(native):
    x = torch.randn(2, 5, 6, 6, requires_grad=True)
    y = kernels.max_pool(x, (2, 2))
    with kernels.using("plain"):
        torch.testing.assert_close(*(torch.autograd.grad(one.sum(), x) for one in (y, F.max_pool2d(x, 2))))


def test_a_thin_strided_convolution_never_reaches_pytorch_with_its_stride(native):
    assert "Slice" in agree(nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1, 2, groups=2)), SHAPE)


@pytest.mark.parametrize("instruction_set", [runnable()[0], "plain"])
@pytest.mark.parametrize("name", ["tf_efficientnet_lite0", "mobilenetv3_small_100", "mobilenetv4_conv_small"])
def test_a_backbone_with_frozen_batch_norms_equals_the_plain_one(instruction_set, name):
    network, x = ARCHITECTURES[name](3, 5), torch.randn(4, 3, 40, 36)
    for norm in network.modules():
        norm.momentum = None
    network(x)  # which gives the batch norms statistics that keep the signal alive
    expected = one_pass(copy.deepcopy(network.eval()).double(), x.double())
    with kernels.using(instruction_set), kernels.accelerated(network):
        assert distance(one_pass(network, x), expected, 2) < 0.02


def saved_sizes(model, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
        model(x)
    return sizes


@pytest.mark.parametrize("training", [True, False])
def test_an_inverted_bottleneck_keeps_no_wide_tensor_that_exceeds_the_cache(training):
    block = InvertedResidual(8, 48, 8, 3, 1, nn.ReLU6, gated=False, tf=False).train(training)
    x = torch.randn(8, 8, 105, 105, requires_grad=True)  # the wide tensors have 17 MB each
    with kernels.accelerated(block):
        sizes = saved_sizes(block, x)
    assert max(sizes) == (6 * x.numel() if kernels.instruction_set() == "plain" else x.numel())
