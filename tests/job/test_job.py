"""The whole job, through netcarve.search and its kin."""

import json
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support import count_by_hooks, fresh_python, python, shapes, simulate_time, weights, write_folders, write_npz

import netcarve
from netcarve import InputError
from netcarve.data import pictures
from netcarve.export import bundle
from netcarve.job.folder import RunFolder
from netcarve.space import Architecture
from netcarve.units import parse_count


def stored(run, name):
    return json.loads((run.path / name).read_text())


def test_a_search_learns_within_its_limit_and_fills_its_folder(finished):
    result = stored(finished, "result.json")
    assert finished.accuracy["test"] > 0.9 and finished.macs <= 300_000
    assert count_by_hooks(finished.model, (1, 12, 12)) == (result["params"], result["macs"])
    assert result["samples"] == {"train": 180, "validation": 24, "test": 36} and result["classes"] == ["0", "1", "2"]
    assert Architecture.load(finished.path / "architecture.json") == finished.architecture
    assert [entry["architecture"] for entry in finished.front if entry["picked"]] == [finished.architecture]
    for name in ("result.json", "settings.json", "architecture.json", "model/model.json", "model/graph.json"):
        assert stored(finished, name)["format"] == (2 if name == "settings.json" else 1)
    for checkpoint in (finished.path / "checkpoints").iterdir():
        assert torch.load(checkpoint, weights_only=True)["format"] == 1
    events = [json.loads(line) for line in (finished.path / "events.jsonl").read_text().splitlines()]
    assert [e["phase"] for e in events if e["event"] == "phase"] == ["load", "supernet", "search", "finish", "export"]
    candidates = [event for event in events if event["event"] == "candidate"]
    assert len(candidates) >= 6 and all(candidate["macs"] <= 300_000 for candidate in candidates)


def test_the_model_folder_runs_without_netcarve(finished):
    shutil.copytree(finished.path / "model", "shipped")
    images, labels = shapes(30, seed=9)
    torch.save(x := torch.tensor(images).permute(0, 3, 1, 2) / 255, "x.pt")
    script = "import sys; sys.modules['netcarve'] = None; import torch; from shipped.model import load; "
    done = python(
        "-c", script + "model = load(); assert not model.training; torch.save(model(torch.load('x.pt')), 'y.pt')"
    )
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(scores := torch.load("y.pt"), netcarve.open_run(finished.path).model(x))
    assert (scores.argmax(1).numpy() == labels).mean() > 0.9


def test_opening_a_run_executes_none_of_its_files(finished):
    shutil.copytree(finished.path, "copy")
    Path("copy/model/model.py").write_text("raise SystemExit")
    assert netcarve.open_run("copy").model(torch.rand(1, 1, 12, 12)).shape == (1, 3)


def test_a_faulty_export_is_caught(shapes_npz, quick, monkeypatch):
    write_source = bundle.write_source
    monkeypatch.setattr(bundle, "write_source", lambda *given: write_source(*given).replace("SiLU", "ReLU"))
    with pytest.raises(netcarve.NetcarveError, match="differs from the trained network"):
        netcarve.train(shapes_npz, "default", out="run", **quick | {"epochs": 1})
    assert not Path("run/result.json").exists()


def test_one_seed_gives_the_same_weights_whatever_the_callers_settings(finished, shapes_npz, quick, capsys):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad(), torch.autocast("cpu"):
            before = torch.get_rng_state(), torch.get_num_threads()
            again = netcarve.search(shapes_npz, **quick)
            assert torch.equal(torch.get_rng_state(), before[0]) and torch.get_num_threads() == before[1]
            assert torch.get_default_dtype() == torch.float64
            assert torch.is_autocast_enabled("cpu") and not torch.is_grad_enabled()
    finally:
        torch.set_default_dtype(torch.float32)
    other = netcarve.search(shapes_npz, seed=1, **quick)
    assert weights(finished.path) == weights(again.path) != weights(other.path)
    assert (again.path, other.path) == (Path("runs/shapes"), Path("runs/shapes-2"))
    assert capsys.readouterr() == ("", "")


