import pytest
import torch
from hypothesis import HealthCheck, settings
from support import shapes, write_npz

import netcarve

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shapes_npz(tmp_path_factory):
    return write_npz(tmp_path_factory.mktemp("data") / "shapes.npz", *shapes(240))


@pytest.fixture(scope="session")
def quick():
    """Arguments of a real search that takes a second or two."""
    return {"epochs": 6, "max_macs": "300k", "device": "cpu", "progress": False}


@pytest.fixture(scope="session")
def finished(shapes_npz, quick, tmp_path_factory):
    """A finished search. Tests must not change its folder."""
    return netcarve.search(shapes_npz, out=tmp_path_factory.mktemp("runs") / "shapes", **quick)
