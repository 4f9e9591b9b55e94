"""Probabilities, thresholds, heat maps and suspect labels, through the commands and the shipped script."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import python, shapes, temperature_of, weights, write_folders

import netcarve
from netcarve import InputError
from netcarve.display import answers

NAMES = ("across", "=down", "block")
FLIPPED = range(0, 300, 25)


def noisy(count, seed):
    """Shapes so faint that a model gets some of them wrong."""
    images, labels = shapes(count, seed=seed)
    noise = np.random.default_rng(seed).integers(0, 200, images.shape)
    return (images * 0.15 + noise * np.linspace(0.1, 0.9, count)[:, None, None, None]).astype(np.uint8), labels


@pytest.fixture(scope="module")
def made(tmp_path_factory, quick):
    root = tmp_path_factory.mktemp("deciding")
    write_folders(root / "new", *noisy(600, seed=1), NAMES)
    write_folders(root / "data", *noisy(360, seed=0), NAMES)
    return netcarve.search(root / "data", out=root / "run", **quick)


@pytest.fixture
def run(made):
    return netcarve.open_run(shutil.copytree(made.path, "run"))


@pytest.fixture
def new(made):
    return made.path.with_name("new")


def by_script(run, *arguments):
    done = python(run.path / "model" / "predict.py", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_the_script_agrees(run, pictures):
    ours = {row["file"]: row for row in run.predict(pictures, top=2)}
    theirs = json.loads(by_script(run, pictures, "--top", 2, "--json"))
    assert len(theirs) == len(ours)
    for row in theirs:
        assert row.keys() == ours[row["file"]].keys() and row["class"] == ours[row["file"]]["class"]
        assert row["probabilities"] == pytest.approx(ours[row["file"]]["probabilities"], abs=2e-4)


def test_probabilities_are_the_softmax_at_the_stored_temperature_and_hold(made, new):
    temperature = temperature_of(made)
    images, _ = noisy(5, seed=2)
    expected = (made.model(torch.from_numpy(images).permute(0, 3, 1, 2) / 255) / temperature).softmax(1)
    for row, probabilities in zip(made.predict(images, top=2), expected.tolist()):
        assert list(row["probabilities"].values()) == pytest.approx(probabilities, abs=1e-4)
        assert [entry["probability"] for entry in row["top"]] == pytest.approx(sorted(probabilities)[:0:-1], abs=1e-4)
    rows = made.predict(new)
    accuracy = np.mean([row["class"] == Path(row["file"]).parent.name for row in rows])
    assert 0.5 < accuracy < 0.99 and np.mean([row["probability"] for row in rows]) == pytest.approx(accuracy, abs=0.08)


def test_the_lines_and_the_csv_have_every_class_as_text(made, new, capsys):
    picture = next((new / "block").iterdir())
    rows = made.predict(picture, top=2)
    answers.show_predictions(rows)
    assert capsys.readouterr().out == by_script(made, picture, "--top", 2)
    answers.show_csv(rows)
    header, cells = csv.reader(capsys.readouterr().out.splitlines())
    assert header[:3] == ["file", "class", "probability"] and header[-3:] == ["'=down", "across", "block"]
    assert list(map(float, cells[-3:])) == list(rows[0]["probabilities"].values())


@pytest.mark.parametrize("source", ["data", "cross-validation"])
def test_a_threshold_reaches_its_recall_on_new_pictures(run, new, source):
    before = run.evaluate(new, progress=False)
    weakest = run.classes[int(np.argmin(before["recall"]))]
    assert min(before["recall"]) < 0.93
    images, labels = noisy(600, seed=3)
    held_out = write_folders("more", images, labels, NAMES) if source == "data" else None
    trained = weights(run.path)
    facts = netcarve.calibrate(run, recall={weakest: 0.95}, held_out=held_out, progress=False)
    rule = facts["recall"][weakest]
    assert facts["source"] == source and rule["with"]["false_alarms"] > rule["without"]["false_alarms"]

    rows = run.predict(new)
    caught = [row["class"] == weakest for row in rows if Path(row["file"]).parent.name == weakest]
    after = run.evaluate(new, progress=False)
    assert np.mean(caught) == after["recall"][run.classes.index(weakest)] >= 0.94
    assert after["rules"]["accuracy_without"] == before["accuracy"] and weights(run.path) == trained
    assert "The dot is the model" in (run.path / "report.html").read_text()
    netcarve.export_run(run, progress=False)
    assert_the_script_agrees(run, new)
    netcarve.calibrate(run, reset=True, progress=False)
    assert run.evaluate(new, progress=False)["recall"] == before["recall"]


def test_the_test_split_chooses_no_threshold(quick):
    thresholds = []
    for seed in (4, 5):
        data = {"train": noisy(150, seed=0), "test": noisy(30, seed)}
        run = netcarve.train(data, "default", out=f"run{seed}", **quick | {"epochs": 2})
        facts = netcarve.calibrate(run, recall="0=0.8", unknown=0.1, data=data, progress=False)
        thresholds.append((facts["temperature"], facts["recall"], facts["unknown"]))
    assert thresholds[0] == thresholds[1]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"recall": "block=0.99"}, "takes 299 distinct pictures of 'block', and the run has.* 10[0-9]"),
        ({"unknown": 0.001}, "takes 999 distinct pictures"),
        ({"recall": "bloc=0.9"}, "no class 'bloc'"),
        ({"recall": "block"}, "defect=0.95"),
        ({"recall": "block=95"}, "between 0 and 1"),
        ({"recall": ["block=0.9", "across=0.9"]}, "only one"),
    ],
)
def test_a_wish_that_cannot_be_met_changes_nothing(run, asked, message):
    before = {path: path.read_bytes() for path in (run.path / "model").glob("*.*")}
    with pytest.raises(InputError, match=message):
        netcarve.calibrate(run, **asked)
    assert before == {path: path.read_bytes() for path in (run.path / "model").glob("*.*")}


def test_the_runs_own_pictures_are_not_taken_for_held_out_ones(run, made):
    copy = shutil.copytree(made.path.with_name("data"), "copy")
    next(Path(copy, "block").iterdir()).unlink()
    with pytest.raises(InputError, match="trained or tested on all"):
        netcarve.calibrate(run, recall="block=0.9", held_out=copy)


def test_unfamiliar_pictures_are_unknown_here_and_in_the_script(finished):
    run = netcarve.open_run(shutil.copytree(finished.path, "run"))
    new = write_folders("new", *shapes(300, seed=4), "012")
    netcarve.calibrate(run, unknown="10%", held_out=shapes(300, seed=3), progress=False)
    lost = np.mean([row["unknown"] for row in run.predict(new)])
    assert 0.05 < lost < 0.16 and run.evaluate(new, progress=False)["rules"]["unknown"] == lost
    shapeless = np.random.default_rng(0).integers(0, 60, (100, 12, 12), np.uint8)
    rows = run.predict(shapeless)
    assert np.mean([row["unknown"] for row in rows]) > 3 * lost
    strange = shapeless[np.argmin([row["familiarity"] for row in rows])]
    Image.fromarray(strange).save("strange.png")
    assert run.predict(strange)[0]["class"] == "unknown" and by_script(run, "strange.png") == "strange.png: unknown\n"
    netcarve.export_run(run, int8=True, progress=False)
    assert by_script(run, "strange.png", "--int8") == "strange.png: unknown\n"
    assert_the_script_agrees(run, new)
    (run.path / "model" / "familiar.npz").write_bytes(b"torn")
    with pytest.raises(InputError, match=r"familiar\.npz is damaged"):
        run.predict(strange)
    assert python(run.path / "model" / "predict.py", "strange.png").returncode == 2


def test_a_heat_map_is_reddest_on_the_shape(finished):
    picture = np.random.default_rng(0).integers(0, 60, (12, 12), np.uint8)
    picture[1:5, 7:11] = 255
    for folder in ("a", "b"):
        Path(folder).mkdir()
        Image.fromarray(picture).save(f"{folder}/block.png")
    rows = finished.predict(["a", "b"], explain="maps")
    assert [Path(row["heat_map"]).name for row in rows] == ["block.heat.png", "block-2.heat.png"]
    by_script(finished, "a", "--explain", "theirs")
    ours, theirs = (np.asarray(Image.open(f"{folder}/block.heat.png"), int) for folder in ("maps", "theirs"))
    assert np.abs(ours - theirs).max() <= 2
    redness = (ours[..., 0] - ours[..., 1])[:, 224:]
    down, across = np.array(np.unravel_index(redness.argmax(), redness.shape)) * 12 / 224
    assert 1 <= down <= 5 and 7 <= across <= 11


def test_wrong_labels_head_the_list_of_suspects(quick):
    images, labels = shapes(300)
    given = labels.copy()
    given[FLIPPED] = (labels[FLIPPED] + 1) % 3
    run = netcarve.search(write_folders("data", images, given, NAMES), out="run", **quick)
    facts = run.inspect(suspects=True, progress=False)
    first = {int(Path(row["file"]).stem): row for row in facts["suspects"][: len(FLIPPED) + 3]}
    found = first.keys() & FLIPPED
    assert facts["samples"] == 300 and len(found) >= len(FLIPPED) - 1
    assert all((first[n]["label"], first[n]["suggested"]) == (NAMES[given[n]], NAMES[labels[n]]) for n in found)
    with open(facts["table"]) as file:
        listed = list(csv.DictReader(file))
    assert [row["file"] for row in listed] == [row["file"] for row in facts["suspects"]]
    assert "'=down" in {row["label"] for row in listed}
    assert Path(listed[0]["file"]).name in Path(facts["report"]).read_text()
    shutil.rmtree("data")  # the list outlasts the mending of the labels
    assert run.inspect(suspects=True, progress=False) == facts
