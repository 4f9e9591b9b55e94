"""A task of a user's own decides the loss and the metrics of a whole run."""

import pytest
from support import ROOT, shapes, weights

import netcarve
from netcarve.own_code import load
from netcarve.tasks.catalogue import TASKS

EXAMPLE = f"{ROOT / 'examples' / 'new_task.py'}:Grades"
ARGUMENTS = {"epochs": 2, "max_macs": "40k", "device": "cpu", "progress": False}


def test_the_example_trains_by_its_loss_and_reports_its_metric(monkeypatch):
    images, labels = shapes(90, (8, 8))
    grades = 10 * labels
    run = netcarve.train((images, grades), "default", task=EXAMPLE, **ARGUMENTS)
    assert weights(run.path) != weights(netcarve.train((images, grades), "default", **ARGUMENTS).path)
    assert 0 <= run.result["mean_distance"]["test"] <= 20

    answers = [int(row["class"]) for row in run.predict(images)]
    evaluation = run.evaluate((images, grades), split="all", progress=False)
    assert evaluation["mean_distance"] == pytest.approx(abs(answers - grades).mean())

    monkeypatch.setitem(TASKS, "grades", load(EXAMPLE, "task"))
    assert weights(netcarve.train((images, grades), "default", task="grades", **ARGUMENTS).path) == weights(run.path)


def test_a_task_may_refuse_the_classes_before_anything_is_written(tmp_path):
    images, labels = shapes(30, (8, 8))
    with pytest.raises(netcarve.InputError, match="named by numbers"):
        netcarve.search((images, ["abc"[label] for label in labels]), task=EXAMPLE, out="run", **ARGUMENTS)
    assert not (tmp_path / "run").exists()
