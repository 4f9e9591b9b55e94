"""Write the small run folders that tests/release opens and resumes. Run it with a release's source:

    PYTHONPATH=CHECKOUT/src python scripts/record_release_runs.py fee178d [FAMILY...]

Each family of runs has a finished folder, and folders of the same command that were cut short. They are packed into
tests/release/fee178d/FAMILY.tar.xz, beside inputs.tar.xz. The runs are cut short through the internals of fee178d.
"""

import io
import itertools
import math
import os
import pickle
import shutil
import signal
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import save_file
from typer.testing import CliRunner

import netcarve
from netcarve.cli.commands import app
from netcarve.job.supervisor import RunSupervisor
from netcarve.models.resnet import weights

TESTS = Path(__file__).resolve().parent.parent / "tests" / "release"
PLACEHOLDER = "/neutral"  # stands for the folder in which the runs were made
SHAPES = "inputs/shapes.npz --device cpu"
PAPER = "--tmp_data_dir inputs/cifar --device cpu --init_channels 2 --layers 3 --batch_size 4 --cutout"
OWN = "--space inputs/user_code.py:build"

# Each family's command, and where it is cut short: at which of a phase's pauses, counted from 1.
FAMILIES = {
    "carve": (
        f"search {SHAPES} --max-macs 20k --epochs 10",
        {"supernet": 2, "search": 3, "finish": 20},
    ),
    "spos": (
        f"search {SHAPES} {OWN} --method spos --epochs 3 --set evaluations=8",
        {"supernet": 3, "search": 3, "train": 3},
    ),
    "pdarts": (
        f"search {SHAPES} --method pdarts --max-macs 40k --epochs 5 --set channels=2 --set layers=3 --set nodes=1"
        " --set add_layers=0,0,1 --set arch_rate=0.02",
        {"supernet": 6, "train": 4},
    ),
    "synflow": (
        f"search {SHAPES} --method synflow --max-macs 30k --epochs 1 --set evaluations=6",
        {"search": 3, "train": 2},
    ),
    "transfer": (
        "search inputs/photos.npz --device cpu --pretrained inputs/resnet.safetensors --epochs 4 --max-macs 10M"
        " --max-params 25k",
        {"search": 1, "finish": 2},
    ),
    "own": (
        f"search {SHAPES} {OWN} --method inputs/user_code.py:TakingTurns --epochs 4 --set evaluations=6",
        {"supernet": 2},
    ),
    "macro": (f"search {SHAPES} --space macro --epochs 1 --set channels=1 --set evaluations=4 --set share=1", {}),
    "train": (f"train {SHAPES} --arch default --max-macs 20k --epochs 2", {"train": 4}),
    "paper_search": (
        f"pdarts search {PAPER} --epochs 2 --warmup_epochs 1 --add_layers 0 --add_layers 0 --train_portion 0.5",
        {"supernet": 5},
    ),
    "paper_train": (f"pdarts train {PAPER} --epochs 2 --arch DARTS_V2", {"train": 3}),
}
VERIFIED = ("carve", "spos", "pdarts", "synflow", "transfer")


