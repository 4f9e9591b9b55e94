"""Whole runs, in real processes on loopback."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from fork_server import start_python
from support import python, torchrun, weights, write_cifar_python

import netcarve
from netcarve.engine import devices

# No __main__ guard. Every process notes the candidates that it scores and the state that it ends a phase with.
SCRIPT = """
import multiprocessing, sys, zlib
import pytest
from support import abridge, simulate_time
import netcarve
from netcarve.engine.processes import team
from netcarve.methods.carve.method import Carve
from netcarve.methods.darts.bilevel import Bilevel
from netcarve.methods.oneshot.early_stop import EarlyStopScorer
from netcarve.training.trainer import Trainer

multiprocessing.set_start_method("spawn", force=True)
rank = team().rank
patch = pytest.MonkeyPatch()
abridge(patch)
simulate_time(patch, 0.05 + 0.01 * rank)  # the processes' clocks disagree

def note(kind, what):
    print(kind, what, file=open(f"notes-{rank}", "a"), flush=True)

def note_state(owner, name, part):
    original = getattr(owner, name)
    def noting(self, *arguments, **options):
        original(self, *arguments, **options)
        state = vars(self)[part].state_dict()
        if team().size > 1:
            note("state", [zlib.crc32(x.contiguous().numpy().tobytes()) for x in state.values()])
    setattr(owner, name, noting)

note_state(Trainer, "train", "model")
note_state(Bilevel, "fit", "logits")
for scorer in (Carve, EarlyStopScorer):
    scorer.score = lambda self, path, score=scorer.score: note("scored", path) or score(self, path)
cell = {"channels": 4, "layers": 3, "nodes": 2, "periods": 2, "operations": ["none", "skip_connect", "sep_conv_3x3"]}
for name, options in {
    "carve": {"time": "11s", "max_macs": "300k"},
    "spos": {"epochs": 2, "space": "capsnet", "max_macs": "200k", "options": {"evaluations": 7}},
    "darts": {"epochs": 1, "method": "darts", "max_macs": "300k", "options": cell | {"order": 2}},
}.items():
    note("accuracy", netcarve.search(sys.argv[1], out=name, device="cpu", **options).accuracy)
"""


def events(folder, kind):
    lines = Path(folder, "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def test_under_torchrun_replicas_stay_equal_and_share_the_scoring(shapes_npz):
    Path("script.py").write_text(SCRIPT)
    done = python(*torchrun(2, "script.py"), shapes_npz, env={"PYTHONPATH": os.pathsep.join(sys.path)}, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("2 processes on cpu") == done.stdout.count("global batch 16, 8 to a process") == 3
    first, second = (
        {
            kind: [line for line in Path(f"notes-{rank}").read_text().splitlines() if line.startswith(kind)]
            for kind in ("state", "scored", "accuracy")
        }
        for rank in (0, 1)
    )
    assert first["state"] == second["state"] and len(first["state"]) >= 5 and first["accuracy"] == second["accuracy"]
    assert not set(first["scored"]) & set(second["scored"]) and len(second["scored"]) >= 3
    assert len(first["scored"] + second["scored"]) == len(events("carve", "candidate")) + 7
    assert len(events("spos", "candidate")) == 7 and len(events("carve", "finished")) == 1


def test_a_script_without_a_guard_starts_its_own_processes(shapes_npz):
    Path("script.py").write_text(f"""
import multiprocessing, netcarve
from torch import nn
from netcarve.space import LayerChoice

multiprocessing.set_start_method("spawn")
print("top of the script")

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), LayerChoice([nn.Linear(144, 3), nn.Linear(144, 3, bias=False)], "head"))

given = dict(space=Net(), epochs=4, device="cpu", progress=False)
for count in (2, 1):
    netcarve.search({str(shapes_npz)!r}, devices=count, out=str(count), **given)
