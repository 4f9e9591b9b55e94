"""The known faults of CUDA and MPS, imitated on the simulated device, and what netcarve does about them."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import shapes
from torch import nn
from torch.nn import functional as F

import netcarve
from netcarve.engine.runtime import Runtime
from netcarve.job import proving
from netcarve.limits import Limits
from netcarve.methods.darts.method import Darts
from netcarve.models.catalogue import SPACES
from netcarve.models.space import Shapes
from netcarve.space import LayerChoice, activate, sample
from netcarve.training.first_contact import Trial, judge

aten = torch.ops.aten
SHAPES = Shapes((3, 16, 16), 3)
RUNTIME = Runtime("sim:0", "fp32", 1, "plain", True)


def cuda_average_pool(function, args, result):
    """pytorch/pytorch#188344: in channels-last, the backward pass leaves the padding out of each pixel's place."""
    if function is aten.avg_pool2d_backward.default and not args[1].is_contiguous() and any(args[4]):
        return F.pad(result, (args[4][-1], 0, args[4][0], 0))[..., : result.shape[2], : result.shape[3]].clone()
    return result


def mps_layouts(function, args, result):
    """#175189, #175190 and #192212: batch norms, pools and weights that are not contiguous."""
    name = function.name()
    if "pool" in name and "backward" in name and not args[1].is_contiguous():
        return result * torch.nan
    if name == "aten::native_batch_norm_backward" and not args[1].is_contiguous():
        return 3 * result[0], *result[1:]
    if function is aten.convolution.default and not args[1].is_contiguous():
        return result.flip(1)
    return result


def wrong_in_bfloat16(function, args, result):
    return -result if function is aten.convolution.default and result.dtype == torch.bfloat16 else result


def fails_in_channels_last(function, args, result):
    if function is aten.convolution.default and not args[0].is_contiguous():
        raise RuntimeError("buffer is not large enough")
    return result


def always_wrong(function, args, result):
    return 2 * result if function is aten.threshold_backward.default else result


@pytest.fixture
def imitate():
    if os.environ.get("NETCARVE_TEST_DEVICE") != "sim":
        pytest.skip("test_simulated.py runs these")
    from simulated_device import FAULTS

    yield FAULTS.append
    FAULTS.clear()


def networks(name):
    options = {"darts": {"layers": 3, "channels": 4, "nodes": 2}, "nb201": {"search_cells": 1}}.get(name)
    space = SPACES[name](SHAPES, Limits(macs=3_000_000), options)
    supernet = space.supernet()
    activate(supernet, sample(supernet, 1))
    for choice in supernet.modules():
        if isinstance(choice, LayerChoice) and "avg_pool_3x3" in choice.values:
            choice.select("avg_pool_3x3")
    return [supernet, *(Darts.search_networks(space, Darts.all_defaults()) if options else ())]


class OwnPool(nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x, 3, 1, 1)


def own_network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), OwnPool(), nn.Conv2d(4, 4, 3))


@pytest.mark.parametrize("space", ["darts", "nb201"])
def test_the_built_in_pools_avoid_cudas_fault(space, imitate):
    imitate(cuda_average_pool)
    assert not Trial(own_network(), SHAPES.input_shape).compare(RUNTIME).agrees
    for network in networks(space):
        assert Trial(network, SHAPES.input_shape).compare(RUNTIME).error < 0.03


@pytest.mark.parametrize("space", ["elastic", "darts", "shufflenet"])
def test_the_layout_that_mps_gets_avoids_its_faults(space, imitate):
    imitate(mps_layouts)
    for network in networks(space):
        trial = Trial(network, SHAPES.input_shape)
        assert not trial.compare(RUNTIME).agrees and trial.compare(replace(RUNTIME, contiguous=True)).agrees


@pytest.mark.parametrize(
    ("fault", "plain", "float32", "said"),
    [
        (lambda function, args, result: result, False, False, ""),
        (cuda_average_pool, True, False, "uses the plain form"),
        (mps_layouts, True, False, "uses the plain form"),
        (fails_in_channels_last, True, False, "buffer is not large enough"),
        (wrong_in_bfloat16, False, True, "uses float32"),
        (always_wrong, True, True, "--device cpu"),
    ],
)
def test_first_contact_gives_up_what_is_wrong(fault, plain, float32, said, imitate):
    imitate(fault)
    verdict = judge(own_network(), SHAPES.input_shape, replace(RUNTIME, precision="bf16"))
    assert verdict[:2] == (plain, float32) and said in " ".join(verdict.warnings)
    assert bool(verdict.warnings) == bool(said)


def test_a_run_falls_back_says_so_and_remembers(imitate, quick, tmp_path, monkeypatch):
    monkeypatch.setenv("NETCARVE_CACHE", str(tmp_path / "cache"))
    imitate(mps_layouts)
    for out in ("first", "second"):
        run = netcarve.search(shapes(240), out=out, **quick | {"device": "sim"})
        assert run.accuracy["test"] > 0.9 and "plain form" in " ".join(run.result["warnings"])
        assert json.loads(Path(out, "settings.json").read_text())["runtime"]["contiguous"]
        monkeypatch.setattr(proving, "judge", None)


def test_a_fault_of_bfloat16_is_found_where_rounding_would_hide_it(imitate):
    def wrong_weight_gradient(function, args, result):
        is_hit = function is aten.convolution_backward.default and args[0].dtype == torch.bfloat16
        return (result[0], 0.7 * result[1], result[2]) if is_hit else result

    trial, runtime = Trial(networks("shufflenet")[0], SHAPES.input_shape), replace(RUNTIME, precision="bf16")
    sound = trial.compare(runtime)
    imitate(wrong_weight_gradient)
    assert sound.agrees and sound.allowed > 0.3 and trial.compare(runtime).error == pytest.approx(0.3, abs=0.02)


def test_mps_may_save_the_variance_where_the_cpu_saves_its_inverse_root(imitate):
    def other_convention(function, args, result):
        if function is aten.native_batch_norm.default:
            return *result[:2], result[2] ** -2
        if function is aten.native_batch_norm_backward.default:
            return function(*args[:6], args[6] ** -0.5, *args[7:])
        return result

    imitate(other_convention)
    assert not judge(own_network(), SHAPES.input_shape, RUNTIME).warnings
