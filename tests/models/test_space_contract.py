"""What every space must do: each one of the catalogue, a user's module and factory, and the example of a new one."""

import json
import runpy

import pytest
import torch
from support import ROOT, count_by_hooks

from netcarve import InputError
from netcarve.limits import Limits
from netcarve.models import CapsNet, Space, hooks
from netcarve.models.catalogue import SPACES, read_architecture, space_of
from netcarve.models.own import OwnSpace, space_class
from netcarve.models.space import Shapes
from netcarve.space import Architecture, activate, choices, cost, extract, sample
from netcarve.space.blocks import traced

SHAPES = Shapes((2, 9, 12), 3)
factory = runpy.run_path(str(ROOT / "examples" / "own_space.py"))["build"]
CLASSES = SPACES | {
    "module": space_class(factory(*SHAPES, channels=4, layers=1)),
    "factory": space_class(factory),
    "subclass": space_class(runpy.run_path(str(ROOT / "examples" / "new_space.py"))["PyramidSpace"]),
}
# A space that is not listed gets a million MACs and its default options.
MACS = {"elastic": 200_000, "darts": 130_000, "shufflenet": 500_000, "resnet": 10_000_000, "subclass": 300_000}
OPTIONS = {
    "factory": {"channels": 4, "layers": 1},
    "darts": {"channels": 2, "layers": 3, "nodes": 2},
    "nb201": {"channels": 4, "cells": 1, "search_channels": 2},
    "macro": {"channels": 4, "search_channels": 2},
}


@pytest.fixture(scope="module", params=CLASSES)
def space(request):
    name = request.param
    return CLASSES[name](SHAPES, Limits(MACS.get(name, 1_000_000)), OPTIONS.get(name))


@pytest.fixture(scope="module")
def supernet(space):
    return hooks.path_supernet(space).eval()


@pytest.fixture(scope="module")
def samples(supernet):
    return [sample(supernet, seed) for seed in range(2)]


@pytest.fixture(scope="module")
def networks(space, samples):
    """The baseline and the resolved samples, each with its network."""
    architectures = [space.baseline(), *map(space.resolve, samples)]
    return {architecture: space.network(architecture).eval() for architecture in architectures}


def scores(model, x):
    output = model(x)
    return output[0] if isinstance(output, tuple) else output


def count(network):
    if isinstance(network, CapsNet):  # hooks miss the routing, and the decoder is not shipped
        params = sum(p.numel() for name, p in network.named_parameters() if not name.startswith("decoder"))
        return params, cost(network, SHAPES.input_shape).macs
    return count_by_hooks(network, SHAPES.input_shape)


def test_the_cost_equals_an_independent_count(space, networks):
    for architecture, network in networks.items():
        assert space.cost(architecture) == count(network)


def test_the_blocks_are_those_of_the_network(space, networks):
    architecture, network = next(iter(networks.items()))
    assert space.blocks(architecture) == traced(network, SHAPES.input_shape)


def test_a_network_is_plain_and_gives_a_score_for_each_class(networks):
    for network in networks.values():
        output = scores(network, torch.rand(2, *SHAPES.input_shape))
        assert output.shape == (2, SHAPES.classes) and output.isfinite().all()
        assert not choices(network)


def test_the_baseline_fits_and_is_adopted_as_it_is(space):
    baseline = space.baseline()
    assert space.cost(baseline).macs <= space.limits.macs
    assert 0 < space.meter.fraction_used(baseline) <= 1
    assert space.adopt(baseline) == baseline


def test_an_impossible_limit_is_refused(space):
    impossible = type(space)(SHAPES, Limits(macs=10), space.options)
    with pytest.raises(InputError, match="Raise the limit"):
        impossible.baseline()
    with pytest.raises(InputError, match="Raise the limit"):
        impossible.adopt(space.baseline())


def test_canonical_and_resolve_are_idempotent(space, samples):
    for path in samples:
        canonical, architecture = space.canonical(path), space.resolve(path)
        assert space.canonical(canonical) == canonical
        assert space.resolve(canonical) == architecture
        if set(path) <= set(architecture):  # a genotype, for one, is not a set of choices
            assert space.resolve(architecture) == architecture


def test_a_path_computes_what_its_extracted_network_does(supernet, samples):
    x = torch.rand(2, *SHAPES.input_shape)
    for path in samples:
        activate(supernet, path)
        expected = scores(supernet, x)
        torch.testing.assert_close(scores(extract(supernet), x), expected)


def test_the_heaviest_choices_are_a_path(space, supernet):
    activate(supernet, hooks.heaviest_choices(space))
    assert space.cost(hooks.heaviest_architecture(space)).macs > 0


def test_measuring_draws_no_random_numbers(space):
    fresh = type(space)(SHAPES, space.limits, space.options)
    before = torch.get_rng_state()
    fresh.blocks(fresh.baseline())
    assert torch.equal(torch.get_rng_state(), before)


def test_its_stored_architectures_are_valid_recognised_and_described(space, networks):
    for architecture in networks:
        stored = Architecture.from_json(json.dumps(dict(architecture)))
        assert space.info.validate(stored) == architecture
        assert space_of(stored) is SPACES.get(space.info.name, OwnSpace)
        rows = space.info.describe(stored)
        assert rows and all(isinstance(part, str) and isinstance(text, str) for part, text in rows)
        for text in space.info.spelling(stored).values():
            assert space.info.validate(read_architecture(text)).items() <= architecture.items()


def test_an_unknown_label_is_refused(space):
    with pytest.raises(InputError, match="nonsense"):
        space.adopt(space.info.validate(space.baseline() | {"nonsense": 1}))


@pytest.mark.parametrize("name", SPACES)
def test_the_catalogue_agrees_with_each_entry(name):
    info = SPACES[name].info
    assert issubclass(SPACES[name], Space) and info.name == name
    assert set(info.for_search) <= set(info.defaults)
    for published in info.named:
        assert space_of(info.validate(read_architecture(published))) is SPACES[name]
