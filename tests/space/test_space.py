import copy
import random
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import count_by_hooks, same_state
from torch import nn
from torch.nn import functional as F

from netcarve import InputError, kernels
from netcarve.limits import Limits
from netcarve.models import elastic
from netcarve.models.elastic import scaling
from netcarve.models.space import Shapes
from netcarve.space import (
    Architecture,
    BatchNorm2d,
    Conv2d,
    InputChoice,
    LayerChoice,
    Linear,
    Repeat,
    ValueChoice,
    activate,
    choices,
    cost,
    extract,
    sample,
)

seeds = st.integers(0, 10**6)
tasks = st.builds(Shapes, st.tuples(st.integers(1, 4), st.integers(1, 40), st.integers(1, 40)), st.integers(2, 12))


class Everything(nn.Module):
    """Every kind of choice: nested, shared, unlabelled, derived, and read directly."""

    def __init__(self):
        super().__init__()
        width = ValueChoice([4, 6], "width")
        self.stem = nn.Sequential(Conv2d(2, width, ValueChoice([1, 3, 5])), BatchNorm2d(width))
        inner = LayerChoice([nn.ReLU(), Conv2d(width, width, 3, groups=width, dilation=2)], label="inner")
        self.outer = LayerChoice({"nested": inner, "pool": nn.AvgPool2d(3, 1, 1)}, label="outer")
        self.row = Repeat(
            lambda _: LayerChoice({"a": nn.Tanh(), "b": Conv2d(width, width, 1)}, "shared"), (0, 2), "depth"
        )
        self.pick, self.gain = InputChoice(3, 2, "concat", label="pick"), ValueChoice([0.5, 2.0], "gain")
        self.head = Linear(2 * width, 3)

    def forward(self, x):
        first = self.stem(x)
        second = self.outer(first)
        return self.head(self.pick([first, second, self.row(second)]).mean((2, 3))) * self.gain.value


def shaken(model):
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    return model


def check_extraction(supernet, architecture, shape):
    network, x = extract(supernet, architecture), torch.randn(3, *shape)
    activate(supernet, architecture)
    for training in (False, True):
        torch.testing.assert_close(network.train(training)(x), supernet.train(training)(x), rtol=1e-4, atol=1e-4)
    assert not choices(network)
    assert cost(supernet, shape) == cost(network, shape) == count_by_hooks(network, shape)
    return network


@given(seeds)
def test_an_extracted_network_equals_its_supernet(seed):
    supernet = shaken(Everything())
    check_extraction(supernet, sample(supernet, seed), (2, 7, 5))


@settings(max_examples=20)
@given(tasks, st.sampled_from([3e5, 2e6]), seeds)
def test_the_elastic_space_equals_its_extraction_and_its_arithmetic(task, macs, seed):
    options = scaling.options_around(scaling.reference(task, Limits(macs, 50_000)))
    supernet = shaken(elastic.build(task.input_shape, task.classes, options))
    architecture = sample(supernet, seed)
    network = check_extraction(supernet, architecture, task.input_shape)
    assert choices(supernet) == options
    assert all(type(m).__module__.startswith("torch.nn") for m in network.modules() if not list(m.children()))
    assert (
        elastic.cost(architecture, *task)
        == elastic.cost(elastic.canonical(architecture), *task)
        == cost(network, task.input_shape)
    )
    elastic.validate(architecture)
    elastic.network(architecture, task.input_shape, task.classes).load_state_dict(network.state_dict())
    x = torch.randn(2, *task.input_shape)
    with torch.no_grad(), kernels.accelerated(supernet):
        torch.testing.assert_close(supernet.eval()(x), network.eval()(x), rtol=1e-3, atol=1e-3)


