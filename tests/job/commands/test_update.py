"""Carrying a run on to other data, and comparing runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import photos, shapes, weights, write_folders, write_resnet

import netcarve
from netcarve import InputError
from netcarve.data.copies import read_arrays
from netcarve.training.recipe import Recipe

NAMES = ("middle", "top", "added")  # the new class comes first in the alphabet
QUIET = {"progress": False}


def sides(run):
    train, validation, test = read_arrays(
        run.path / "groups.npz", "train_digests", "validation_digests", "test_digests"
    )
    return set(train) | set(validation), set(test)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, quick):
    """A run on two classes, and its update to three. The data has grown in its place."""
    root = tmp_path_factory.mktemp("updating")
    images, labels = shapes(360)
    is_old = (labels < 2) & (np.arange(360) < 300)
    write_folders(root / "data", images[is_old], labels[is_old], NAMES)
    first = netcarve.search(root / "data", out=root / "first", **quick | {"max_macs": "310k"})
    shutil.rmtree(root / "data")
    write_folders(root / "data", images, labels, NAMES)
    return first, netcarve.update(first, root / "data", out=root / "second", epochs=4, **QUIET), root / "data"


def test_old_classes_keep_their_indices_and_no_picture_changes_sides(runs):
    first, second, data = runs
    assert (first.classes, second.classes) == (["middle", "top"], ["middle", "top", "added"])
    (old_trained, old_tested), (trained, tested) = sides(first), sides(second)
    assert old_tested < tested and old_trained < trained and not trained & tested
    assert second.result["samples"] == {"train": len(trained), "validation": 0, "test": len(tested)}
    assert second.architecture == first.architecture and min(second.result["recall"]["test"]) > 0.8
    assert second.evaluate(data, **QUIET)["accuracy"] == second.accuracy["test"]
    assert "netcarve update" in (second.path / "report.html").read_text()


def test_an_update_starts_from_the_trained_weights(runs, monkeypatch):
    first, _, data = runs
    monkeypatch.setattr(Recipe, "rate_at", lambda *_: 0.0)
    still = netcarve.update(first, data, out="still", epochs=1, **QUIET)
    old = dict(first.model.named_parameters())
    for name, tensor in still.model.named_parameters():
        assert tensor.shape != old[name].shape or torch.equal(tensor, old[name])
    assert still.result["recall"]["test"][2] > 0.5  # by the head's first fit alone


def test_an_interrupted_update_ends_with_the_same_weights_without_the_first_run(runs, interrupt):
    first, second, data = runs
    interrupt(9)
    with pytest.raises(KeyboardInterrupt):
        netcarve.update(shutil.copytree(first.path, "first"), data, out="broken", epochs=4, **QUIET)
    shutil.rmtree("first")
    interrupt(10**9)
    assert weights(netcarve.resume("broken", **QUIET).path) == weights(second.path)


def test_a_corrected_label_stays_on_its_side(runs):
    _, second, data = runs
    shutil.copytree(data, "fixed")
    for path in sorted(Path("fixed/top").iterdir())[:40]:
        path.rename(Path("fixed/middle", path.name))
    assert sides(netcarve.update(second, "fixed", out="third", epochs=1, **QUIET)) == sides(second)


def test_refusals_leave_the_first_run_whole(runs):
    first, _, data = runs
    copy = shutil.copytree(first.path, "first")
    with pytest.raises(InputError, match="cannot replace"):
        netcarve.update(copy, data, out="first/", overwrite=True)
    with pytest.raises(InputError, match="old pictures together with the new"):
        netcarve.update(copy, write_folders("only-new", *shapes(30), "xyz"), **QUIET)
    settings = json.loads(Path(copy, "settings.json").read_text())
    settings["limits"]["params"] = first.params
    Path(copy, "settings.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="over the run's limit"):
        netcarve.update(copy, data, **QUIET)
    assert weights(copy) == weights(first.path) and not Path("runs").exists()


def test_a_fine_tuned_run_is_updated_and_cross_validated(method_alone):
    images, labels = photos(90)
    backbone = write_resnet("resnet.safetensors")
    first = netcarve.search((images[labels < 2], labels[labels < 2]), pretrained=backbone, epochs=2, out="a", **QUIET)
    second = netcarve.update(first, (images, labels), out="b", epochs=3, **QUIET)
    assert (second.result["method"], second.classes) == ("update", ["0", "1", "2"]) and second.accuracy["test"] > 0.7
    assert len(second.inspect(suspects=True, data=(images, labels), **QUIET)["suspects"]) < 15


def test_runs_are_compared_on_what_none_has_had(runs):
    first, second, _ = runs
    facts = netcarve.compare(first, second, **QUIET)
    old_tested, tested = sides(first)[1], sides(second)[1]
    assert len(old_tested) <= facts["samples"] < len(tested)  # without the new class
    assert facts["runs"][1]["verdict"] == "noise" and facts["runs"][0]["macs"] == first.macs


def test_a_real_difference_is_told_from_noise(finished, quick, capsys):
    images, labels = shapes(240)
    confused = netcarve.train((images, np.where(labels == 2, np.arange(240) % 3, 1 - labels)[::-1]), "default", **quick)
    new = shapes(90, seed=7)
    facts = netcarve.compare(finished, confused, finished, data=new)
    assert [run.get("verdict") for run in facts["runs"]] == [None, "worse", "noise"]
    assert facts["runs"][0]["accuracy"] == pytest.approx(finished.evaluate(new)["accuracy"])
    assert "is worse than" in capsys.readouterr().out
    with pytest.raises(InputError, match="too few to compare"):
        netcarve.compare(finished, finished, data=(images[:6], labels[:6]))


def test_a_new_copy_of_a_test_picture_is_never_trained_on(quick):
    images, labels = shapes(120)
    old = {"train": (images[:60], labels[:60]), "test": (images[90:110], labels[90:110])}
    new = {"train": (images[:95], labels[:95]), "test": (images[85:], labels[85:])}
    first = netcarve.train(old, "default", out="a", **quick | {"epochs": 1})
    second = netcarve.update(first, new, out="b", **QUIET)
    assert second.result["samples"] == {"train": 85, "validation": 0, "test": 35}
    assert second.evaluate(new, split="train", **QUIET)["samples"] == 85
