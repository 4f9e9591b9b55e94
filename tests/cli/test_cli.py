import csv
import io
import json
import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path

import pytest
from support import fresh_python, shapes, write_folders, write_npz

import netcarve
from netcarve.api.jobs import clock_start
from netcarve.cli import main, running

NAMES = ("=SUM(1,2)", "[bold red]\x1b[2J\"'", "猫\nimport os")


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["netcarve", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return (ended.value.code, *capsys.readouterr())

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="module")
def photos(tmp_path_factory, quick):
    root = write_folders(tmp_path_factory.mktemp("photos") / "data", *shapes(240, (15, 11), 3), NAMES)
    return root, netcarve.search(root, out=root.with_name("run"), **quick)


def test_help_does_not_load_the_heavy_libraries():
    done = fresh_python("-X", "importtime", "-m", "netcarve", "search", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "--max-macs" in done.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "PIL", "rich"}


def test_evaluate_repeats_the_runs_test_and_takes_new_data(cli, photos):
    root, run = photos
    found = json.loads(cli("evaluate", run.path, root, "--json")[1])
    assert (found["accuracy"], found["samples"], found["split"]) == (run.accuracy["test"], 36, "test")
    assert "on 240 pictures" in cli("evaluate", run.path, root, "--split", "all")[1]
    images, labels = shapes(30, (15, 11), 3, seed=5)
    write_folders("new", images[labels > 0], labels[labels > 0], NAMES)
    found = json.loads(cli("evaluate", run.path, "new", "--json")[1])
    assert found["samples"] == 20 and found["accuracy"] > 0.8


def test_predict_agrees_with_evaluate_and_keeps_names_as_text(cli, photos):
    root, run = photos
    answers = json.loads(cli("predict", run.path, root, "--json")[1])
    right = sum(Path(answer["file"]).parent.name == answer["class"] for answer in answers)
    assert right / 240 == json.loads(cli("evaluate", run.path, root, "--split", "all", "--json")[1])["accuracy"]
    rows = list(csv.DictReader(io.StringIO(cli("predict", run.path, root, "--csv")[1])))
    assert {row["class"] for row in rows} == {"'=SUM(1,2)", "[bold red]\\x1b[2J\"'", "猫\\nimport os"}
    for printed in (cli("predict", run.path, root)[1], cli("inspect", root)[1]):
        assert "\x1b" not in printed and "[bold red]\\x1b[2J" in printed and "\nimport os" not in printed
    assert "import os" not in (run.path / "model/model.py").read_text()


def test_predict_answers_what_it_can_and_names_the_rest(cli, photos):
    root, run = photos
    Path("broken.jpg").write_bytes(b"\xff\xd8\xff")
    code, out, errors = cli("predict", run.path, "broken.jpg", next(root.rglob("0000.png")), "missing.png")
    assert code == 2 and out.count("\n") == 1 and "=SUM" in out and "broken.jpg" in errors and "missing.png" in errors


def test_inspect_and_doctor(cli, finished):
    demo = json.loads(cli("inspect", "demo", "--json")[1])
    assert demo["counts"]["test"] == [100] * 10 and demo["classes"][9] == "Ankle boot"
    assert json.loads(cli("inspect", finished.path / "architecture.json", "--json")[1])["macs"] == finished.macs
    assert f"{finished.accuracy['test']:.1%} test" in cli("inspect", finished.path)[1]
    assert "stage1" in cli("inspect", finished.path / "architecture.json")[1]
    assert json.loads(cli("doctor", "--json")[1])["devices"][-1]["device"] == "cpu" and "kernels" in cli("doctor")[1]


def test_audit_prints_a_few_steps_of_each_phase(cli, shapes_npz):
    code, out, _ = cli("search", shapes_npz, "--epochs", 5, "--max-macs", "100k", "--audit", "--device", "cpu")
    assert code == 0 and out.count("Audit of 3 training steps") == out.count("Waits: 0") == 2 and "muon.py:" in out


