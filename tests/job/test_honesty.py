"""A run says what it took its data to be, and no figure of its flatters the model."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from mottled import CLASSES, mottled, save
from scipy.stats import binomtest
from support import shapes, weights
from typer.testing import CliRunner

import netcarve
from netcarve.cli.commands import app
from netcarve.data import decoding
from netcarve.data.dataset import Split
from netcarve.data.near_duplicates import search
from netcarve.data.sources import read_source
from netcarve.display import answers, summaries
from netcarve.job import splitting
from netcarve.job.figures import Answers, figures
from netcarve.job.loading_time import LoadingWatch
from netcarve.job.settings import Settings
from netcarve.methods.transfer.probe import least_squares
from netcarve.tasks import Classification

OBJECTS = mottled(48, 32)


def save_objects(folder, numbers, gains):
    for number in numbers:
        for gain in gains:
            save(f"{folder}/{CLASSES[number % 3]}/{number}-{gain}.png", (OBJECTS[number] * gain).astype(np.uint8))


@pytest.fixture(scope="module")
def leaky(tmp_path_factory, quick):
    """A run whose own test split has six new objects, and other exposures of three that it trains on."""
    folder = tmp_path_factory.mktemp("leaky")
    save_objects(folder / "d/train", range(30), (0.7, 1))
    save_objects(folder / "d/test", range(27, 36), (0.85,))
    flags = [
        "--arch",
        "default",
        "--epochs",
        "1",
        "--max-macs",
        "300k",
        "--device",
        "cpu",
        "--out",
        str(folder / "run"),
    ]
    said = CliRunner().invoke(app, ["train", str(folder / "d"), *flags], catch_exceptions=False).stdout
    return folder, said


def test_a_run_shows_what_it_took_the_data_to_be(leaky):
    folder, said = leaky
    assert f"labels     the folders in {folder / 'd'}" in said and "classes    'ash' 18, 'elm' 18, 'oak' 18" in said
    assert "splits     the data's own test; validation set aside from training by --split-seed 0" in said
    assert "copies     63 pictures are near-duplicates, in 30 groups of up to 3" in said


def test_the_result_and_the_report_give_the_accuracy_without_copies(leaky):
    folder, said = leaky
    run = netcarve.open_run(folder / "run")
    new = [path for path in (folder / "d/test").glob("*/*") if int(path.name[:2]) >= 30]
    trained = set(np.load(folder / "run/groups.npz")["train_digests"])
    right = [row["class"] == path.parent.name for path, row in zip(new, run.predict(new))]
    others = run.result["without_copies"]["test"]
    assert len(trained) == 54 and others["samples"] == 6 and others["accuracy"] == np.mean(right)
    assert f"no copies  {np.mean(right):.1%} test accuracy" in said and "3 of 9" in said
    assert run.evaluate(folder / "d")["without_copies"] == others
    groups = json.loads((folder / "run/diagnosis.json").read_text())["groups"]
    assert [member["split"] for member in groups[0]["members"]] == ["train", "train", "test"]
    page = (folder / "run/report.html").read_text()
    assert groups[0]["members"][2]["picture"] in page and "Test accuracy, no copies" in page


def test_evaluate_finds_pictures_that_the_run_trained_on(leaky):
    folder, _ = leaky
    save_objects("other", range(27, 30), (0.8,)), save_objects("other", range(36, 48), (1,))
    facts = netcarve.evaluate(folder / "run", "other")
    assert facts["without_copies"]["samples"] == 12 and "trained on 3 of these 15 pictures" in facts["warnings"][0]
    save_objects("fresh", range(36, 48), (1,))
    fresh = netcarve.evaluate(folder / "run", "fresh")
    assert fresh["accuracy"] == facts["without_copies"]["accuracy"] and not fresh["warnings"]
    assert fresh["without_copies"] is None and fresh["checked_for"] == "near-duplicates"


@pytest.mark.usefixtures("method_alone")
def test_evaluate_takes_the_runs_label_only_where_it_gives_the_runs_classes(quick):
    for number, pixels in enumerate(mottled(30, 8)):
        (
            save(f"d/{CLASSES[number % 3]}_{number}.png", pixels),
            save(f"new/{CLASSES[number % 3]}/img_{number}.png", pixels.T),
        )
    run = netcarve.train("d", "default", label="filename", out="run", **quick | {"epochs": 1})
    assert run.evaluate("d")["accuracy"] == run.accuracy["test"] and run.evaluate("new")["samples"] == 30


def test_a_run_by_the_first_rules_reads_its_data_as_it_did_then(finished):
    save_objects("d", range(9), (1,))
    save("d/ash/0-1_mask.png", np.zeros((32, 32), np.uint8)), save("d/elm/new.avif", OBJECTS[9])
    save("d/docs/figure.png", OBJECTS[10]), Path("d/README.md").touch()
    settings = Settings.load(finished.path / "settings.json")
    facts = replace(settings.data, rules=1, layout="class folders")
    part = read_source("d", splitting.read_options(settings.request, facts)).parts["train"]
    assert part.names == ["ash", "docs", "elm", "oak"] and np.bincount(part.labels).tolist() == [4, 1, 3, 3]


def test_without_the_runs_data_evaluate_still_finds_exact_copies_and_says_so(leaky):
    run = shutil.copytree(leaky[0] / "run", "run")
    settings = Path(run, "settings.json")
    settings.write_text(settings.read_text().replace(str(leaky[0] / "d"), "/gone"))
    save_objects("other", range(27, 30), (0.8, 1)), save_objects("other", range(36, 48), (1,))
    facts = netcarve.evaluate(run, "other")
    assert facts["without_copies"]["samples"] == 12
    assert "only exact copies of training pictures were looked for" in answers.evaluation(facts)[-1]


def test_a_resumed_run_keeps_its_groups_whatever_a_new_search_would_find(quick, interrupt, monkeypatch):
    save_objects("d", range(30), (0.7, 1))
    quick = quick | {"epochs": 3}
    whole = netcarve.train("d", "default", out="whole", **quick)
    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        netcarve.train("d", "default", out="run", **quick)
    interrupt(10**6)
    monkeypatch.setattr(search, "VERSION", -1)
    monkeypatch.setattr(search, "find_groups", None)
    assert netcarve.resume("run", progress=False).result["samples"] == whole.result["samples"]
    assert weights("run") == weights("whole")


@pytest.mark.usefixtures("method_alone")
def test_the_split_seed_holds_the_split_while_the_seed_varies(quick):
    def trained_on(out, **seeds):
        netcarve.train(shapes(60), "default", out=out, **quick | {"epochs": 1}, **seeds)
        return np.load(f"{out}/groups.npz")["train_digests"].tolist()

    assert trained_on("a", seed=1) == trained_on("b", seed=2, split_seed=1) != trained_on("c", seed=1, split_seed=2)
    assert weights("a") != weights("b") and "--seed 2 --split-seed 1" in Path("b/report.html").read_text()


def answers_for(labels, given, classes=2, task=Classification):
    return Answers(task(map(str, range(classes))), torch.eye(classes)[given].split(7)), Split(
        None, np.arange(len(labels)), labels
    )


def test_a_group_counts_as_one_picture_in_the_interval():
    labels = np.arange(120) // 6 % 2
    found, split = answers_for(labels, np.where(np.arange(120) < 90, labels, 1 - labels))
    grouped = Split(None, split.rows, labels, np.arange(120) // 6)
    assert found.metrics(grouped)["accuracy_interval"] == pytest.approx(
        binomtest(15, 20).proportion_ci(method="wilson"), abs=1e-4
    )
    assert found.metrics(split)["accuracy_interval"] == pytest.approx(
        binomtest(90, 120).proportion_ci(method="wilson"), abs=1e-4
    )


def test_outputs_are_kept_only_for_a_task_with_metrics_of_its_own():
    class Counting(Classification):
        def metrics(self, outputs, labels):
            return super().metrics(outputs, labels) | {"outputs": outputs.numel()}

    labels = np.arange(20) % 3
    plain, split = answers_for(labels, labels, classes=3)
    assert plain.outputs.numel() == 0
    assert answers_for(labels, labels, classes=3, task=Counting)[0].metrics(split) == plain.metrics(split) | {
        "outputs": 60
    }


@pytest.mark.parametrize(
    ("wrong", "weakest", "guessing"),
    [(slice(0), None, None), (slice(70, 84), "test recall 53% of 1", None), (slice(70, 97), "10% of 1", "gives 70.0%")],
)
def test_a_summary_adds_the_weakest_recall_and_guessing_where_they_matter(finished, wrong, weakest, guessing):
    labels = np.int64(np.arange(100) >= 70)
    given = labels.copy()
    given[wrong] = 0
    test = figures(*answers_for(labels, given), np.zeros(100, bool))
    result = finished.result | {key: {"validation": None, "test": value} for key, value in test.items()}
    lines = summaries.result(result | {"classes": ["0", "1"]}, finished.path)
    for label, text in (("weakest", weakest), ("guessing", guessing)):
        rows = [line for line in lines if line.startswith(f"  {label} ")]
        assert text in rows[0] if text else not rows


@pytest.mark.usefixtures("method_alone")
def test_a_balanced_run_calls_its_figures_balanced(quick, capsys):
    netcarve.train(shapes(90), "default", metric="balanced", out="run", **quick | {"progress": True})
    said = capsys.readouterr().out
    assert "validation balanced accuracy" in said and ", validation accuracy" not in said
    assert "Validation balanced accuracy, %" in Path("run/report.html").read_text()


def test_a_probe_leaves_whole_groups_out():
    x, y = torch.randn(14, 5).double(), torch.randn(14, 2).double()
    groups = np.array([0, 0, 0, 1, 1, 2, 3, 4, 4, 5, 5, 5, 6, 7])
    fit = least_squares(x, y, torch.ones(14), groups=groups)
    with_one = torch.cat([x, torch.ones(14, 1)], 1)
    # The penalty that was chosen follows from the normal equations of the whole fit.
    penalty = (x.T @ (y - x @ fit.weight.T - fit.bias) / fit.weight.T).mean()
    for group in range(8):
        out = torch.from_numpy(groups == group)
        ridge = torch.diag(torch.tensor([penalty] * 5 + [0]))
        solved = torch.linalg.solve(with_one[~out].T @ with_one[~out] + ridge, with_one[~out].T @ y[~out])
        torch.testing.assert_close(fit.residuals[out], y[out] - with_one[out] @ solved, rtol=1e-4, atol=1e-5)


def test_a_slow_load_is_refused_before_it_begins_with_the_time_that_it_needs(monkeypatch):
    save_objects("d", range(30), (1,))
    monkeypatch.setattr(decoding, "_seconds_per_picture", lambda *_: 3)
    monkeypatch.setattr(decoding, "in_parallel", None)
    with pytest.raises(
        netcarve.InputError, match=r"--time 15s is too short: decoding the pictures takes about 90s.* 15\ds"
    ):
        netcarve.search("d", time=15, progress=False)


def test_an_activity_that_will_overrun_the_budget_is_refused_by_its_pace():
    clock = type("Clock", (), {"spent": 2.0})
    watch = LoadingWatch(30, clock)
    watch.follow("unpacking", 0.0)
    clock.spent = 4.0
    watch.follow("unpacking", 0.1)
    watch.follow("reading", 0.0)
    clock.spent = 6.0
    with pytest.raises(netcarve.InputError, match="reading takes about 40s"):
        watch.follow("reading", 0.05)
