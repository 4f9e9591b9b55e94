"""What holds for every cut of every network: it runs, costs what was predicted, and exports."""

import random

import pytest
import torch
from network_families import CLASSES, FAMILIES, INPUT_SHAPE, randomised
from random_networks import random_network

from netcarve.export.bundle import export, load_model
from netcarve.export.targets.onnx import Onnx
from netcarve.limits import Limits
from netcarve.models.cuts.original import Original
from netcarve.models.cuts.space import CutSpace
from netcarve.models.pretrained import load_model as load_pretrained
from netcarve.models.space import Shapes
from netcarve.space import cost

SHAPES = Shapes(INPUT_SHAPE, CLASSES)


def space_of(network, limits=None, shapes=SHAPES):
    return CutSpace(shapes, limits or Limits(), {}, Original(load_pretrained(network, None, shapes)))


def pictures(count, shape=INPUT_SHAPE):
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(count))


def random_cut(space, rng):
    """Draw any number of each group's units, and not only the round ones that a search takes."""
    trace = space.trace()
    resolutions = [space.whole["resolution"], next(space.resolutions(0.8 * space.whole["resolution"]), None)]
    cut = {label: rng.choice(values) for label, values in space.inner_values.items()}
    cut |= {label: rng.randint(1, size) for label, size in trace.sizes.items()}
    cut |= {"resolution": rng.choice([side for side in resolutions if side]), "end": rng.choice(["head", *trace.heads])}
    ranking = {label: rng.sample(range(size), size) for label, size in trace.sizes.items()}
    return space.canonical(space.whole | cut), ranking


@torch.no_grad()
def check_contract(network, folder, seed, cuts=3, exported=1, shapes=SHAPES):
    space = space_of(network, shapes=shapes)
    x = pictures(3, shapes.input_shape)
    torch.testing.assert_close(space.network(space.whole).eval()(x), network(x), rtol=1e-4, atol=1e-4)
    rng = random.Random(seed)
    for number in range(cuts):
        architecture, ranking = random_cut(space, rng)
        cut = space.assemble(space.builder(architecture, ranking)).eval()
        torch.nn.init.normal_(cut.head.weight, std=0.1)
        outputs = cut(x)
        assert outputs.shape == (3, shapes.classes)
        torch.testing.assert_close(cut(x[:1]), outputs[:1], rtol=1e-3, atol=1e-3)
        assert cost(cut, shapes.input_shape) == space.cost(architecture)
        if number < exported:
            export(folder, cut, [0.0], [1.0], list(map(str, range(shapes.classes))), x)
            onnx = Onnx().load(Onnx().write(load_model(folder), shapes.input_shape), 1)
            torch.testing.assert_close(onnx(x), outputs, rtol=1e-3, atol=1e-3)
    return space


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_the_contract(family, tmp_path):
    space = check_contract(randomised(FAMILIES[family](), 0), tmp_path, 0)
    assert (tmp_path / "graph.json").exists(), "it should export as plain source"
    least = space.canonical(space.whole | dict.fromkeys(space.trace().sizes, 1))
    assert space.cost(least).macs < 0.7 * space.cost(space.whole).macs


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_keep_the_contract(seed, tmp_path):
    check_contract(random_network(seed), tmp_path, seed, cuts=2, exported=1 if seed < 8 else 0)