@pytest.mark.usefixtures("method_alone")
def test_the_test_split_never_changes_the_result(quick):
    (x, y), (x_test, y_test) = shapes(90), shapes(30, seed=1)
    np.savez("true.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    np.savez("false.npz", x_train=x, y_train=y, x_test=255 - x_test[:20], y_test=y_test[:20] + 1)
    true, false = (netcarve.search(name, **quick) for name in ("true.npz", "false.npz"))
    assert weights(true.path) == weights(false.path) and true.accuracy["test"] > false.accuracy["test"]


@pytest.mark.parametrize(
    ("count", "size", "channels"),
    [(43, (17, 9), 3), (43, (1, 1), 1), (23, (2, 75), 2), (6, (5, 5), 1), (30, (33, 31), 5)],
)
def test_odd_shapes_and_two_classes(count, size, channels, quick):
    images, labels = shapes(count, size, channels, 2)
    images[:, 0, 0, 0] = range(count)  # or the smallest would all be copies of one
    run = netcarve.search(write_npz(Path("d.npz"), images, labels), **quick | {"epochs": 10})
    assert stored(run, "model/model.json")["input_shape"] == [channels, *size]
    assert stored(run, "settings.json")["method"] == "carve"
    assert run.model(torch.rand(1, channels, *size)).shape == (1, 2)


@pytest.mark.parametrize("limit", ["max_macs", "max_params"])
@pytest.mark.usefixtures("method_alone")
def test_an_impossible_limit_is_refused_with_a_range_whose_floor_works(limit, shapes_npz, quick):
    options = quick | {"max_macs": None, "epochs": 2}
    with pytest.raises(InputError, match="reachable range is") as refusal:
        netcarve.search(shapes_npz, out="run", **options | {limit: 10})
    assert not Path("run").exists()
    floor = str(refusal.value).split("range is ")[1].split()[0]
    run = netcarve.search(shapes_npz, **options | {limit: floor})
    assert count_by_hooks(run.model, (1, 12, 12))[limit == "max_macs"] <= parse_count(floor, "")


def test_an_impossible_limit_is_refused_before_a_folder_is_decoded(quick, monkeypatch):
    monkeypatch.setattr(pictures, "read", lambda *_: pytest.fail("a picture was decoded"))
    with pytest.raises(InputError, match="1x12x12 inputs and 3 classes the reachable range"):
        netcarve.search(write_folders("photos", *shapes(9)), **quick | {"max_macs": 10})


def test_train_takes_a_found_architecture_to_other_data(finished, quick):
    write_npz(Path("d.npz"), *shapes(60, (20, 14), 3, 2))
    run = netcarve.train("d.npz", finished.path / "architecture.json", **quick | {"max_macs": None})
    assert run.architecture == finished.architecture and run.front == [] and run.macs > finished.macs
    with pytest.raises(InputError, match="over the limit"):
        netcarve.train("d.npz", finished.path, **quick)
    with pytest.raises(InputError, match=r"'stage1\.width' is 0"):
        netcarve.train("d.npz", finished.architecture | {"stage1.width": 0}, **quick)


@pytest.fixture
def fast_clock(monkeypatch):
    simulate_time(monkeypatch, 0.2)


def test_without_limit_or_budget_it_picks_both_and_keeps_to_the_time(shapes_npz, fast_clock, capsys):
    run = netcarve.search(shapes_npz, device="cpu")
    printed = capsys.readouterr().out
    assert "using --time 1m." in printed and "using --max-macs 2.9M." in printed and run.macs <= 2.9e6
    assert 54 <= run.result["seconds"] <= 60 and run.accuracy["test"] > 0.9
    assert "finishing the winner, validation accuracy" in printed and "s left" in printed and "\x1b" not in printed


def test_a_budget_too_short_to_search_says_so_or_is_refused(shapes_npz, quick, fast_clock):
    run = netcarve.search(write_npz(Path("d.npz"), *shapes(60)), **quick | {"epochs": 1})
    assert stored(run, "settings.json")["method"] == "train" and "too short to search" in run.warnings[0]
    with pytest.raises(InputError, match=r"Give at least \d+s"):
        netcarve.search(shapes_npz, **quick | {"epochs": None, "time": "1s"})


@pytest.mark.parametrize(("kernels", "precision"), [("plain", "fp32"), ("plain", "bf16"), ("", "bf16")])
def test_a_search_works_on_the_plain_twins_and_in_bfloat16(kernels, precision, shapes_npz, quick, monkeypatch):
    monkeypatch.setenv("NETCARVE_KERNELS", kernels)
    monkeypatch.setenv("NETCARVE_PRECISION", precision)
    run = netcarve.search(shapes_npz, **quick)
    runtime = stored(run, "settings.json")["runtime"]
    assert runtime["precision"] == precision and (runtime["kernels"] == "plain" or not kernels)
    assert run.accuracy["test"] > 0.9


def test_nothing_is_overwritten_unasked(finished, shapes_npz, quick):
    shutil.copytree(finished.path, "run")
    Path("run/notes.txt").write_text("mine")
    Path("run/log.txt").write_text("mine too")
    Path("project/model").mkdir(parents=True)
    for options, message in [
        ({"out": "run"}, "finished run"),
        ({"out": "run", "overwrite": True, "max_macs": 1}, "No network fits"),
        ({"out": "run", "resume": "auto", "seed": 1}, "has seed 0"),
        ({"out": "project", "overwrite": True}, "not a run folder"),
        ({"out": "run/notes.txt/inside"}, "not a writable folder"),
    ]:
        with pytest.raises(InputError, match=message):
            netcarve.search(shapes_npz, **quick | options)
    with RunFolder("run").locked(), pytest.raises(InputError, match="Another process"):
        netcarve.search(shapes_npz, out="run", overwrite=True, **quick)
    assert weights(netcarve.search(shapes_npz, out="run", resume="auto", **quick).path) == weights(finished.path)
    netcarve.train(shapes_npz, "default", out="run", overwrite=True, **quick)
    assert weights("run") != weights(finished.path) and Path("run/notes.txt").read_text() == "mine"
    assert not Path("run/checkpoints/supernet.pt").exists() and Path("run/log.txt").exists()


@pytest.mark.usefixtures("method_alone")
def test_a_notebook_gets_one_status_that_updates_in_place(shapes_npz, quick, monkeypatch, capsys):
    shown, updates = [], []
    handle = types.SimpleNamespace(update=lambda bundle, raw: updates.append(bundle["text/plain"]))
    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(
        sys.modules, "IPython.display", types.SimpleNamespace(display=lambda *a, **k: shown.append(a) or handle)
    )
    netcarve.search(shapes_npz, **quick | {"progress": True})
    assert len(shown) == 1 and any("validation accuracy" in text and "left" in text for text in updates)
    assert "Next: netcarve predict" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("depth", [5, 8])  # at 8, three pictures without recomputation would break the limit
def test_memory_bounds_the_whole_process(depth):
    write_npz(Path("d.npz"), *shapes(12, (170, 170), 3))
    done = fresh_python("-c", """
import sys, psutil, torch._dynamo, netcarve.api
limit = psutil.Process().memory_info().rss + 260_000_000
arch = {"stem.reduction": 1, "stem.stride": 1, "stem.width": 32, "head": "direct"}
arch |= {"stage1.block": "plain", "stage1.width": 32, "stage1.depth": int(sys.argv[1]), "stage1.kernel": 3}
netcarve.train("d.npz", arch, epochs=1, image_size=170, memory=limit, device="cpu")
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 / limit)
""", depth)  # fmt: skip
    assert done.returncode == 0, done.stderr
    assert "statistics are now per piece" in done.stdout and float(done.stdout.split()[-1]) <= 1
