"""Containers, full cards and mismatched drivers, played by files and stand-ins."""

import os
import sys

import pytest
import torch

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


def test_auto_skips_a_full_card_and_naming_it_fails(cards):
    cards += [200_000_000, 4 * 10**9, 9 * 10**9]
    chosen, passed_over = devices.usable("auto")
    assert (str(chosen.device), [str(card.device) for card in passed_over]) == ("cuda:2", ["cuda:0"])
    with pytest.raises(InputError, match="cuda:0 has only 200MB free"):
        devices.usable("cuda")
    del cards[1:]
    assert devices.usable("auto")[0].device.type == "cpu"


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
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(torch.version, "cuda", build)
    from netcarve.job.commands.doctor import examine_machine

    assert message in examine_machine()["problems"][0]
