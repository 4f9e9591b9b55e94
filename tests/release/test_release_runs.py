"""Run folders that fee178d wrote still open, export and resume. scripts/record_release_runs.py made them."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from release_support import RELEASE, key_paths, read_events, read_json, unpack
from safetensors.torch import load_file
from support import set_field

import netcarve

pytestmark = pytest.mark.unabridged
SEARCHES = ["carve", "spos", "pdarts", "synflow", "transfer"]
DATA = {"transfer": "photos.npz", "paper_search": "cifar", "paper_train": "cifar"}
# Each folder that was cut short, and the step of its checkpoint. Its name ends with the checkpoint's phase.
CUT_SHORT = {
    "carve-supernet": 2,
    "carve-search": 5,
    "carve-finish": 25,
    "spos-supernet": 3,
    "spos-search": 6,
    "spos-train": 9,
    "pdarts-supernet": 6,
    "pdarts-train": 15,
    "synflow-search": 0,
    "synflow-train": 2,
    "transfer-search": 0,
    "transfer-finish": 2,
    "own-supernet": 2,
    "train-train": 4,
    "paper_search-supernet": 5,
    "paper_train-train": 3,
}
# The distance allowed between two runs' weights, over their norm. Other kernels, threads or libraries round
# differently, which mostly stays within the first, but gives far more if it tips one activation over zero.
TOLERANCE = 1e-3
TOLERANCE_ELSEWHERE = 0.1


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The folder of all the runs. Tests change only copies of them."""
    folder = tmp_path_factory.mktemp("fee178d")
    unpack(folder, *{name.partition("-")[0] for name in CUT_SHORT})
    return folder


def data_of(stored, family):
    return stored / "inputs" / DATA.get(family, "shapes.npz")


def distance(run, reference):
    weights, expected = (load_file(Path(folder, "model/model.safetensors")) for folder in (run, reference))
    assert weights.keys() == expected.keys()
    names = [name for name in expected if expected[name].is_floating_point()]
    ours, theirs = (torch.cat([tensors[name].flatten() for name in names]) for tensors in (weights, expected))
    return float((ours - theirs).norm() / theirs.norm())


def history(run):
    """Return the events that mark progress, which a resumed run neither repeats nor skips."""
    kinds = ("candidate", "winner", "picked", "pruned", "capped", "trained")
    return [(event["event"], event.get("architecture")) for event in read_events(run) if event["event"] in kinds]


def event_keys(run):
    return set().union(*(key_paths(event, event["event"]) for event in read_events(run)))


def test_the_archives_are_small_and_name_no_folder_of_the_machine_that_made_them():
    archives = list(RELEASE.glob("*.tar.xz"))
    assert sum(path.stat().st_size for path in archives) < 2_000_000
    for path in archives:
        with tarfile.open(path) as archive:
            for member in archive:
                content = archive.extractfile(member).read()
                assert not any(root in content for root in (b"/tmp/", b"/home/", b"/work/")), member.name


@pytest.mark.parametrize("family", SEARCHES)
def test_a_finished_run_opens_reports_and_exports(family, stored):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = netcarve.open_run(shutil.copytree(stored / f"{family}-finished", "run"))
    result = read_json("run/result.json")
    assert (
        run.result == result
        and run.path == Path("run")
        and dict(run.architecture).keys() == result["architecture"].keys()
    )
    for name in ("accuracy", "classes", "macs", "params", "latency_ms", "front", "warnings"):
        assert getattr(run, name) == result[name]
    assert netcarve.resume("run", progress=False).result == result
    assert "<svg" in netcarve.report_run(run).read_text("utf-8")

    netcarve.export_run(run, progress=False)
    session = onnxruntime.InferenceSession("run/model/model.onnx", providers=["CPUExecutionProvider"])
    x = torch.rand(2, *read_json("run/model/model.json")["input_shape"])
    (scores,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose(scores, run.model(x).detach(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", ["carve", "spos", "synflow", "transfer"])
def test_another_point_of_a_finished_runs_front_is_exported(family, stored):
    run = netcarve.open_run(shutil.copytree(stored / f"{family}-finished", "run"))
    point = next(point for point in run.front if not point["picked"])
    other = netcarve.export_run(run, pick=point["id"], epochs=1, data=data_of(stored, family), progress=False)
    assert other.path.samefile(f"run/picks/{point['id']}") and (other.path / "model/model.onnx").exists()
    assert (other.result["architecture"], other.macs) == (point["architecture"], point["macs"])


@pytest.mark.parametrize("family", SEARCHES)
def test_verify_scores_a_finished_runs_rivals_as_the_release_did(family, stored):
    shutil.copytree(stored / f"{family}-finished", "run")
    verified = netcarve.verify_run(
        "run", epochs=1, networks=3, data=data_of(stored, family), device="cpu", progress=False
    )
    expected = read_json(stored, f"{family}-verified/verify.json")
    assert key_paths(verified) >= key_paths(expected)
    for trial, old in zip(read_json("run/verify.json")["trials"], expected["trials"], strict=True):
        assert trial["architecture"] == old["architecture"]
        assert (trial["score"] or 0) == pytest.approx(old["score"] or 0, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("name", CUT_SHORT)
def test_a_run_that_was_cut_short_ends_as_the_releases_unbroken_run_did(name, stored):
    family, _, phase = name.partition("-")
    unbroken = stored / f"{family}-finished"
    shutil.copytree(stored / name, "run")
    with pytest.raises(netcarve.InputError, match="not finished"):
        netcarve.open_run("run")
    assert netcarve.report_run("run").exists()

    run = netcarve.resume("run", data=data_of(stored, family), progress=False)
    assert [(event["phase"], event["step"]) for event in read_events("run", "resumed")] == [(phase, CUT_SHORT[name])]
    expected = read_json(unbroken, "result.json")
    assert run.result["architecture"] == expected["architecture"] and history("run") == history(unbroken)
    assert len(read_events("run", "accuracy")) <= len(read_events(unbroken, "accuracy"))  # no training is repeated
    assert [point["id"] for point in run.front] == [point["id"] for point in expected["front"]]
    assert key_paths(run.result) >= key_paths(expected) and event_keys("run") >= event_keys(unbroken)
    assert key_paths(read_json("run/architecture.json")) >= key_paths(read_json(unbroken, "architecture.json"))
    if expected["trained"]:
        is_elsewhere = any(warning.startswith("Resumed with") for warning in run.warnings)
        assert distance("run", unbroken) < (TOLERANCE_ELSEWHERE if is_elsewhere else TOLERANCE)
    else:
        ours, theirs = (read_events(folder, "probabilities")[-1]["probabilities"] for folder in ("run", unbroken))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def test_a_finished_run_can_be_calibrated_updated_and_compared(stored):
    shutil.copytree(stored / "carve-finished", "run")
    data = data_of(stored, "carve")
    set_field("run/settings.json", ["request", "data"], str(data))
    run = netcarve.open_run("run")
    assert netcarve.calibrate(run, recall={run.classes[0]: 0.5}, confidence=0.8, progress=False)["temperature"] > 0
    updated = netcarve.update(run, data, epochs=1, out="updated", progress=False)
    assert updated.result["samples"]["test"] == run.result["samples"]["test"]
    compared = netcarve.compare(run, updated, progress=False)
    assert compared["runs"][0]["accuracy"] == pytest.approx(run.accuracy["test"])