def write_inputs(folder):
    rng = np.random.default_rng(0)
    (folder / "cifar/cifar-10-batches-py").mkdir(parents=True)
    shutil.copy(TESTS / "user_code.py", folder)

    labels = np.arange(90) % 3
    shapes = 20 * rng.integers(0, 4, (90, 8, 8, 1), np.uint8)
    for image, label in zip(shapes, labels):
        y, x = rng.integers(5, size=2)
        image[[np.s_[y, :], np.s_[:, x], np.s_[y : y + 4, x : x + 4]][label]] = 255
    np.savez(folder / "shapes.npz", x=shapes, y=labels)

    colours = rng.integers(0, 150, (30, 4, 4, 3)) + 100 * np.eye(3)[labels[:30], None, None]
    photos = [Image.fromarray(small.astype(np.uint8)).resize((12, 12)) for small in colours]
    np.savez(folder / "photos.npz", x=np.stack(photos), y=labels[:30])

    for name in ("data_batch_1", "test_batch"):
        pixels = rng.integers(0, 256, (8, 3, 8, 8), np.uint8).repeat(4, 2).repeat(4, 3).reshape(8, -1)
        table = {b"data": pixels, b"labels": [0, 1] * 4}
        (folder / "cifar/cifar-10-batches-py" / name).write_bytes(pickle.dumps(table, 2))

    resnet = {"block": "basic", "resolution": 224, "stages": 4}
    for stage in (1, 2, 3, 4):
        resnet |= {f"stage{stage}.depth": 1, f"stage{stage}.width": 4}
    tensors = {}
    for name, shape in weights._shapes(resnet).items():
        signs = rng.choice([-1, 1], shape)  # two values to a tensor, so that it packs small
        if len(shape) == 4:
            values = signs * math.sqrt(2 / math.prod(shape[1:]))
        elif name.endswith(("weight", "var")):
            values = 1 + signs / 4
        else:
            values = signs / 8
        tensors[name] = values.astype(np.float32)
    save_file(tensors, folder / "resnet.safetensors")


def run(command, out, exit_code=0):
    done = CliRunner().invoke(app, [*command.split(), "--out", out], catch_exceptions=False)
    assert done.exit_code == exit_code, f"{out}: {done.output}"


def cut_short(command, out, phase, count):
    pause = RunSupervisor.pause
    pauses = itertools.count(1)

    def press_ctrl_c(supervisor):
        if supervisor.method.phase == phase and next(pauses) == count:
            signal.raise_signal(signal.SIGINT)
        pause(supervisor)

    with mock.patch.object(RunSupervisor, "pause", press_ctrl_c):
        run(command, out, exit_code=130)


def record_verification(family):
    """Keep what `verify` makes of the finished run, which shows how the release reads its supernet."""
    copy = shutil.copytree(f"{family}-finished", "copy")
    netcarve.verify_run(copy, epochs=1, networks=3, device="cpu", progress=False)
    Path(f"{family}-verified").mkdir()
    shutil.copy(Path(copy, "verify.json"), f"{family}-verified")
    shutil.rmtree(copy)


def prune(folder):
    """Delete what netcarve can write again or does not read, to keep the archive small."""
    checkpoints = sorted(folder.glob("checkpoints/checkpoint-*.pt"))
    unused = checkpoints if (folder / "result.json").exists() else checkpoints[:-1]
    for path in [*unused, folder / ".lock", folder / "report.html", folder / "model/model.onnx"]:
        with suppress(FileNotFoundError):
            path.unlink()


def pack(root, pattern, archive):
    """Pack the files without this machine's paths, owners and times."""
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for path in sorted(root.glob(f"{pattern}/**/*")):
            if path.is_dir() or path.suffix == ".pyc" or path.name == "user_code.py":
                continue
            content = path.read_bytes()
            if path.suffix in (".json", ".jsonl", ".txt"):
                content = content.replace(bytes(root), PLACEHOLDER.encode())
            assert bytes(root) not in content, path
            member = tarfile.TarInfo(path.relative_to(root).as_posix())
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def main(release, *families):
    torch.set_num_threads(1)
    destination = TESTS / release
    destination.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        root = Path.cwd()
        write_inputs(root / "inputs")
        pack(root, "inputs", destination / "inputs.tar.xz")
        for family in families or FAMILIES:
            command, cuts = FAMILIES[family]
            run(command, f"{family}-finished")
            for phase, count in cuts.items():
                cut_short(command, f"{family}-{phase}", phase, count)
            if family in VERIFIED:
                record_verification(family)
            for folder in root.glob(f"{family}-*"):
                prune(folder)
            pack(root, f"{family}-*", destination / f"{family}.tar.xz")
            print(f"Packed {family}.", flush=True)
        os.chdir(TESTS)


if __name__ == "__main__":
    main(*sys.argv[1:])
