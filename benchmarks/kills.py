"""Kills a search at a random moment, resumes it, and compares the result with an unbroken run's. Fifty times.

    python benchmarks/kills.py [--kills 50]

Each kill is a SIGKILL on a run of its own. Checkpoints are written five times a second, not every twenty
seconds, so that kills land between them in every phase, and within them too.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

LAUNCH = "import netcarve.cli, netcarve.job.supervisor as s; s.CHECKPOINT_SECONDS = 0.2; netcarve.cli.main()"
SEARCH = "search demo --epochs 4 --max-macs 2M --device cpu --resume auto --out"


def launch(folder: Path) -> subprocess.Popen:
    """Returns once the run has begun to load its data: a kill before that would test nothing."""
    process = subprocess.Popen([sys.executable, "-c", LAUNCH, *SEARCH.split(), folder], stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def finish(process: subprocess.Popen, folder: Path) -> tuple:
    process.communicate()
    if process.returncode:
        return (f"exit code {process.returncode}",)
    result = json.loads((folder / "result.json").read_text())
    return (folder / "model/model.safetensors").read_bytes(), result["accuracy"], result["front"]


def phase_of(folder: Path) -> str:
    events = (folder / "events.jsonl").read_text().split("\n")[:-1] if (folder / "events.jsonl").exists() else []
    return ["load", *(event["phase"] for event in map(json.loads, events) if event["event"] == "phase")][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills, dice, phases, identical = parser.parse_args().kills, random.Random(0), Counter(), 0
    with tempfile.TemporaryDirectory() as scratch:
        process, start = launch(whole := Path(scratch, "whole")), time.monotonic()
        expected, seconds = finish(process, whole), time.monotonic() - start
        if process.returncode:
            sys.exit("The unbroken run failed.")
        while phases.total() < kills:
            process = launch(folder := Path(tempfile.mkdtemp(dir=scratch)))
            time.sleep(dice.uniform(0, seconds))
            process.kill()
            process.communicate()
            if not (folder / "result.json").exists():  # else the kill came too late to count
                phases[phase_of(folder)] += 1
                identical += finish(launch(folder), folder) == expected
    print(f"{identical} of {kills} killed runs ended identical to the unbroken one. Kills by phase: {dict(phases)}")
    sys.exit(identical != kills)


if __name__ == "__main__":
    main()
