"""Whole runs of the DARTS methods, and the commands with the P-DARTS authors' flags."""

import json
import os
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import context_for, count_by_hooks, fresh_python, weights, write_cifar_python
from torch import nn
from typer.testing import CliRunner

import netcarve
from netcarve import InputError
from netcarve.cli.commands import app
from netcarve.data.augmentation import Augmentation
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source
from netcarve.models import genotype
from netcarve.space import Conv2d, InputChoice, LayerChoice, Repeat, ValueChoice, Zero

CELLS = {"channels": 4, "layers": 3, "nodes": 2}
SMALL = "--init_channels 2 --layers 3 --batch_size 6 --device cpu --tmp_data_dir data"


def cli(line):
    done = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    if done.exit_code == 130:
        raise KeyboardInterrupt
    assert done.exit_code == 0, done.output
    return done.output


def events(folder, kind):
    found = map(json.loads, Path(folder, "events.jsonl").read_text().splitlines())
    return [event for event in found if event["event"] == kind]


@pytest.mark.parametrize(
    ("method", "more"), [("darts", {"order": 2}), ("pcdarts", {}), ("pdarts", {"add_layers": [0, 1, 2]})]
)
@pytest.mark.usefixtures("method_alone")
def test_a_search_of_cells_ends_in_a_model_within_the_limit(method, more, shapes_npz, quick):
    run = netcarve.search(shapes_npz, method=method, options=CELLS | more | {"share": 0.1}, **quick | {"epochs": 5})
    assert count_by_hooks(run.model, (1, 12, 12)) == (run.params, run.macs) and 100_000 < run.macs <= 300_000
    assert run.accuracy["test"] > 0.8 and genotype(run.path) == genotype(run.result["genotype"])


class Planted(nn.Module):
    """Only one candidate of each choice lets the picture through."""

    def __init__(self, input_shape, classes, layers=1):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(input_shape[0], 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        blank = lambda: nn.Sequential(nn.Dropout(1.0), nn.Threshold(1e9, 0.0))  # noqa: E731
        conv = lambda: nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())  # noqa: E731
        self.body = nn.Sequential(
            *(LayerChoice({"none": Zero(), "a": blank(), "conv": conv(), "b": blank()}, "op") for _ in range(layers))
        )
        self.source, self.extra = InputChoice(3, label="source"), Repeat(nn.ReLU(), [0, 1])
        self.head = nn.Linear(8, classes)

    def forward(self, x):
        x = self.extra(self.body(self.stem(x)))
        return self.head(self.source([x * 0, x, x * 0]).amax((2, 3)))


@pytest.mark.parametrize("method", ["darts", "pcdarts", "pdarts"])
@pytest.mark.usefixtures("method_alone")
def test_a_planted_operation_is_found_in_a_users_space_and_resume_is_exact(method, shapes_npz, quick, broken_up):
    options = {"arch_rate": 0.02, "rate": 0.1} | ({"add_layers": [0, 1, 2]} if method == "pdarts" else {})
    arguments = quick | {"method": method, "space": Planted, "options": options, "epochs": 8, "max_macs": None}
    run = netcarve.search(shapes_npz, **arguments)
    assert (run.architecture["op"], run.architecture["source"]) == ("conv", (1,)) and run.accuracy["test"] > 0.9
    if method == "pdarts":
        assert [(e["options"]["layers"], e["candidates"]) for e in events(run.path, "stage")] == [
            (1, 4),
            (2, 3),
            (3, 3),
        ]
    again, phases = broken_up(18, netcarve.search, shapes_npz, out="again", resume="auto", **arguments)
    assert weights(again.path) == weights(run.path) and set(phases) == {"supernet", "train"}


