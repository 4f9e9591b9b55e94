"""Tags and numbers through whole runs, and through every command that uses a model."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from support import photos, python, write_resnet

import netcarve
from netcarve import InputError
from netcarve.display import answers

TAGS = ("<bar>", "=block")


def pictures(count, seed):
    """Noise that may have a bar and may have a block, and its brightness."""
    rng = np.random.default_rng(seed)
    tags, brightness = rng.random((count, 2)) < 0.5, rng.integers(0, 100, count)
    images = (rng.integers(0, 40, (count, 12, 12)) + brightness[:, None, None]).astype(np.uint8)
    images[tags[:, 0], 1], images[tags[:, 1], 6:10, 4:8] = 255, 255
    return images, tags, 5000 + 10 * brightness


def write(folder, count, seed):
    folder.mkdir()
    lines = ["file,tags,weight"]
    for number, (image, tags, weight) in enumerate(zip(*pictures(count, seed))):
        Image.fromarray(image).save(folder / f"{number:03}.png")
        lines.append(f"{number:03}.png,{'|'.join(np.compress(tags, TAGS))},{weight}")
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory, quick):
    root = tmp_path_factory.mktemp("targets")
    write(root / "new", 100, seed=1)
    for task in ("multilabel", "regression"):
        data = root / "data" if (root / "data").exists() else write(root / "data", 240, seed=0)
        netcarve.search(data, task=task, out=root / task, **quick | {"epochs": 10})
    return root


def by_script(run, folder, *flags):
    return json.loads(python(run.path / "model" / "predict.py", folder, "--json", *flags).stdout)


def test_tags_from_a_table_to_the_shipped_script(root, capsys):
    run = netcarve.open_run(shutil.copytree(root / "multilabel", "run"))
    _, tags, _ = pictures(100, seed=1)
    rows = run.predict(root / "new")
    right = np.mean([set(row["labels"]) == set(np.compress(own, TAGS)) for row, own in zip(rows, tags)])
    facts = run.evaluate(root / "new")
    assert facts["accuracy"] == right > 0.9 and facts["mean_average_precision"] > 0.95
    assert [row["labels"] for row in by_script(run, root / "new")] == [row["labels"] for row in rows]
    assert "mAP" in "".join(answers.evaluation(facts)) and "mAP" in run._summary()
    answers.show_csv(rows[:1])
    assert capsys.readouterr().out.startswith("file,labels,<bar>,'=block\n")
    page = (run.path / "report.html").read_text()
    assert "Weakest tags" in page and "<bar>" not in page
    rules = netcarve.calibrate(run, recall=dict.fromkeys(TAGS, 0.8), held_out=root / "new", progress=False)["recall"]
    assert (
        list(rules) == list(TAGS) and run.evaluate(root / "new")["rules"]["recall"]["<bar>"] == rules["<bar>"]["with"]
    )


def test_numbers_come_out_in_their_own_units_also_in_int8(root):
    run = netcarve.open_run(shutil.copytree(root / "regression", "run"))
    images, _, weights = pictures(100, seed=1)
    values = np.array([row["values"]["weight"] for row in run.predict(root / "new")])
    facts = run.evaluate(root / "new")
    assert facts["mae"] == pytest.approx(np.abs(values - weights).mean(), abs=0.01) and facts["r2"] > 0.8
    assert run.result["r2"]["validation"] > 0.5 and "Answers against labels" in (run.path / "report.html").read_text()
    session = onnxruntime.InferenceSession(run.path / "model" / "model.onnx")
    assert session.run(None, {"pictures": images[:, None] / np.float32(255)})[0][:, 0] == pytest.approx(values, abs=0.1)
    netcarve.export_run(run, int8=True, progress=False)
    quantised = np.array([row["values"]["weight"] for row in by_script(run, root / "new", "--int8")])
    assert np.abs(quantised - values).mean() < 0.2 * weights.std()
    for call in (lambda: run.predict(images, top=2), lambda: netcarve.calibrate(run)):
        with pytest.raises(InputError, match="gives numbers"):
            call()


@pytest.mark.parametrize(("task", "wrong"), [("multilabel", "007.png,{},5000"), ("regression", "007.png,,9000")])
def test_a_wrong_label_is_found_after_an_update_and_the_runs_are_compared(root, task, wrong):
    table = shutil.copytree(root / "data", "data") / Path("labels.csv")
    lines = table.read_text().splitlines()
    lines[8] = wrong.format("|".join(np.compress(~pictures(240, seed=0)[1][7], TAGS)))
    table.write_text("\n".join(lines))
    run = netcarve.update(root / task, "data", out="run", progress=False)
    assert "007.png" in [Path(row["file"]).name for row in run.inspect(suspects=True)["suspects"][:3]]
    facts = netcarve.compare(root / task, run, progress=False)
    assert facts["samples"] == run.result["samples"]["test"]
    assert facts["runs"][1][facts["metric"]] == pytest.approx(run.result[facts["metric"]]["test"], rel=1e-4)


@pytest.mark.parametrize("task", ["multilabel", "regression"])
@pytest.mark.parametrize("method", ["sandwich", "enas", "darts", "auto", "transfer"])
def test_other_methods_serve_them(task, method, method_alone):
    images, labels = photos(48)
    targets = np.stack([labels == 0, labels > 0, labels == 2], 1) * (1 if task == "multilabel" else 100)
    flags = {"pretrained": write_resnet("resnet.safetensors")} if method in ("auto", "transfer") else {"image_size": 8}
    if method == "darts":
        flags |= {"options": {"channels": 4, "layers": 3, "nodes": 1}, "space": "darts"}
    elif "image_size" in flags:
        flags |= {"space": "elastic", "max_macs": "100k", "options": {"evaluations": 3} if method == "sandwich" else {}}
    run = netcarve.search((images, targets), task=task, method=method, epochs=3, device="cpu", progress=False, **flags)
    assert run.result["task"] == task and run.classes == ["0", "1", "2"]
    assert run.evaluate((images, targets))["accuracy"] == pytest.approx(run.accuracy["test"], abs=1e-4)


@pytest.mark.parametrize(
    "flags", [{"space": "capsnet"}, {"teacher": "resnet18"}, {"metric": "balanced"}, {"unlabelled": "new"}]
)
def test_what_needs_classes_says_so_before_the_data_is_read(root, flags):
    shutil.copytree(root / "new", "new")
    with pytest.raises(InputError, match="needs one class for each picture"):
        netcarve.search(object(), task="regression", **flags)


def test_a_corrected_column_is_what_both_runs_are_measured_by(root):
    table = shutil.copytree(root / "data", "data") / Path("labels.csv")
    header, first, *rows = table.read_text().splitlines()
    table.write_text("\n".join([f"{header},fixed", f"{first},", *(f"{row},{int(row[-4:]) + 400}" for row in rows)]))
    before = netcarve.train("data", "default", task="regression", label="weight", epochs=8, max_macs="100k", out="a")
    after = netcarve.update(before, "data", label="fixed", epochs=6, out="b")
    old, new = netcarve.compare(before, after)["runs"]
    assert old["mae"] == pytest.approx(400, abs=100) and new["verdict"] == "better"
    with pytest.raises(InputError, match="not the model's"):
        netcarve.update(before, "data", label="weight,fixed")