@given(tasks, st.floats(3, 10), st.none() | st.floats(2.5, 7))
def test_a_limit_is_met_or_refused(task, macs, params):
    limits = Limits(int(10**macs), params and int(10**params))
    if all(limits.fraction_used(elastic.cost(net, *task)._asdict()) > 1 for net in scaling.smallest(task)):
        with pytest.raises(InputError, match="reachable range"):
            scaling.require_reachable(task, limits)
    else:
        scaling.require_reachable(task, limits)
        assert limits.fraction_used(elastic.cost(scaling.reference(task, limits), *task)._asdict()) <= 1


def test_sharing_takes_the_first_channels_and_the_kernels_centre():
    conv, x = Conv2d(2, ValueChoice([3, 8], "width"), ValueChoice([3, 7], "kernel")), torch.randn(1, 2, 9, 9)
    whole = extract(conv, {"width": 8, "kernel": 7})
    activate(conv, {"width": 3, "kernel": 3})
    torch.testing.assert_close(conv(x), F.conv2d(x, whole.weight[:3, :, 2:5, 2:5], whole.bias[:3], padding=1))


def test_extraction_copies_and_leaves_the_supernet_alone():
    supernet, x = Everything().eval(), torch.randn(1, 2, 5, 5)
    before, output = copy.deepcopy(supernet), supernet(x)
    for seed in range(5):
        for tensor in extract(supernet, sample(supernet, seed)).state_dict().values():
            tensor.zero_()
    same_state(supernet, before)
    assert torch.equal(supernet(x), output)


def test_sampling_is_seeded_and_uniform():
    space = Everything()
    for make in (int, random.Random, lambda seed: torch.Generator().manual_seed(seed)):
        assert sample(space, make(3)) == sample(space, make(3)) != sample(space, make(4))
    counts = Counter(sample(space)["pick"] for _ in range(900))
    assert set(counts) == {(0, 1), (0, 2), (1, 2)} and min(counts.values()) > 240


def test_mixtures_weigh_the_candidates_and_pass_gradients():
    x, weights = torch.randn(4), nn.Parameter(torch.tensor([0.25, 0.75]))
    cases = [
        (LayerChoice([nn.Tanh(), nn.ReLU()]), x, (x.tanh(), x.relu())),
        (Repeat(nn.Tanh(), [0, 2]), x, (x, x.tanh().tanh())),
        (InputChoice(2), [x, x * x], (x, x * x)),
    ]
    for choice, given_input, (first, second) in cases:
        choice.mix(weights)
        torch.testing.assert_close(choice(given_input), 0.25 * first + 0.75 * second)
        torch.testing.assert_close(torch.autograd.grad(choice(given_input).sum(), weights)[0][1], second.sum())
        assert not list(choice.parameters())
        with pytest.raises(InputError, match="mixture"):
            extract(choice)


scalars = st.integers() | st.text() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False)


@given(st.dictionaries(st.text() | st.sampled_from(["format", "choices"]), scalars | st.lists(st.integers())))
def test_an_architecture_is_hashable_and_survives_json(values):
    architecture = Architecture(values)
    architecture.save("a.json")
    others = [Architecture.from_json(architecture.to_json()), Architecture.load("a.json"), copy.deepcopy(architecture)]
    assert len({architecture, Architecture(dict(reversed(values.items()))), *others}) == 1
    with pytest.raises(TypeError):
        architecture["label"] = 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a | {"width": 5}, r"'width' is 5. Allowed: \[4, 6\]"),
        (lambda a: a | {"height": 5}, "no choice 'height'"),
        (lambda a: {k: v for k, v in a.items() if k != "outer"}, "'outer' is missing"),
    ],
)
def test_a_wrong_architecture_is_named(change, message):
    with pytest.raises(InputError, match=message):
        activate(space := Everything(), change(sample(space)))


def test_a_shared_label_needs_the_same_values():
    with pytest.raises(InputError, match="share the label 'x'"):
        choices(nn.ModuleList([ValueChoice([1, 2], "x"), ValueChoice([1, 3], "x")]))
