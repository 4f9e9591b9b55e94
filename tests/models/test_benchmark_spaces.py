"""The spaces of NAS-Bench-201 and NAS-Bench-Macro, against their tables."""

import itertools

import pytest
import torch
from support import count_by_hooks, oracles, python

import netcarve
from netcarve import InputError
from netcarve.limits import Limits
from netcarve.models import macro_supernet, nb201_supernet
from netcarve.models.catalogue import read_architecture, space_of
from netcarve.models.macro import MacroSpace
from netcarve.models.nb201 import Nb201Space
from netcarve.models.space import Shapes
from netcarve.space import activate, cost

ORACLES, CIFAR = oracles("tables"), Shapes((3, 32, 32), 10)


@pytest.mark.parametrize(("kind", "build"), [(Nb201Space, nb201_supernet), (MacroSpace, macro_supernet)])
def test_costs_are_the_tables(kind, build):
    space, supernet = kind(CIFAR, Limits()), build()
    for case in ORACLES[kind.info.name]:
        architecture, wanted = read_architecture(case["arch"]), (case["params"], case["macs"])
        assert space_of(architecture) is kind and case["arch"] in kind.info.spelling(architecture).values()
        assert space.cost(architecture) == cost(supernet, CIFAR.input_shape, architecture) == wanted
    assert count_by_hooks(space.network(architecture), CIFAR.input_shape) == wanted


def test_every_cell_has_the_count_that_the_table_is_made_of():
    space = Nb201Space(CIFAR, Limits())
    for code in map("".join, itertools.product("01234", repeat=6)):
        ones, threes = code.count("2"), code.count("3")
        wanted = 73_306 + 28_000 * ones + 243_040 * threes, 7_783_040 + 3_932_160 * ones + 35_389_440 * threes
        assert space.cost(space.info.from_code(code)) == wanted


def test_macro_has_3969_networks_and_equal_ones_cost_alike():
    space, costs = MacroSpace(CIFAR, Limits()), {}
    for pick in (space.info.from_code("".join(code)) for code in itertools.product("012", repeat=8)):
        assert costs.setdefault(space.canonical(pick), space.cost(pick)) == space.cost(pick)
    assert len(costs) == 3969 and space.canonical(space.info.from_code("22212202")) == space.info.from_code("22212220")


def test_a_cell_adds_each_edge_of_its_source():
    cell, x = nb201_supernet(channels=2, cells=1)[1], torch.randn(1, 2, 4, 4)
    activate(cell, Nb201Space.info.from_code("110411"))  # s1 = x, s2 = x, s3 = pool(x) + s1 + s2
    torch.testing.assert_close(cell(x), 2 * x + torch.nn.functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False))


@pytest.mark.usefixtures("method_alone")
def test_a_narrow_supernet_picks_a_network_that_trains_at_its_own_size(shapes_npz):
    options = {"channels": 4, "search_channels": 2, "evaluations": 6}
    run = netcarve.search(
        shapes_npz, space="macro", method="spos", options=options, epochs=2, max_macs="300k", progress=False
    )
    assert run.architecture["channels"] == 4 and count_by_hooks(run.model, (1, 12, 12)) == (run.params, run.macs)
    with pytest.raises(InputError, match="No network of the macro space fits"):
        netcarve.search(shapes_npz, space="macro", epochs=1, max_macs="1k", progress=False)


def test_a_thin_strided_pointwise_convolution_trains_in_channels_last():
    """PyTorch's own backward pass of one corrupts the heap, so this needs a process of its own."""
    script = """
import torch
from netcarve import kernels
from netcarve.space import Conv2d
for inputs in (3, 4, 6):
    plain, x = torch.nn.Conv2d(inputs, 8, 1, 2), torch.randn(128, inputs, 32, 32).to(memory_format=torch.channels_last)
    (wanted,) = torch.autograd.grad(plain.double()(x.double()).square().sum(), plain.weight)
    (elastic := Conv2d(inputs, 8, 1, 2)).full.load_state_dict(plain.float().state_dict())
    for model in (plain, torch.nn.Sequential(plain), elastic, torch.nn.Sequential(elastic)):
        with kernels.accelerated(model.to(memory_format=torch.channels_last)):
            for _ in range(5):
                (found,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), next(model.parameters()))
        torch.testing.assert_close(found.double(), wanted, rtol=1e-3, atol=0.5)
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr
