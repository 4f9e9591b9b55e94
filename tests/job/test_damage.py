"""Stored files that were damaged are refused, and never turned into answers."""

import hashlib
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import set_field
from torch import nn

import netcarve
from netcarve import InputError, storage
from netcarve.engine.checkpoints import save_state
from netcarve.export import program
from netcarve.job.supervisor import load_kept
from netcarve.storage.schemas import MEASUREMENT

PICTURE = np.zeros((12, 12), np.uint8)
WEIGHTS = Path("run/model/model.safetensors")
DESCRIPTION = Path("run/model/model.json")


def flip_a_bit(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def test_model_json_holds_the_checksums_of_the_weights_and_the_exports(run):
    description = json.loads(DESCRIPTION.read_text())
    assert description["weights_sha256"] == hashlib.sha256(WEIGHTS.read_bytes()).hexdigest()
    assert description["onnx"]["sha256"] == hashlib.sha256(Path("run/model/model.onnx").read_bytes()).hexdigest()


def test_one_flipped_bit_in_the_weights_is_refused(run, shapes_npz):
    flip_a_bit(WEIGHTS, -4)
    for command, *arguments in ((netcarve.predict, PICTURE), (netcarve.evaluate, shapes_npz), (netcarve.export_run,)):
        with pytest.raises(InputError, match=r"model\.safetensors .* checksum .* Restore it"):
            command(run, *arguments)


def test_a_model_onnx_whose_answers_count_is_checked(run):
    set_field(DESCRIPTION, ["onnx", "precision"], "int8")
    flip_a_bit(Path("run/model/model.onnx"), 3000)
    for command, *arguments in ((netcarve.predict, PICTURE), (netcarve.export_run,)):
        with pytest.raises(InputError, match=r"model\.onnx .* checksum"):
            command(run, *arguments)


@pytest.mark.parametrize(
    ("value", "message"),
    [(math.nan, "tensor .* not finite"), (math.inf, "tensor"), (3e38, "scores that are not finite")],
)
def test_weights_without_a_checksum_must_give_finite_scores(value, message, run, shapes_npz):
    set_field(DESCRIPTION, ["weights_sha256"], None)
    assert netcarve.predict(run, PICTURE)
    tensors = load_file(WEIGHTS)
    save_file({name: torch.full_like(x, value) if x.ndim == 4 else x.clone() for name, x in tensors.items()}, "new")
    Path("new").replace(WEIGHTS)
    for command, data in ((netcarve.predict, PICTURE), (netcarve.evaluate, shapes_npz)):
        with pytest.raises(InputError, match=message):
            command(run, data)


def test_a_program_without_a_stored_checksum_is_checked_by_those_of_its_archive():
    layer = nn.Linear(4, 4)
    path = Path("model.pt2")
    path.write_bytes(program.record(layer, torch.zeros(2, 4)))
    flip_a_bit(path, path.read_bytes().index(layer.weight.detach().numpy().tobytes()))
    with pytest.raises(InputError, match="checksum"):
        program.Program(path)


def test_a_kept_state_with_nan_is_refused():
    save_state(Path("start.pt"), {"weights": {"a": torch.tensor([1, math.nan])}})
    with pytest.raises(InputError, match=r"start\.pt, cannot be read: it is damaged"):
        load_kept(Path("start.pt"), "The start")


def test_a_changed_digit_in_a_cached_measurement_is_noticed():
    path = Path("cached.json")
    storage.write(path, MEASUREMENT, {"ms": 1.5})
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert storage.read(path, MEASUREMENT)["ms"] == 1.5
    set_field(path, ["ms"], 1.6)
    with pytest.raises(InputError, match="checksum"):
        storage.read(path, MEASUREMENT)


@pytest.mark.parametrize("value", [math.nan, math.inf, 10**400, -1, True])
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("result.json", ["macs"]),
        ("result.json", ["accuracy", "test"]),
        ("settings.json", ["recipe", "batch_size"]),
        ("settings.json", ["data", "std", 0]),
        ("model/model.json", ["input_shape", 1]),
    ],
)
def test_a_number_out_of_range_is_refused_by_its_place(name, keys, value, run):
    set_field(Path(run, name), keys, value)
    with pytest.raises(InputError, match=rf"{name} is damaged .*\$\.{keys[0]}"):
        netcarve.predict(run, PICTURE)


@pytest.mark.parametrize("classes", [-1, 0, 2.5, True, 10**12, "ten"])
def test_an_architectures_class_count_must_be_a_count(classes, run):
    set_field("run/architecture.json", ["classes"], classes)
    with pytest.raises(InputError, match=r"architecture\.json is damaged .*\$\.classes"):
        netcarve.inspect("run/architecture.json")
