"""Runs for phones and microcontrollers, and the formats that ship to them."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support import abridge, shapes, write_npz

import netcarve
from netcarve import InputError
from netcarve.job import device_files, resources
from netcarve.job.folder import RunFolder
from netcarve.job.reopening import own_data
from netcarve.job.settings import Settings
from netcarve.limits import Footprint, footprint

micro_runtime = pytest.importorskip("tflite_micro").runtime
NAMES = ['say "??/" */ \\', "caf\u00e9\n1", "%s"]
LIMITS = {"max_ram": "12KB", "max_flash": "16KB"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Its training pictures, and a test split of its own."""
    folder = tmp_path_factory.mktemp("data")
    pixels, labels = shapes(360)
    names = np.array(NAMES)[labels % 3]
    np.savez(folder / "d.npz", x_train=pixels[:270], y_train=names[:270], x_test=pixels[270:], y_test=names[270:])
    return folder / "d.npz"


@pytest.fixture(scope="module")
def micro(data, quick, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        abridge(patch)
        return netcarve.search(data, out=tmp_path_factory.mktemp("runs") / "micro", target="micro", **LIMITS, **quick)


def about(run):
    return json.loads((run.path / "model" / "model.json").read_text())


def test_a_micro_run_fits_the_real_interpreter_and_reports_that_files_accuracy(micro, data):
    content = (micro.path / "model" / "model.tflite").read_bytes()
    assert len(content) == micro.result["flash_bytes"] <= 16_000 and micro.result["ram_bytes"] <= 12_000
    interpreter = micro_runtime.Interpreter.from_bytes(content, arena_size=micro.result["ram_bytes"])
    stored = np.load(data)
    right = []
    for pixels, name in zip(stored["x_test"], stored["y_test"]):
        x = prepared(pixels, about(micro)["litert"]["input"]["shape"])
        interpreter.set_input((x.astype(int) - 128).astype(np.int8), 0)
        interpreter.invoke()
        right.append(micro.classes[interpreter.get_output(0).argmax()] == name)
    assert np.mean(right) == pytest.approx(micro.accuracy["test"], abs=0.025) and np.mean(right) > 0.5
    assert micro.evaluate(data, progress=False)["accuracy"] == pytest.approx(micro.accuracy["test"], abs=1e-4)
    assert any(reason.startswith("It takes") for reason in micro.result["selection"]["reasons"])


def prepared(pixels, shape):
    from PIL import Image

    _, height, width, channels = shape
    image = Image.fromarray(pixels.squeeze()).convert("L" if channels == 1 else "RGB")
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)


def places_of_splits(run):
    folder = RunFolder(run.path)
    data = own_data(folder, Settings.load(folder.settings), None, resources.choose_runtime("cpu", True))
    return [split.places.tolist() for split in (data.train, data.validation, data.test)]


def test_a_tight_arena_lowers_the_input_and_a_broken_run_ends_as_a_whole_one(quick, broken_up):
    pixels, labels = shapes(120)
    large = np.repeat(
        np.repeat(np.broadcast_to(pixels.reshape(*pixels.shape[:3], -1), (*pixels.shape[:3], 3)), 4, 1), 4, 2
    )
    path = write_npz(Path("large.npz"), large, labels)
    options = quick | {"epochs": 2, "max_ram": "7KB", "pretrained": "none"}
    whole = netcarve.search(path, out="whole", **options)
    _, height, width, channels = about(whole)["litert"]["input"]["shape"]
    assert about(whole)["input_shape"] == [channels, height, width] and height < large.shape[1]
    as_it_was = netcarve.search(path, out="as it was", **quick | {"epochs": 1})
    assert places_of_splits(whole) == places_of_splits(as_it_was)
    resumed, phases = broken_up(7, netcarve.search, path, out="broken", resume="auto", **options)
    assert phases and about(resumed)["litert"]["sha256"] == about(whole)["litert"]["sha256"]


def test_a_winner_that_measures_too_large_does_not_train(data, quick, monkeypatch):
    real = footprint._predict
    monkeypatch.setattr(footprint, "_predict", lambda blocks: Footprint(*(0.7 * size for size in real(blocks))))
    run = netcarve.search(data, out="run", method="carve", **LIMITS, **quick | {"epochs": 3})
    assert run.result["ram_bytes"] <= 12_000 and run.result["flash_bytes"] <= 16_000


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_the_c_source_compiles_to_the_files_bytes_and_its_class_names(micro):
    run = netcarve.open_run(shutil.copytree(micro.path, "run"))
    netcarve.export_run(run, format="c", progress=False)
    Path("main.c").write_text(
        '#include <stdio.h>\n#include "model_data.h"\nint main(void) { printf("%d|", MODEL_ARENA_BYTES);'
        'for (int i = 0; i < MODEL_OUTPUTS; i++) printf("%s|", model_labels[i]);'
        "fwrite(model_data, 1, MODEL_BYTES, stdout); }"
    )
    source = ["main.c", "run/model/c/model_data.c", "-Irun/model/c"]
    subprocess.run(["gcc", "-std=c11", "-Wall", "-Werror", "-pedantic", *source, "-o", "main"], check=True)
    words = "".join(f"{word}|" for word in (micro.result["ram_bytes"], *micro.classes))
    assert subprocess.check_output("./main") == words.encode() + (micro.path / "model" / "model.tflite").read_bytes()
    assert sorted(micro.classes) == sorted(NAMES)
    assert len(Path("run/model/labels.txt").read_text().splitlines()) == 3

    netcarve.calibrate(run, recall={micro.classes[2]: 0.5}, progress=False)
    assert "if (results[2] >= " in Path("run/model/c/example.cpp").read_text()


def test_any_run_exports_in_floats_without_its_data_and_in_int8_with_it(finished, monkeypatch):
    monkeypatch.setattr(device_files, "_MOST_STEPS", 30)
    run = netcarve.open_run(shutil.copytree(finished.path, "run"))
    netcarve.export_run(run, format="litert", int8=True, progress=False)
    entry = about(run)["litert"]
    assert entry["accuracy"] >= entry["float_accuracy"] - 0.03 and not Path("run/model/model.int8.onnx").exists()
    tensors = Interpreter("run/model/model.tflite").get_tensor_details()
    assert {tensor["dtype"] for tensor in tensors} == {np.int8, np.int32}

    settings = json.loads(Path("run/settings.json").read_text())
    settings["request"]["data"] = str(Path("gone.npz").absolute())
    Path("run/settings.json").write_text(json.dumps(settings))
    netcarve.export_run(run, format="litert", progress=False)
    assert about(run)["litert"]["input"]["type"] == "float32" and "accuracy" not in about(run)["litert"]
    with pytest.raises(InputError, match="is not at"):
        netcarve.export_run(run, format="c", progress=False)


def test_a_layer_that_the_target_lacks_is_refused_before_the_search(data, quick):
    Path("space.py").write_text(
        "from torch import nn\nfrom netcarve.space import LayerChoice\n"
        "def build(input_shape, classes):\n"
        "    curve = LayerChoice({'relu': nn.ReLU(), 'mish': nn.Mish()}, 'curve')\n"
        "    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, classes)]\n"
        "    return nn.Sequential(nn.Conv2d(input_shape[0], 4, 3), curve, *head)\n"
    )
    with pytest.raises(InputError, match=r"no operation for mish, which the layer 1 \(Mish\) uses"):
        netcarve.search(data, out="run", space="space.py", target="litert", **quick)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"target": "phone"}, "must be litert or micro"),
        ({"target": "micro"}, "needs the device's limits"),
        ({"target": "litert", "max_ram": "1MB"}, "are for --target micro"),
        ({"target": "litert", "runtime": "torch"}, "is measured in LiteRT"),
        ({"max_ram": "1MB", "max_latency": "1ms"}, "cannot be measured here"),
        ({"max_flash": "1MB", "int8": False}, "is in int8"),
        ({"max_ram": "1KB"}, r"No network fits within .*1kB of RAM.* needs about [\d.]+kB of RAM"),
    ],
)
def test_flags_that_cannot_hold_are_refused(data, quick, flags, message):
    with pytest.raises(InputError, match=message):
        netcarve.search(data, out="run", **quick, **flags)
    assert not Path("run").exists()
