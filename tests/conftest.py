import gc
import os
import shutil
import signal
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import ROOT, shapes, write_npz

import netcarve
from netcarve import kernels
from netcarve.job.supervisor import RunSupervisor
from netcarve.kernels.library import runnable

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(ROOT / "tests" / "no-weights"))  # no test has real ones
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"


@pytest.fixture(autouse=True, scope="session")
def own_caches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    os.environ.update(NETCARVE_CACHE=str(folder / "netcarve"))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gc.freeze()  # or every collection in a run would look through all that pytest holds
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


@pytest.fixture
def interrupt(monkeypatch):
    """interrupt(n) presses Ctrl-C at every nth point where a run may pause. It lists the phases hit."""
    pause, phases, count = RunSupervisor.pause, [], iter(range(1, 10**6))

    def every(period):
        def pressing(self):
            if next(count) % period == 0:
                phases.append(self.pipeline.phase)
                signal.raise_signal(signal.SIGINT)
            pause(self)

        monkeypatch.setattr(RunSupervisor, "pause", pressing)
        return phases

    return every


@pytest.fixture(params=runnable())
def native(request):
    before = torch.get_num_threads()
    with kernels.using(request.param):
        if kernels.instruction_set() == "plain":
            assert not (sys.platform == "linux" and shutil.which("gcc")), kernels.describe()
            pytest.skip(kernels.describe())
        yield
    torch.set_num_threads(before)


@pytest.fixture
def broken_up(interrupt):
    """broken_up(n, function, ...) repeats a call that is interrupted at every nth pause until it ends."""

    def run(period, function, *arguments, **options):
        phases = interrupt(period)
        for _ in range(100):
            try:
                return function(*arguments, **options), phases
            except KeyboardInterrupt:
                continue
        pytest.fail("it never ended")

    return run