def test_time_counts_from_the_programs_start_on_the_command_line_alone(cli, shapes_npz, monkeypatch):
    monkeypatch.setattr(running, "STARTED", time.monotonic() - 1000)
    code, _, errors = cli("search", shapes_npz, "--time", "5m", "--device", "cpu")
    assert code == 2 and "too short" in errors and clock_start.get() is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search nowhere", "There is no 'nowhere'"),
        ("search empty", "one folder per class"),
        ("search notes.txt", "names none of the 0 pictures"),
        ("search demo --time soon", "--time is 'soon'"),
        ("search demo --time 1m --epochs 2", "not both"),
        ("search demo --epochs 0", "whole number from 1"),
        ("search demo --seed -1", "whole number from 0"),
        ("search shapes.npz --max-macs 5", "reachable range"),
        ("search shapes.npz --device gpu", "those present"),
        ("search shapes.npz --memory 10MB --device cpu", "Allow at least"),
        ("search demo --augment spin", "mirror,shift,erase"),
        ("search demo --resume yes", "auto"),
        ("search demo --set order", "NAME=VALUE"),
        ("search demo --task colours", "one of auto, classes"),
        ("train demo --arch resnet", "no architecture 'resnet'"),
        ("train demo --arch notes.txt", "not valid JSON"),
        ("resume empty", "not a run folder"),
        ("evaluate run other.npz", "are not the model's"),
        ("evaluate run other.npz --split test", "no test split"),
        ("predict run empty", "no pictures"),
        ("predict damaged x.png", "model.safetensors cannot be loaded"),
        ("inspect newer", "Upgrade"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(arguments, message, cli, finished, shapes_npz):
    shutil.copy(shapes_npz, "shapes.npz")
    Path("empty").mkdir()
    Path("notes.txt").write_text("notes")
    write_npz("other.npz", shapes(4)[0], list("abab"))
    for name in ("run", "damaged", "newer"):
        shutil.copytree(finished.path, name, ignore=shutil.ignore_patterns("checkpoints"))
    Path("damaged/model/model.safetensors").write_bytes(b"")
    Path("newer/result.json").write_text('{"format": 99}')
    code, _, errors = cli(*arguments.split())
    assert code == 2 and message in errors and errors.count("\n") == 1 and not Path("runs").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_live_bar(cli, shapes_npz, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    ours, theirs = os.openpty()

    def read():
        printed = b""
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux's sign that the other end closed
            while chunk := terminal.read(65536):
                printed += chunk
        return printed

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        with open(theirs, "w", encoding="utf-8") as terminal, redirect_stdout(terminal):
            code, _, _ = cli("train", shapes_npz, "--arch", "default", "--epochs", 3, "--max-macs", "100k")
    printed = reading.result()
    assert code == 0 and b"Next: netcarve predict" in printed
    assert b"\x1b[2K" in printed and b"validation accuracy" in printed
    assert printed.rfind(b"\x1b[?25h") > printed.rfind(b"\x1b[?25l")  # the cursor is back


def test_the_commands_that_follow_a_run_keep_names_as_text(cli, photos):
    root, run = photos
    shutil.copytree(run.path, "before")
    write_folders("new", *shapes(150, (15, 11), 3, seed=5), NAMES)
    commands = {
        "at least 90% of [bold red]": ("calibrate", "before", "--recall", f"{NAMES[1]}=0.9", "--held-out", "new"),
        "of the 240 labels": ("inspect", "before", "--suspects"),
        "Next: netcarve predict after": ("update", "before", root, "--out", "after", "--epochs", 1),
        "after cannot be told from before": ("compare", "before", "after"),
    }
    for expected, arguments in commands.items():
        code, printed, _ = cli(*arguments)
        assert code == 0 and expected in printed and "\x1b" not in printed and "\nimport os" not in printed