""")
    done = python("script.py", timeout=200)
    assert (done.returncode, done.stdout, done.stderr) == (0, "top of the script\n", "")
    two, one = (netcarve.open_run(folder).model.state_dict() for folder in "21")
    torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-4)
    assert events("2", "settings")[0]["devices"] == ["cpu", "cpu"]


def test_an_interrupted_run_resumes_exactly(shapes_npz, quick, interrupt, followers):
    quick = quick | {"epochs": 4}
    whole = netcarve.search(shapes_npz, out="whole", devices=2, **quick)
    interrupt(30)
    with pytest.raises(KeyboardInterrupt, match="netcarve resume broken"):
        netcarve.search(shapes_npz, out="broken", devices=2, **quick)
    interrupt(10**6)
    resumed = netcarve.resume("broken", progress=False)
    assert weights("broken") == weights("whole") and resumed.warnings == whole.warnings and events("broken", "resumed")
    assert len(followers) == 3 and all(follower.returncode is not None for follower in followers)
    assert not psutil.Process().children()


def _until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.unabridged
@pytest.mark.parametrize("victim", ["first", "second"])
def test_a_dead_process_ends_the_run_which_resumes_with_fewer(shapes_npz, victim):
    flags = ["--epochs", 12, "--max-macs", "300k", "--device", "cpu", "--devices", 2, "--out", "run"]
    first = start_python("-m", "netcarve", "search", shapes_npz, *flags)
    try:
        _until(lambda: list(Path("run").glob("checkpoints/checkpoint-*.pt")))
        (second,) = psutil.Process(first.pid).children()
        os.kill((first if victim == "first" else second).pid, signal.SIGKILL)
        said = first.communicate(timeout=30)[1]  # the pipe closes when both have ended
    finally:
        first.kill()
    if victim == "second":
        assert first.returncode == 2 and said.count("\n") == 1 and "has ended" in said and "netcarve resume run" in said
    run = netcarve.resume("run", devices=1, progress=False)
    assert run.accuracy["test"] > 0.8 and "processes 1, not 2" in run.warnings[0] and events("run", "resumed")


def test_two_machines_need_no_shared_folder_and_report_an_error_once():
    def on_two(*arguments):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
        place |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        started = [
            start_python("-m", "netcarve", *arguments, cwd=f"machine{rank}", env=place | {"RANK": str(rank)})
            for rank in (0, 1)
        ]
        return [("".join(process.communicate(timeout=200)), process.returncode) for process in started]

    write_cifar_python("machine0/data")
    os.mkdir("machine1")
    flags = ["--tmp_data_dir", "data", "--epochs", 1, "--batch_size", 8, "--init_channels", 2, "--layers", 3]
    flags = ["pdarts", "train", *flags, "--device", "cpu", "--out", "run"]
    (said, code), other = on_two(*flags)
    assert code == 2 and said.startswith("netcarve: Process 1 of 2: There is no cifar") and other == ("", 2)
    write_cifar_python("machine1/data")
    (said, code), other = on_two(*flags)
    assert code == 0 and "device: cpu, cpu, fp32; global batch: 8" in said and other == ("", 0), said
    assert netcarve.open_run("machine0/run").result["trained"] and os.listdir("machine1") == ["data"]


def test_each_process_takes_its_own_card(monkeypatch):
    monkeypatch.setattr(devices, "_count", lambda kind: 2 * (kind == "cuda"))
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert devices.named("cuda") == torch.device("cuda:1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(netcarve.InputError, match="3 processes need a card each"):
        devices.usable("auto")


def test_what_cannot_be_sent_is_refused(shapes_npz):
    with pytest.raises(netcarve.InputError, match="cannot be sent to other processes"):
        netcarve.search(shapes_npz, space=lambda held=(x for x in sys.argv): None, devices=2)
    with pytest.raises(netcarve.InputError, match="--devices is 0"):
        netcarve.search(shapes_npz, devices=0)