def test_an_unsuitable_space_is_refused_with_the_reason(shapes_npz, quick):
    wide = nn.Sequential(Conv2d(1, 3, ValueChoice([3, 5], "kernel")), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    for options, message in [
        ({"space": wide, "method": "darts"}, "'kernel' is a choice of a value"),
        ({"space": "darts", "method": "carve"}, "searches no other"),
        ({"method": "darts", "max_macs": 100}, "the least has"),
        ({"method": "darts", "options": {"oder": 2}}, "no option 'oder'.*order"),
        ({"method": "darts", "options": {"order": "two"}}, "must be a whole number"),
        ({"method": "darts", "options": {"operations": ["sep_conv_4x4"]}}, "no operation"),
        ({"method": "pcdarts", "options": {"channels": 6}}, "multiple of 4"),
        ({"method": "pdarts", "options": CELLS | {"keep": [8, 3, 5]}}, "cannot keep"),
    ]:
        with pytest.raises(InputError, match=message):
            netcarve.search(shapes_npz, out="run", **quick | options)
    assert not Path("run").exists()


def test_a_published_cell_is_inspected_and_trained_within_a_limit(shapes_npz, quick):
    shown = cli("inspect PDARTS")
    assert "s2 = skip_connect(s0) + dil_conv_3x3(s1)" in shown and "532,174,464 MACs, 3,433,798 parameters" in shown
    run = netcarve.train(shapes_npz, "darts_v2", **quick | {"epochs": 1})
    assert genotype(run.path) == genotype("DARTS_V2") and run.macs <= 300_000
    assert json.loads(cli(f"inspect {run.path}/architecture.json --json"))["macs"] == run.macs


@pytest.mark.usefixtures("method_alone")
def test_the_authors_search_logs_its_facts_and_resumes_within_and_between_stages(broken_up):
    write_cifar_python("data", 12)
    line = (
        f"pdarts search {SMALL} --epochs 2 --warmup_epochs 1 --add_layers 1 --add_layers 2 --add_width 0 --add_width 2"
    )
    line += " --dropout_rate 0.1 --dropout_rate 0.4 --dropout_rate 0.7 --max_skips 0 --cutout --workers 2"
    line += " --batch_size 3"
    printed = cli(f"{line} --save logs/x_ --note mine")
    (folder,) = Path("logs").glob("x_search-mine-*")
    log = (folder / "log.txt").read_text()
    assert all(row in printed and re.match(r"\d\d/\d\d \d\d:\d\d:\d\d [AP]M ", row) for row in log.splitlines())
    assert re.findall(r"Stage . of 3: (\d) layers, (\d) channels, (\d) op", log) == [
        tuple("328"),
        tuple("425"),
        tuple("543"),
    ]
    assert re.findall(r"Epoch: . lr: (.*)", log) == ["2.500000e-02", "1.250000e-02"] * 3
    assert (log.count("Train_acc"), log.count("Valid_acc"), log.count("Departure from the authors")) == (6, 6, 1)
    assert (
        genotype(folder / "log.txt") == genotype(folder) == genotype(folder / "genotype.txt")
        and genotype(folder).skips == 0
    )
    with pytest.raises(InputError, match="stopped at its pick"):
        netcarve.open_run(folder).model  # noqa: B018

    broken_up(4, cli, f"{line} --out between --resume auto")
    assert len(events("between", "resumed")) == 3
    broken_up(5, cli, f"{line} --out within --resume auto")
    final = [torch.load(Path(run, "checkpoints/supernet.pt"))["state"] for run in (folder, "between", "within")]
    for other in final[1:]:
        torch.testing.assert_close(other["model"], final[0]["model"], rtol=0, atol=0)
        assert other["probabilities"] == final[0]["probabilities"]


def test_the_authors_training_exports_a_model_and_resumes(broken_up):
    write_cifar_python("data", hundred=True)
    line = f"pdarts train {SMALL} --cifar100 --epochs 3 --auxiliary --cutout --arch DARTS_V2 --resume auto --out"
    log, run = cli(f"{line} run"), netcarve.open_run("run")
    assert f"param size = {run.params / 1e6:f}MB" in log and run.model(torch.rand(1, 3, 32, 32)).shape == (1, 100)
    assert float(re.findall(r"Valid_acc (\d.*)", log)[-1]) == pytest.approx(100 * run.accuracy["test"], abs=1e-4)
    assert json.loads(cli("evaluate run data --json"))["accuracy"] == run.accuracy["test"]
    broken_up(5, cli, f"{line} again")
    assert weights("again") == weights("run")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--add_layers 6", "Give it twice"),
        ("--dropout_rate 0.1 --dropout_rate 0.4", "once for each of three"),
        ("--dropout_rate 0 --dropout_rate 0 --dropout_rate 1", "below 1"),
        ("--add_layers 1 --add_layers -2", "3 to 100 layers"),
        ("--add_width 0 --add_width -2", "2 to 1024 channels"),
        ("--epochs 5 --warmup_epochs 5", "leaves none"),
        ("--train_portion 0.01", "two or more"),
        ("--cifar100", "no cifar-100-python in data"),
    ],
)
def test_an_impossible_search_is_refused_before_it_starts(flags, message):
    write_cifar_python("data")
    with pytest.raises(InputError, match=message):
        cli(f"pdarts search {SMALL} --out run {flags}")
    assert not Path("run").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_plan_covers_the_deepest_stage():
    write_cifar_python("data", 32)
    done = fresh_python("-c", """
import psutil, torch._dynamo, netcarve.api
from netcarve.cli.commands import app
limit = psutil.Process().memory_info().rss + 250_000_000
flags = "--init_channels 4 --layers 3 --add_layers 0 --add_layers 4 --add_width 0 --add_width 4"
flags += " --batch_size 16 --epochs 1"
app(f"pdarts search {flags} --tmp_data_dir data --out run --device cpu --memory {limit}".split(), standalone_mode=False)
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 / limit)
""")  # fmt: skip
    assert done.returncode == 0, done.stderr
    plans = json.loads(Path("run/settings.json").read_text())["stage_memory"]
    assert float(done.stdout.split()[-1]) <= 1 and plans[2]["recompute"] and plans[2]["peak"] > plans[0]["peak"] / 2


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_cifars_pickles_are_read_as_pickle_reads_them(protocol):
    table = pickle.loads((write_cifar_python("data", protocol=protocol) / "data_batch_1").read_bytes())
    part = read_source("data", ReadOptions()).parts["train"]
    assert np.array_equal(part.images.transpose(0, 3, 1, 2).reshape(24, -1), table[b"data"])
    assert [int(part.names[label]) for label in part.labels] == table[b"labels"]


