"""Where the figures of a result come from."""

import json

import numpy as np
import pytest
from support import shapes

import netcarve


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A search whose validation split lacks class 2 and has two wrong labels. Its test split lacks class 0."""
    folder = tmp_path_factory.mktemp("delivery")
    x, y = shapes(180, (8, 8))
    index = np.arange(180)
    rows = {"train": index >= 60, "val": (index < 30) & (y != 2), "test": (index >= 30) & (index < 60) & (y != 0)}
    y[:2] = 1, 0
    arrays = {f"{name}_{split}": array[rows[split]] for name, array in {"x": x, "y": y}.items() for split in rows}
    np.savez(folder / "data.npz", **arrays)
    options = {"epochs": 4, "max_macs": "40k", "device": "cpu", "progress": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("netcarve.methods.carve.shortlist._DRAWS", 100)  # for speed
        return netcarve.search(folder / "data.npz", out=folder / "run", **options)


def test_each_split_is_reported_under_its_own_name(run):
    absent = {split: recalls.index(None) for split, recalls in run.result["recall"].items()}
    assert absent == {"validation": 2, "test": 0}


def test_the_mistakes_on_show_are_not_the_test_splits(run):
    diagnosis = json.loads((run.path / "diagnosis.json").read_text())
    assert diagnosis["split"] == "validation" and {label for label, _, _ in diagnosis["confusion"]} == {0, 1}


def test_the_fronts_estimates_fall_from_the_winners_validation_accuracy(run):
    cheapest, *_, winner = run.front
    assert winner["picked"] and winner["estimated_accuracy"] == pytest.approx(run.accuracy["validation"], abs=1e-4)
    assert cheapest["estimated_accuracy"] < winner["estimated_accuracy"] < 1
