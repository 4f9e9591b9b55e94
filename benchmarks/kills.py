"""Kills searches at random moments, resumes them, and compares each result with an unbroken run's.

    python benchmarks/kills.py [--kills 200] [--workers 2] [--only darts]

The kills are shared among several methods, on one process and on two. Each is a SIGKILL on a run of its own; of two
processes, either may be hit. Checkpoints are written five times a second, not every twenty seconds, so that kills land
between them in every phase, and within them too. Each process has one thread.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from safetensors.torch import save_file

from netcarve.data.known import DEMO
from netcarve.models.backbones.catalogue import ARCHITECTURES

LAUNCH = "import netcarve.cli, netcarve.job.supervisor as s; s.CHECKPOINT_SECONDS = 0.2; netcarve.cli.main()"
MACRO = "--space macro --set channels=8 --max-macs 2M --epochs 4"
CELLS = "--max-macs 1M --epochs 2 --set layers=3 --set channels=4 --set nodes=2"
SEARCHES = {
    "auto": "--epochs 1 --teacher none --pretrained WEIGHTS --method auto",
    "carve": "--method carve --max-macs 2M --epochs 10",
    "transfer": "--method transfer --pretrained WEIGHTS --max-macs 3M --epochs 1",
    "spos": f"--method spos {MACRO} --set evaluations=20",
    "sandwich": "--method sandwich --max-macs 1M --epochs 3 --set evaluations=20",
    "enas": f"--method enas {MACRO}",
    "darts": f"--method darts {CELLS}",
    "pdarts": f"--method pdarts {CELLS} --set add_layers=0,1,2",
    "carve, 2 processes": "--method carve --max-macs 2M --epochs 10 --augment mirror,shift,colour,mixup --devices 2",
    "darts, 2 processes": f"--method darts {CELLS} --devices 2",
}


def prepare(scratch: Path) -> None:
    """Write 600 pictures of the demo data, and a backbone with random weights."""
    with np.load(DEMO) as demo:
        np.savez(scratch / "data.npz", x=demo["x_train"][:600], y=demo["y_train"][:600])
    torch.manual_seed(0)
    save_file(ARCHITECTURES["mobilenetv3_small_100"](3, 10).state_dict(), scratch / "weights.safetensors")


def launch(flags: str, folder: Path) -> subprocess.Popen:
    """Return once the run has begun to load its data: a kill before that would test nothing."""
    words = flags.replace("WEIGHTS", "weights.safetensors").split()
    command = [sys.executable, "-c", LAUNCH, "search", "data.npz", *words, "--device", "cpu", "--resume", "auto"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen([*command, "--out", folder], cwd=folder.parent, **pipes)
    process.stdout.readline()
    return process


def finish(process: subprocess.Popen, folder: Path) -> tuple:
    output, _ = process.communicate()
    if process.returncode:
        return (f"exit code {process.returncode}: {output.decode()[-500:]}",)
    result = json.loads((folder / "result.json").read_text())
    return result["accuracy"], result["front"], (folder / "model/model.safetensors").read_bytes()


def phase_of(folder: Path) -> str:
    events = (folder / "events.jsonl").read_text().split("\n")[:-1] if (folder / "events.jsonl").exists() else []
    return ["load", *(event["phase"] for event in map(json.loads, events) if event["event"] == "phase")][-1]


def kill_one(process: subprocess.Popen, rng: random.Random) -> None:
    """Kill one of a run's processes, and wait until all have ended."""
    family = []
    with suppress(psutil.Error):
        family = [first := psutil.Process(process.pid), *first.children()]
        rng.choice(family).kill()
    process.communicate()


def series(name: str, kills: int, scratch: Path) -> tuple[int, Counter]:
    """Return how many killed runs ended as the unbroken one did, and the phases in which they were killed."""
    flags, rng, phases, identical = SEARCHES[name], random.Random(name), Counter(), 0
    process = launch(flags, whole := Path(tempfile.mkdtemp(dir=scratch)))
    start = time.monotonic()
    expected, seconds = finish(process, whole), time.monotonic() - start
    if process.returncode:
        sys.exit(f"The unbroken run of {name} failed with {expected[0]}")
    while phases.total() < kills:
        process = launch(flags, folder := Path(tempfile.mkdtemp(dir=scratch)))
        delay = rng.uniform(0, seconds)
        with suppress(subprocess.TimeoutExpired):
            process.wait(delay)
        kill_one(process, rng)
        if (folder / "result.json").exists():  # the kill came too late to count
            seconds = min(seconds, delay)
            continue
        phases[phase_of(folder)] += 1
        found = finish(launch(flags, folder), folder)
        identical += found == expected
        if found != expected:
            print(f"{name}, killed after {delay:.1f} s: {found[0]}, not {expected[0]}", flush=True)
    print(f"{name}: {identical} of {kills} identical. It takes {seconds:.0f} s. Kills: {dict(phases)}", flush=True)
    return identical, phases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--only", nargs="+", default=list(SEARCHES))
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    each = args.kills // len(args.only)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.workers) as pool:
        prepare(Path(scratch))
        counts, phases = zip(*pool.map(lambda name: series(name, each, Path(scratch)), args.only))
    total = each * len(args.only)
    print(f"{sum(counts)} of {total} ended identical to the unbroken run. Kills: {dict(sum(phases, Counter()))}")
    sys.exit(sum(counts) != total)


if __name__ == "__main__":
    main()
