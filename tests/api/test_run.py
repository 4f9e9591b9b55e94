"""Using a finished run from Python."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from support import shapes, write_folders

import netcarve
from netcarve.data.tones import Tones
from netcarve.job.commands.predict import _as_stack


def answers(rows):
    return [(row["class"], pytest.approx(row["probability"], abs=2e-4)) for row in rows]


def test_evaluate_takes_what_search_takes(finished, shapes_npz):
    facts = finished.evaluate(shapes_npz)
    assert facts == netcarve.evaluate(str(finished.path), shapes_npz) == json.loads(json.dumps(facts))
    assert (facts["accuracy"], facts["split"]) == (finished.accuracy["test"], "test")
    images, labels = shapes(30, seed=5)
    right = [row["class"] == str(label) for row, label in zip(finished.predict(images), labels)]
    for data in ((images, labels), list(zip(images, labels)), {"test": (torch.from_numpy(images), labels)}):
        assert finished.evaluate(data)["accuracy"] == np.mean(right)
    with pytest.raises(netcarve.InputError, match=r"^The data has no test split"):
        finished.evaluate((images, labels), split="test")


def test_predict_answers_alike_for_every_form_of_a_picture(finished):
    images, _ = shapes(3, (20, 16), seed=5)
    folder = write_folders("new", images, [0, 0, 0]) / "across"
    files = sorted(folder.iterdir())
    rows = netcarve.predict(finished.path, folder)
    assert [row["file"] for row in rows] == list(map(str, files))
    expected = [(row["class"], row["probability"]) for row in rows]
    floats = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    mixed = [str(files[0]), Image.fromarray(images[1, ..., 0]), images[2]]
    for pictures in (files, images, images[..., 0], list(images[..., 0]), floats.requires_grad_(), list(floats), mixed):
        assert answers(finished.predict(pictures)) == expected
    for picture in (files[0], images[0], images[0].repeat(3, 2), images[0] / 255):
        assert answers(finished.predict(picture)) == expected[:1]
    assert finished.predict(images[0])[0]["file"] is None
    assert finished.predict([]) == finished.predict(images[:0]) == []


@pytest.mark.parametrize(
    ("shape", "channels", "stack"),
    [
        ((3, 8, 9), 3, (1, 8, 9, 3)),
        ((3, 8, 9), 1, (3, 8, 9, 1)),
        ((5, 8, 9), 3, (5, 8, 9, 1)),
        ((8, 9, 6), 6, (1, 8, 9, 6)),
    ],
)
def test_the_models_channels_decide_what_three_axes_mean(shape, channels, stack):
    assert _as_stack(np.zeros(shape, np.uint8), channels, Tones()).shape == stack


@pytest.mark.parametrize(
    ("pictures", "message"),
    [
        (None, "not a NoneType"),
        (b"\xff\xd8", "not a bytes"),
        (torch.zeros(5), "A picture is"),
        (np.full((12, 12), -2.0), "Scale them"),
        (np.zeros((1, 1, 1, 12, 12)), "Reshape"),
        (np.zeros((1, 12, 12, 7)), "7 channels"),
    ],
)
def test_predict_refuses_what_is_no_picture(finished, pictures, message):
    with pytest.raises(netcarve.InputError, match=message):
        finished.predict(pictures)


def test_unreadable_files_raise_with_the_other_answers(finished):
    with pytest.raises(netcarve.UnreadablePictures, match=r"0\.png.*; and 2 more\. Check") as raised:
        finished.predict([shapes(1)[0], *(f"{number}.png" for number in range(12))])
    assert len(raised.value.rows) == 1


def test_a_run_outlives_a_change_of_folder_and_of_its_model(finished, shapes_npz, monkeypatch):
    run = netcarve.open_run(shutil.copytree(finished.path, "run"))
    run.model.train()
    monkeypatch.chdir("run")
    assert run.evaluate(shapes_npz) == finished.evaluate(shapes_npz) and run.model.training


def test_only_evaluate_loads_a_runs_own_task(finished, shapes_npz):
    Path("own.py").write_text(
        "from netcarve.tasks import Classification\n"
        "open('loaded', 'w').close()\n"
        "class Task(Classification):\n"
        "    def metrics(self, outputs, labels):\n"
        "        return super().metrics(outputs, labels) | {'own': 1}\n"
    )
    path = Path(shutil.copytree(finished.path, "run"), "settings.json")
    settings = json.loads(path.read_text())
    settings["request"]["task"] = f"{Path('own.py').absolute()}:Task"
    path.write_text(json.dumps(settings))
    run = netcarve.open_run("run")
    assert run.predict(shapes(1)[0]) and run.inspect() and not Path("loaded").exists()
    assert run.evaluate(shapes_npz)["own"] == 1


def test_inspect_takes_data_a_run_or_an_architecture(finished, shapes_npz):
    assert finished.inspect() == netcarve.inspect(finished.path) == {"kind": "run", "finished": True, **finished.result}
    assert netcarve.inspect(shapes(240))["counts"] == netcarve.inspect(shapes_npz)["counts"]
    assert netcarve.inspect(finished.architecture)["space"] == "elastic"
    assert netcarve.inspect(finished.path / "architecture.json")["macs"] == finished.macs


def test_a_notebook_shows_the_summary_as_text(finished):
    run = netcarve.open_run(finished.path)
    run.result["warnings"] = ["<b>\x1b[2J"]
    page, printed = run._repr_html_(), []
    run._repr_pretty_(SimpleNamespace(text=printed.append), False)
    assert f"{run.accuracy['test']:.1%} test" in page and "&lt;b&gt;\\x1b" in page and "<b>" not in page
    assert "Found and trained" in printed[0] and "Warning: <b>\\x1b[2J" in printed[0]
    assert isinstance(finished, netcarve.Run) and repr(run).startswith("Run(")


def test_benchmark_takes_a_path_and_a_class(capsys):
    Path("table.csv").write_text("arch,valid,test\n00,1,1\n01,2,2\n10,3,3\n11,4,4\n")
    facts = netcarve.benchmark(Path("table.csv"), searcher=netcarve.methods.Searcher, seeds=1, progress=False)
    assert facts["searchers"]["Searcher"]["regret"] == 0 and facts["table"] == "table.csv"
    assert not capsys.readouterr().out
