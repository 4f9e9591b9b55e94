import copy
import functools
import gc
import os
import shutil
import subprocess
import sys
import types

import pytest
import torch
from fork_server import start_python
from hypothesis import HealthCheck, settings
from support import ROOT, abridge, abridge_curves, abridge_timing, press_ctrl_c, shapes, write_npz

import netcarve
from netcarve import kernels
from netcarve.engine import MemoryPlan, host, launch
from netcarve.job import delivery
from netcarve.kernels.library import runnable
from netcarve.latency.measure import Latency
from netcarve.methods.carve import plan, shortlist
from netcarve.models.elastic import scaling
from netcarve.training.profiler import Profiler

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(ROOT / "tests" / "no-weights"))  # no test has real ones
os.environ.pop("NETCARVE_WEIGHTS", None)
os.environ["NETCARVE_PRECISION"] = "fp32"  # or results would depend on a timing
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
# Their tests are long, and at the end one worker would wait for another.
STARTED_FIRST = {"test_docs.py", "test_packaging.py", "test_runs_processes.py", "test_simulated.py"}
BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --use-fake-device-for-media-stream --use-fake-ui-for-media-stream"
)
FOLLOWER = """
import runpy, sys, pytest, support
support.abridge(pytest.MonkeyPatch())
module = sys.argv.pop(1)
sys.modules.pop(module, None)
runpy.run_module(module, run_name="__main__")
"""


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in STARTED_FIRST)


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(20_000)  # building a network makes many objects, and little garbage


def memoised(function, describe):
    """Return a function that computes once for each description of its arguments."""
    results = {}

    def remembering(*arguments):
        key = describe(*arguments)
        if key not in results:
            results[key] = function(*arguments)
        return copy.copy(results[key])

    return remembering


def describe_shortlist(centre, prior, seed):
    problem = (prior.space.shapes, prior.space.limits, prior.runtime, prior.batch_size, prior.epochs)
    return repr((centre, problem, seed, shortlist._DRAWS))


@pytest.fixture(autouse=True, scope="session")
def own_caches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    os.environ.update(NETCARVE_CACHE=str(folder / "netcarve"))


@pytest.fixture(autouse=True, scope="session")
def memoised_planning():
    """Most runs here have the same shapes and limits, so two pure functions of those remember their results."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scaling, "reference", memoised(scaling.reference, lambda *arguments: repr(arguments)))
        patch.setattr(plan, "shortlist", memoised(plan.shortlist, describe_shortlist))
        yield


@pytest.fixture(autouse=True)
def abridged(request, monkeypatch):
    """Cut the loops that take half of a small run, unless the test is marked `unabridged`.

    Runs that tests share are whole, so a test that may compare its run with `finished` searches as that did.
    """
    if request.node.get_closest_marker("unabridged"):
        return
    if "finished" in request.fixturenames:
        abridge_curves(monkeypatch)
        abridge_timing(monkeypatch)
    else:
        abridge(monkeypatch)


@pytest.fixture
def method_alone(monkeypatch):
    """Leaves out the measuring of memory and model.onnx, which take seconds for a network of many layers.

    The contract of the methods and test_onnx.py cover both.
    """

    def ample_plan(self, network, batch_size, most, extra=0):
        return MemoryPlan(batch_size, False, host.resident_memory(), 10**11)

    monkeypatch.setattr(Profiler, "plan_memory", ample_plan)
    monkeypatch.setattr(delivery, "ship_onnx", lambda *_: Latency(1.0, 1.0))


@pytest.fixture
def followers(monkeypatch):
    """Makes --devices start its processes by the fork server, abridged as this one is, and lists them."""
    started = []

    def start(arguments, env, **_):
        started.append(start_python("-c", FOLLOWER, *arguments[2:], env=env))
        return started[-1]

    monkeypatch.setattr(launch, "subprocess", types.SimpleNamespace(**vars(subprocess) | {"Popen": start}))
    return started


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
    return functools.partial(press_ctrl_c, monkeypatch)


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


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in BROWSER_FLAGS.split():
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser
