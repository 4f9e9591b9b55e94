"""ONNX, int8, predict.py, and the other points of a front."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from support import count_by_hooks, fresh_python, shapes, weights, write_folders, write_npz
from torch import nn

import netcarve
from netcarve import InputError, NetcarveError
from netcarve.data import pictures
from netcarve.data.decoding import Item
from netcarve.export import bundle, predict
from netcarve.export.targets.checking import write_checked
from netcarve.export.targets.int8 import quantise
from netcarve.export.targets.onnx import Onnx, _can_trace, to_onnx
from netcarve.job.supervisor import load_supernet
from netcarve.limits import Limits
from netcarve.models.catalogue import NAMED, SPACES
from netcarve.models.space import Shapes
from netcarve.space import LayerChoice
from netcarve.training.final import FinalTraining

SMALL = {"nb201": {"channels": 4, "cells": 1}, "macro": {"channels": 4}, "darts": {"channels": 3, "layers": 3}}


@pytest.fixture
def run(finished):
    return netcarve.open_run(shutil.copytree(finished.path, Path("copy").absolute()))


def scores(path, x):
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"pictures": x.numpy()})[0])


@pytest.fixture
def exporter(request, monkeypatch):
    """With the parameter "newer", PyTorch has removed its tracing exporter."""
    export = torch.onnx.export

    def newer_only(*args, dynamo=True, **kwargs):
        if not dynamo:
            raise TypeError("export() got an unexpected keyword argument 'dynamo'")
        return export(*args, **kwargs)

    if request.param == "newer":
        monkeypatch.setattr(torch.onnx, "export", newer_only)
    _can_trace.cache_clear()
    yield
    _can_trace.cache_clear()


@pytest.mark.parametrize(
    ("name", "exporter"), [*((name, "any") for name in SPACES), ("elastic", "newer")], indirect=["exporter"]
)
def test_every_space_exports_for_any_batch_and_quantises(name, exporter):
    space = SPACES[name](Shapes((3, 17, 20), 4), Limits(12_000_000 if name == "resnet" else 900_000), SMALL.get(name))
    given = {"darts": NAMED["AmoebaNet"], "nb201": SPACES["nb201"].info.from_code("340123")}
    network = space.network(space.adopt(given[name]) if name in given else space.baseline())
    x = torch.rand(7, 3, 17, 20)
    with torch.no_grad():
        for _ in range(20):  # so that the batch norms suit the pictures
            network.train()(x)
    bundle.export(Path("model"), network, [0.0] * 3, [1.0] * 3, list("abcd"), x[:2])
    model = bundle.load_model(Path("model"))
    write_checked(Path("model"), Onnx(), model, x[:2])
    assert str(Path(netcarve.__file__).parent).encode() not in Path("model/model.onnx").read_bytes()
    wanted = model(x).detach()
    torch.testing.assert_close(scores("model/model.onnx", x), wanted, rtol=1e-3, atol=1e-4)
    small = scores(quantise(Path("model/model.onnx").read_bytes(), [x]), x[:5])
    assert small.shape == (5, 4) and (small - wanted[:5]).abs().mean() < 0.5 * wanted.abs().mean()


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
def test_int8_folds_a_clipping_activation_into_its_convolution(activation):
    layers = nn.Conv2d(3, 8, 3), activation(), nn.Conv2d(8, 8, 3), activation()
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    content = quantise(to_onnx(network, (3, 8, 8)), [torch.rand(4, 3, 8, 8)])
    operators = {node.op_type for node in onnx.load_from_string(content).graph.node}
    assert "QuantizeLinear" in operators
    assert not operators & {"Relu", "Clip"}


def pooled(convolution):
    return nn.Sequential(convolution, nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(("groups", "side"), [(1, 24), (2, 24), (8, 24), (1, 1), (1, 3)])
def test_int8_keeps_the_mean_output_of_filters_whose_small_weights_all_round_to_zero(groups, side):
    convolution = nn.Conv2d(8, 8, 5, padding=2, groups=groups)
    with torch.no_grad():
        convolution.weight.fill_(0.007)  # under half a step, beside a largest weight of 1
        convolution.weight[:, 0, 2, 2] = 1
    network = pooled(convolution)
    x = (torch.rand(1, 8, side, side) * torch.linspace(0.2, 1, 8).view(8, 1, 1)).expand(2, -1, -1, -1).contiguous()
    found = scores(quantise(to_onnx(network, (8, side, side)), [x]), x)
    torch.testing.assert_close(found, network(x).detach(), rtol=0, atol=0.01)


def test_the_quantiser_stores_weights_on_the_grid_that_the_biases_are_corrected_for():
    content = quantise(to_onnx(pooled(nn.Conv2d(3, 4, 3)), (3, 8, 8)), [torch.rand(2, 3, 8, 8)])
    (weight,) = [tensor for tensor in onnx.load_from_string(content).graph.initializer if len(tensor.dims) == 4]
    assert np.abs(onnx.numpy_helper.to_array(weight)).max(axis=(1, 2, 3)).tolist() == [64] * 4


def test_one_wild_picture_does_not_set_the_ranges_of_int8():
    network = pooled(nn.Conv2d(1, 4, 1))
    x = torch.rand(64, 1, 1, 1)
    wild = x.clone()
    wild[0] = 100
    found = scores(quantise(to_onnx(network, (1, 1, 1)), [wild]), x)
    step_of_the_widest_range = 100 / 255 * network[0].weight.abs().mean()
    assert (found - network(x)).abs().mean() < step_of_the_widest_range / 10


@pytest.mark.parametrize("head", ["linear", "pooling", "convolution"])
def test_int8_does_not_clip_the_highest_scores(head):
    network = {
        "linear": nn.Sequential(nn.Flatten(), nn.Linear(16, 3)),
        "pooling": nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        "convolution": nn.Sequential(nn.Conv2d(1, 3, 4), nn.Flatten()),
    }[head]
    x = torch.rand(64, 1, 4, 4).round()
    found = scores(quantise(to_onnx(network, (1, 4, 4)), [x]), x)
    torch.testing.assert_close(found, network(x).detach(), rtol=0, atol=0.02)


def test_an_export_that_is_right_for_one_batch_size_alone_is_not_written():
    class BySize(nn.Module):
        def forward(self, x):
            return x.flatten(1) * len(x)

    with pytest.raises(NetcarveError, match="differ from PyTorch's"):
        write_checked(Path(), Onnx(), BySize(), torch.rand(2, 1, 2, 2))
    assert not Path("model.onnx").exists()


def test_a_network_with_no_onnx_form_still_ships(shapes_npz, quick):
    class Spectrum(nn.Module):
        def forward(self, x):
            return x.cummax(2)[0]

    space = nn.Sequential(Spectrum(), nn.Flatten(), LayerChoice([nn.Linear(144, 3)]))
    run = netcarve.train(shapes_npz, "default", space=space, **quick | {"epochs": 1})
    assert run.result["latency_runtime"] == "torch" and any("no model.onnx" in text for text in run.warnings)
    with pytest.raises(InputError, match="no ONNX form"):
        netcarve.export_run(run)


def test_predict_py_needs_no_torch_and_keeps_names_as_text(quick):
    names = ("=SUM(1,2)", "\x1b[2J\"'''", "猫\nimport os")
    images, labels = shapes(120, (15, 11), 3)
    run = netcarve.train(write_folders("data", images, labels, names), "default", **quick)
    stored = onnxruntime.InferenceSession(run.path / "model/model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(stored["classes"]) == run.classes and sorted(run.classes) == sorted(names)
    files = [next(Path("data", name).iterdir()) for name in names]
    bare = "import sys, runpy; sys.modules.update(dict.fromkeys(['torch', 'netcarve', 'onnx'])); "
    done = fresh_python(
        "-c",
        bare + "runpy.run_path(sys.argv.pop(1), run_name='__main__')",
        run.path / "model/predict.py",
        *files,
        "gone.png",
    )
    assert done.returncode == 2 and "gone.png cannot be read" in done.stderr and "Traceback" not in done.stderr
    assert "\x1b" not in done.stdout
    assert [line.rpartition(": ")[2].rpartition(" (")[0] for line in done.stdout.splitlines()] == [
        "=SUM(1,2)",
        "\\x1b[2J\"'''",
        "猫\\nimport os",
    ]
    assert min(predict.Classifier(run.path / "model/model.onnx").times_ms(0)) > 0


@pytest.mark.parametrize("resize", ["stretch", "pad", "crop"])
def test_predict_py_prepares_pictures_as_training_did(resize):
    random = np.random.default_rng(0)
    colours, turned = Image.fromarray(random.integers(0, 256, (90, 131, 4), np.uint8)), Image.Exif()
    turned[0x0112] = 6
    files = {
        "turned.jpg": (colours.convert("RGB"), {"exif": turned}),
        "turned.tif": (colours.convert("RGB"), {"exif": turned}),
        "cmyk.jpg": (colours.convert("CMYK"), {}),
        "alpha.png": (colours, {}),
        "palette.png": (colours.quantize(), {}),
        "opaque.gif": (colours.convert("RGB").quantize(), {}),
        "keyed.gif": (colours.convert("RGB").quantize(8), {"transparency": 2}),
        "deep.png": (Image.fromarray(random.integers(0, 65536, (20, 30), np.uint16)), {}),
    }
    for name, (image, options) in files.items():
        image.save(name, **options)
        for shape in ((3, 12, 16), (1, 9, 9)):
            wanted = pictures.read(Item(name, ""), shape, resize).transpose(2, 0, 1) / np.float32(255)
            assert np.array_equal(predict.prepare(name, shape, resize), wanted), name


def test_int8_reports_its_own_accuracy_and_size(run, shapes_npz):
    netcarve.export_run(run, int8=True)
    facts, file = json.loads((run.path / "model/model.json").read_text())["int8"], run.path / "model/model.int8.onnx"
    assert facts["bytes"] == file.stat().st_size and facts["latency_ms"] > 0
    assert facts["float_accuracy"] == run.accuracy["test"] and facts["accuracy"] > 0.8
    images, labels = shapes(60, seed=3)
    answers = scores(file, torch.from_numpy(images).permute(0, 3, 1, 2) / 255).argmax(1).numpy()
    assert (answers == labels).mean() > 0.8 and b"QuantizeLinear" in file.read_bytes()
    with pytest.raises(InputError, match="not the data"):
        netcarve.export_run(run, int8=True, data=write_npz("other.npz", images, labels))


def test_the_front_spans_costs_and_marks_its_estimates(finished):
    macs, scores_, estimates = (
        [point[key] for point in finished.front] for key in ("macs", "score", "estimated_accuracy")
    )
    assert macs == sorted(macs) and scores_ == sorted(scores_) and estimates == sorted(estimates)
    assert macs[0] < macs[-1] / 3 and macs[-1] == finished.macs and finished.front[-1]["picked"]
    assert estimates[-1] == pytest.approx(finished.accuracy["validation"], abs=1e-4)


def test_another_point_is_finished_from_the_supernet_and_resumes(run, broken_up, monkeypatch):
    point, before, starts, finish = run.front[1], weights(run.path), [], FinalTraining.run

    def noting(self):
        starts.append(self.trainer.model.stem.conv.weight.detach().clone())
        return finish(self)

    monkeypatch.setattr(FinalTraining, "run", noting)
    other = netcarve.export_run(run, pick=point["id"], progress=False)
    assert other.path == run.path / "picks" / str(point["id"]) and weights(run.path) == before
    assert count_by_hooks(other.model, (1, 12, 12)) == (point["params"], point["macs"]) and other.accuracy["test"] > 0.8
    assert torch.equal(starts[0], load_supernet(run.path)["model"]["stem.conv.full.weight"][: len(starts[0])])
    assert (other.path / "model/model.onnx").exists() and '"candidate"' not in (other.path / "events.jsonl").read_text()
    unbroken = weights(other.path)
    shutil.rmtree(other.path)
    assert weights(broken_up(40, netcarve.export_run, run, pick=point["id"], progress=False)[0].path) == unbroken

    assert netcarve.export_run(run, pick=run.front[-1]["id"]).path == run.path
    with pytest.raises(InputError, match="not the data"):
        netcarve.export_run(run, pick=run.front[0]["id"], data=shapes(90, seed=1), progress=False)
    with pytest.raises(InputError, match="has no point 999"):
        netcarve.export_run(run, pick=999)
    (run.path / "checkpoints/supernet.pt").unlink()
    with pytest.raises(InputError, match="cannot be read"):
        netcarve.export_run(run, pick=run.front[0]["id"], progress=False)
