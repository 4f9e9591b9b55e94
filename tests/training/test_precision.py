"""The choice between float32 and bfloat16: by a timing, once for a machine, and then fixed for a run."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import netcarve
from netcarve import InputError, kernels
from netcarve.engine import devices
from netcarve.job.resources import choose_runtime
from netcarve.models import CapsNet
from netcarve.models.backbones import ARCHITECTURES
from netcarve.training import precision
from netcarve.training.precision import FAMILIES, Arithmetic, family_of, fastest_arithmetic

FLOAT32, BFLOAT16, BY_PYTORCH = Arithmetic("fp32"), Arithmetic("bf16"), Arithmetic("bf16", pytorch_products=True)


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """timed(seconds) makes a new machine on which each way takes so long. It lists the families that get timed."""
    monkeypatch.delenv("NETCARVE_PRECISION")
    families = []

    def machine(seconds):
        monkeypatch.setenv("NETCARVE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(devices, "processor", lambda: str(seconds))
        monkeypatch.setattr(precision, "time_each_way", lambda _, family: families.append(family) or seconds)
        return families

    return machine


@pytest.mark.parametrize(
    ("seconds", "chosen"),
    [((1, 2, 3), FLOAT32), ((1, 0.95, 1), FLOAT32), ((1, 0.7, 0.8), BFLOAT16), ((1, 1.2, 0.3), BY_PYTORCH)],
)
def test_a_clear_gain_is_taken_and_timed_only_once(timed, seconds, chosen):
    families = timed(dict(zip((FLOAT32, BFLOAT16, BY_PYTORCH), seconds)))
    runtime = choose_runtime("cpu", False)
    assert [fastest_arithmetic(runtime, family) for family in ("wide", "wide", "narrow")] == [chosen] * 3
    assert families == ["wide", "narrow"]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_way_really_computes_in_its_precision(family, monkeypatch):
    build, (_, *shape) = FAMILIES[family]
    seen = set()

    def watched():
        network = build()
        network.register_forward_hook(lambda _, inputs, y: seen.add(y.dtype))
        return network

    monkeypatch.setitem(FAMILIES, family, (watched, (2, *shape)))
    state = torch.get_rng_state()
    seconds = precision.time_each_way(choose_runtime("cpu", False), family)
    assert seen == {torch.float32 if way == FLOAT32 else torch.bfloat16 for way in seconds}
    assert all(0 < each < 60 for each in seconds.values()) and torch.equal(state, torch.get_rng_state())


def test_networks_fall_into_their_families():
    names = ("resnet18", "mobilenetv3_small_100")
    assert [family_of(ARCHITECTURES[name](3, 2)) for name in names] == ["wide", "separable"]
    assert family_of(nn.Sequential(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 64, 3), nn.Linear(64, 2))) == "narrow"
    assert family_of(nn.Sequential(nn.Conv2d(3, 32, 3), *(nn.Linear(32, 32) for _ in range(8)))) == "linear"
    assert family_of(CapsNet()) == "linear"


def test_pytorch_gets_the_wide_products_only_if_the_runtime_says_so(native):
    conv, x = nn.Conv2d(64, 64, 1), torch.randn(2, 64, 4, 4)
    for way, node in ((BFLOAT16, "_ChainBackward"), (BY_PYTORCH, "ConvolutionBackward0")):
        with way.applied_to(choose_runtime("cpu", False)).computing(), kernels.accelerated(conv):
            assert type(conv(x).grad_fn).__name__ == node


@pytest.mark.skipif(kernels.instruction_set() == "plain", reason="a machine may then lack bfloat16")
def test_a_run_keeps_its_precision_when_the_timing_changes(timed, interrupt, shapes_npz, quick):
    timed({FLOAT32: 1, BFLOAT16: 0.5})
    unbroken = netcarve.search(shapes_npz, **quick | {"out": "unbroken"})
    interrupt(7)
    with pytest.raises(KeyboardInterrupt):
        netcarve.search(shapes_npz, **quick | {"out": "broken"})
    timed({FLOAT32: 1, BFLOAT16: 2})
    interrupt(10**9)
    resumed = netcarve.resume("broken")
    assert json.loads(Path("broken/settings.json").read_text())["runtime"]["precision"] == "bf16"
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_second_order_darts_stays_in_float32(timed, method_alone, shapes_npz, quick):
    timed({FLOAT32: 1, BFLOAT16: 0.5})
    for order, expected in ((1, "bf16"), (2, "fp32")):
        options = {"order": order, "share": 1, "channels": 4, "layers": 3, "nodes": 1}
        arguments = {"method": "darts", "space": "darts", "options": options, "epochs": 1, "out": f"order{order}"}
        netcarve.search(shapes_npz, device="cpu", **arguments)
        assert json.loads(Path(f"order{order}/settings.json").read_text())["runtime"]["precision"] == expected


def test_the_environment_overrides_the_timing_but_not_a_card(monkeypatch):
    runtime = choose_runtime("cpu", False)
    monkeypatch.setenv("NETCARVE_PRECISION", "bf16")
    assert fastest_arithmetic(runtime, "narrow") == BFLOAT16
    assert fastest_arithmetic(replace(runtime, device="cuda"), "narrow") == FLOAT32
    monkeypatch.setenv("NETCARVE_PRECISION", "half")
    with pytest.raises(InputError, match="fp32 or bf16"):
        fastest_arithmetic(runtime, "narrow")
