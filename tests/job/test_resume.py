import errno
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from fork_server import start_python
from support import press_ctrl_c, python, shapes, weights, write_npz

import netcarve
from netcarve import InputError
from netcarve.job import delivery
from netcarve.job.supervisor import RunSupervisor
from netcarve.training.final import AccuracyReporter
from netcarve.training.profiler import Profiler

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


@pytest.fixture(scope="module")
def interrupted(shapes_npz, quick, tmp_path_factory):
    """The folder in which a search was interrupted, and a copy of it. A run knows its data by the absolute path."""
    folder = tmp_path_factory.mktemp("interrupted")
    shutil.copy(shapes_npz, folder / "d.npz")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt, match="netcarve resume run"):
        patch.chdir(folder)
        press_ctrl_c(patch, 45)
        netcarve.search("d.npz", out="run", **quick)
    return folder, shutil.copytree(folder, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)


@pytest.fixture
def halfway(interrupted, monkeypatch):
    folder, copy = interrupted
    shutil.rmtree(folder)
    monkeypatch.chdir(shutil.copytree(copy, folder))
    return Path("run")


def resume(**options):
    return netcarve.resume("run", progress=False, **options)


def test_a_run_stopped_in_every_phase_ends_with_the_same_weights(finished, shapes_npz, quick, interrupt):
    phases, handler = interrupt(5), signal.getsignal(signal.SIGINT)
    for _ in range(50):
        try:
            run = netcarve.search(shapes_npz, out="run", resume="auto", **quick)
            break
        except KeyboardInterrupt:
            continue
    assert set(phases) == {"supernet", "search", "finish"} and signal.getsignal(signal.SIGINT) is handler
    assert weights("run") == weights(finished.path) and run.front == finished.front and run.warnings == []


def test_a_stop_during_export_loses_no_training(finished, shapes_npz, quick, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(delivery, "ship_onnx", lambda *_: 1 / 0)
        netcarve.search(shapes_npz, out="run", **quick)
    monkeypatch.setattr(RunSupervisor, "pause", lambda self: pytest.fail("it trained again"))
    assert weights(resume().path) == weights(finished.path)


@posix
@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 130), ("SIGKILL", -9)])
def test_real_signals(name, code, finished, shapes_npz):
    flags = ["--out", "run", "--epochs", 6, "--max-macs", "300k", "--device", "cpu"]
    process = start_python("-m", "netcarve", "search", shapes_npz, *flags)
    next(line for line in process.stdout if "finishing" in line)
    process.send_signal(getattr(signal, name))
    errors = process.communicate()[1]
    assert process.returncode == code and errors == "Interrupted. Carry on with `netcarve resume run`.\n" * (code > 0)
    assert weights(resume().path) == weights(finished.path)


def test_torn_files_are_passed_over(halfway, finished):
    newest = max(halfway.glob("checkpoints/checkpoint-*.pt"))
    newest.write_bytes(newest.read_bytes()[:5000])
    with (halfway / "events.jsonl").open("a") as events:
        events.write('{"event": "acc')
    with pytest.raises(InputError, match="not finished"):
        netcarve.open_run("run")
    assert "damaged" in resume().warnings[0] and weights("run") == weights(finished.path)
    assert all(json.loads(line)["event"] for line in (halfway / "events.jsonl").read_text().splitlines())


def test_changed_data_is_refused_and_moved_data_is_accepted(halfway, finished):
    Path("d.npz").rename("moved.npz")
    images, labels = shapes(240)
    images[7, 3, 3] += 1
    write_npz("d.npz", images, labels)
    before = {path: path.read_bytes() for path in halfway.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match="has changed"):
        resume()
    assert before == {path: path.read_bytes() for path in halfway.rglob("*") if path.is_file()}
    assert weights(resume(data="moved.npz").path) == weights(finished.path)


@pytest.mark.unabridged
def test_another_node_carries_on_and_says_what_differs(halfway):
    settings = json.loads((halfway / "settings.json").read_text())
    settings["runtime"] |= {"threads": 999, "kernels": "unknown"}
    (halfway / "settings.json").write_text(json.dumps(settings))
    run = resume()
    assert "not 999" in run.warnings[0] and "not unknown" in run.warnings[0] and run.accuracy["test"] > 0.9


@posix
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_dead_jobs_lock_is_passed_on_a_file_system_without_locks(code, halfway, finished, monkeypatch):
    def unsupported(*arguments):
        raise OSError(code, os.strerror(code))

    (halfway / ".lock").write_text("1\nanother-node\n")
    monkeypatch.setattr("fcntl.flock", unsupported)
    assert "has no locks" in resume().warnings[0] and weights("run") == weights(finished.path)


def test_a_full_disk_leaves_the_folder_good(halfway, finished, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(netcarve.StorageError, match=r"No space left.*netcarve resume"):
        patch.setattr(AccuracyReporter, "__call__", lambda self: patch.setattr(os, "fsync", full))
        resume()
    assert not list(halfway.rglob("*.partial")) and weights(resume().path) == weights(finished.path)


@posix
def test_a_write_that_fails_inside_torch_save_is_one_message(halfway):
    limited = """
import resource, sys
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, (40000, -1))
from netcarve.cli import main
main()
"""
    done = python("-c", limited, "resume", "run")
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "Cannot write" in done.stderr


@pytest.mark.unabridged
def test_out_of_memory_in_a_run_is_recorded_or_stops_it_with_a_checkpoint(halfway, monkeypatch):
    loss, most = torch.nn.CrossEntropyLoss.forward, 1

    def hungry(self, scores, labels):
        if len(scores) > most:
            raise MemoryError
        return loss(self, scores, labels)

    monkeypatch.setattr(torch.nn.CrossEntropyLoss, "forward", hungry)
    monkeypatch.setattr(Profiler, "plan_memory", lambda *_: netcarve.engine.MemoryPlan(16, False, 0, 10**11))
    with pytest.raises(netcarve.OutOfMemory, match="netcarve resume run"):
        resume()
    most = 8
    warnings = " ".join(resume().warnings)
    assert "activations recomputed" in warnings and "in pieces of 8" in warnings and "per piece" in warnings