def test_a_pickle_of_python_2_is_read():
    pixels = bytes(range(256)) * 12
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86"
    array += b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
    array += b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T\x00\x0c\0\0"
    Path("data_batch_1").write_bytes(b"\x80\x02}(U\x04data" + array + pixels + b"tbU\x06labels]K\x07au.")
    part = read_source("data_batch_1", ReadOptions()).parts["train"]
    assert part.images.transpose(0, 3, 1, 2).tobytes() == pixels and part.names == ["7"]


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("touched",)


@pytest.mark.parametrize(
    "content", [{"data": Hostile()}, {"data": np.array([Hostile()])}, [1], {"data": np.zeros(3)}, b""]
)
def test_any_other_pickle_is_refused_and_never_run(content):
    Path("data_batch_1").write_bytes(pickle.dumps(content)[: -1 if content == b"" else None])
    with pytest.raises(InputError, match=r"not a file of CIFAR|lacks CIFAR's"):
        read_source("data_batch_1", ReadOptions())
    assert not Path("touched").exists()


def test_the_authors_augmentation_pads_with_black_crops_mirrors_and_cuts_out():
    images = np.random.default_rng(0).integers(1, 256, (41, 8, 8, 3), np.uint8)
    feed, padded = context_for(images, np.arange(41), 1, 1).train, np.pad(images, [(0, 0), (2, 2), (2, 2), (0, 0)])
    batches = [feed.of_epoch(20, Augmentation(True, 2, cutout=4, classic=True), [0], 0, index) for index in range(2)]
    assert [len(y) for _, y in batches] == [20, 21] and sorted(torch.cat([y for _, y in batches]).tolist()) == list(
        range(41)
    )
    ways, holes = set(), set()
    for x, label in (pair for batch in batches for pair in zip(*batch)):
        hole, x = (x == 0).all(0).numpy(), x.permute(1, 2, 0).numpy()
        crops = {
            (i, j, s): padded[label, i : i + 8, j : j + 8][:, ::s] for i in range(5) for j in range(5) for s in (1, -1)
        }
        (way,) = (
            way for way, crop in crops.items() if np.allclose(((crop / 255 - 0.2) / 0.3)[~hole], x[~hole], atol=1e-5)
        )
        ways.add(way)
        holes.add(int(hole.sum()))
    assert [len(set(column)) for column in zip(*ways)] == [5, 5, 2] and max(holes) == 16 and 4 <= min(holes) < 16
