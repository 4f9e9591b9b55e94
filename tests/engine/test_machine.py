"""Containers, full cards and mismatched drivers, played by files and stand-ins."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
from support import python

from netcarve import InputError
from netcarve.engine import devices, host


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000", "job/memory.max": "9000"}
            | {"job/memory.current": "5000", "job/memory.stat": "anon 1\ninactive_file 1000"},
        ),
        (
            "4:cpu,cpuacct:/docker/x\n3:memory:/docker/x",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}
            | {"memory/memory.limit_in_bytes": "9000", "memory/memory.usage_in_bytes": "4000"},
        ),
    ],
)
def test_container_limits_count(membership, files, tmp_path, monkeypatch):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    assert (host.cores(), host.free_memory()) == (1, 5000)


@pytest.fixture
def cards(monkeypatch):
    free, ones = [], torch.ones
    stand_ins = {"is_available": lambda: bool(free), "device_count": lambda: len(free), "current_device": lambda: 0}
    stand_ins |= {"mem_get_info": lambda device: (free[device.index], 0), "get_device_name": str}
    for name, function in (stand_ins | dict.fromkeys(["memory_reserved", "memory_allocated"], lambda _: 0)).items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch, "ones", lambda size, device: ones(size))
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    return free


def pretend_nvidia_smi(script, folder, monkeypatch):
    (tool := folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
@pytest.mark.parametrize(("is_listed", "best", "opened"), [(True, "cuda:2", [2]), (False, "cuda:1", [0, 1])])
def test_auto_skips_a_full_card_and_opens_no_more_than_it_must(is_listed, best, opened, cards, tmp_path, monkeypatch):
    cards += [200_000_000, 4 * 10**9, 9 * 10**9]
    asked = []
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda card: asked.append(card.index) or (cards[card.index], 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda card: SimpleNamespace(uuid=f"a-{card.index}"))
    listing = "echo 'GPU-hidden, 80000\nGPU-a-2, 8583\nGPU-a-0, 190\nGPU-a-1, 3814'"
    pretend_nvidia_smi(listing if is_listed else "exit 9", tmp_path, monkeypatch)
    chosen, passed_over = devices.usable("auto")
    assert (str(chosen.device), [str(card.device) for card in passed_over], asked) == (best, ["cuda:0"], opened)
    with pytest.raises(InputError, match="cuda:0 has only 200MB free"):
        devices.usable("cuda")
    del cards[1:]
    assert devices.usable("auto")[0].device.type == "cpu"


@pytest.mark.parametrize(
    ("environment", "visible", "card"),
    [({"LOCAL_RANK": "2"}, 4, 2), ({"LOCAL_RANK": "2"}, 1, 0), ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, 2, 1)],
)
def test_a_process_takes_its_own_card_under_any_launcher(environment, visible, card, cards, monkeypatch):
    cards += [10**10] * visible
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert devices.named("cuda").index == card


def test_tf32_is_set_and_put_back_beside_a_callers_newer_settings():
    done = python("-c", """
import pytest, torch
from netcarve.engine.runtime import cudnn_tf32
cudnn = torch.backends.cudnn
with cudnn_tf32(False):
    assert cudnn.allow_tf32 is False
assert cudnn.allow_tf32 is True
torch.backends.fp32_precision = "tf32"
cudnn.conv.fp32_precision = "ieee"
with pytest.raises(RuntimeError):
    cudnn.allow_tf32
for is_allowed, name in ((False, "ieee"), (True, "tf32")):
    with cudnn_tf32(is_allowed):
        assert (cudnn.allow_tf32, cudnn.conv.fp32_precision) == (is_allowed, name)
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")
""")  # fmt: skip
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
@pytest.mark.parametrize(
    ("build", "script", "message"),
    [
        (
            "13.0",
            "echo '| Driver Version: 535.1  CUDA Version: 12.2 |'",
            "supports CUDA 12.2, but this PyTorch was built for CUDA 13.0",
        ),
        (None, "echo 'CUDA Version: 12.2'", "CPU build"),
        ("12.1", "echo 'Driver/library version mismatch'; exit 18", "version mismatch"),
    ],
)
def test_a_driver_that_does_not_match_is_reported(build, script, message, cards, tmp_path, monkeypatch):
    pretend_nvidia_smi(script, tmp_path, monkeypatch)
    monkeypatch.setattr(torch.version, "cuda", build)
    from netcarve.job.commands.doctor import examine_machine

    assert message in examine_machine()["problems"][0]


def test_an_inner_block_leaves_the_allocator_as_the_outer_one_had_it(monkeypatch):
    thresholds = {}
    glibc = SimpleNamespace(mallopt=thresholds.__setitem__, malloc_trim=lambda _: None)
    monkeypatch.setattr(host, "_glibc", lambda: glibc)
    for keep in (True, False):
        with host.keeping_memory(keep):
            outer = dict(thresholds)
            with host.keeping_memory(not keep):
                assert thresholds != outer
            assert thresholds == outer
