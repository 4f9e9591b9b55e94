"""Halves the latency of a fine-tuned network: netcarve against a lower resolution and against uniform pruning.

    python benchmarks/shrinking.py TASK... --work FOLDER [--seconds 120] [--networks resnet18 lite0] [--seeds 0 1 2]
    python benchmarks/shrinking.py TASK... --work FOLDER --first-candidate

Each TASK holds train/CLASS/ and test/CLASS/. It needs timm and Torch-Pruning, and Linux. Every step has a process of
its own and the same seconds. Loading counts as time spent, and the test does not.

    original    fine-tunes the pretrained network, at a peak learning rate of 1e-3
    resolution  fine-tunes the original at the largest side that is within the limit, at 5e-4
    pruning     prunes the original by the least uniform ratio that is within the limit, and fine-tunes it at 1e-3
    netcarve    searches from the original. Its time includes starting Python, exporting and timing the result.

The plain ways find their side or ratio outside their time. A machine's speed drifts, so the limit is half of what the
original takes at that moment, and each result is timed in turns with the original.

Results go to FOLDER/TASK/NETWORK/seedN/STEP.json, and finished steps are skipped. --first-candidate reports instead how
long a search from a ResNet-50 takes to score its first candidate.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from measuring import measure, print_row
from shrinking_latency import latencies_ms
from shrinking_table import STEPS, print_table


class Network(NamedTuple):
    timm_name: str
    side: int


NETWORKS = {
    "resnet18": Network("resnet18.a1_in1k", 128),
    "resnet50": Network("resnet50.a1_in1k", 128),
    "lite0": Network("tf_efficientnet_lite0.in1k", 160),
}
LATENCY_SHARE = 0.5


class Case(NamedTuple):
    """One task, network and seed, with the settings that all its steps share."""

    task: Path
    network: str
    seed: int
    seconds: int
    mirror: bool
    work: Path

    @property
    def folder(self) -> Path:
        return self.work / self.task.name / self.network / f"seed{self.seed}"


def compare_latency(case: Case, model: Path) -> dict:
    original_ms, latency_ms = latencies_ms((case.folder / "original.onnx").read_bytes(), model.read_bytes())
    return {"latency_ms": latency_ms, "original_ms": original_ms, "latency_ratio": latency_ms / original_ms}


def run_baseline(case: Case, step: str) -> dict:
    flags = ["--cut", case.work / f"{case.network}-{step}.json", "--seconds", case.seconds, "--seed", case.seed]
    if not case.mirror:
        flags.append("--no-mirror")
    script = Path(__file__).with_name("shrinking_baselines.py")
    result = json.loads(measure(script, step, case.task, case.network, case.folder, *flags).output)
    if step == "original":
        return result | {"latency_ms": original_latency_ms(case)}
    return result | compare_latency(case, case.folder / f"{step}.onnx")


def original_latency_ms(case: Case) -> float:
    return latencies_ms((case.folder / "original.onnx").read_bytes())[0]


def model_flags(case: Case) -> list[object]:
    return ["--model", f"timm:{NETWORKS[case.network].timm_name}", "--weights", case.folder / "original.safetensors"]


def without_test(case: Case) -> Path:
    """Return a copy of the task with one test picture of each class, since a search pays for its test in time."""
    copy = case.work / case.task.name / "pictures"
    if not copy.exists():
        shutil.copytree(case.task / "train", copy / "train")
        for folder in (case.task / "test").iterdir():
            (copy / "test" / folder.name).mkdir(parents=True)
            shutil.copy(min(folder.iterdir()), copy / "test" / folder.name)
    return copy


def search_arguments(case: Case, limit_ms: float, out: Path) -> list[object]:
    """Return Python's arguments for a search, without the flags that name the network to start from."""
    arguments = ["-m", "netcarve", "search", without_test(case), "--image-size", NETWORKS[case.network].side]
    arguments += ["--max-latency", f"{limit_ms:.3f}ms", "--time", f"{case.seconds}s", "--seed", case.seed]
    arguments += ["--metric", "accuracy", "--device", "cpu", "--out", out, "--overwrite"]
    if not case.mirror:
        arguments += ["--augment", "shift"]
    return arguments


def run_netcarve(case: Case) -> dict:
    out = case.folder / "netcarve"
    limit_ms = LATENCY_SHARE * original_latency_ms(case)
    command = measure(*search_arguments(case, limit_ms, out), *model_flags(case))
    reported = json.loads((out / "result.json").read_text())
    tested = json.loads(measure("-m", "netcarve", "evaluate", out, case.task / "test", "--json").output)
    result = {
        "accuracy": tested["accuracy"],
        "seconds": reported["seconds"],
        "command_seconds": command.seconds,
        "limit_ms": limit_ms,
        "reported_ms": reported["latency_ms"],
    }
    return result | compare_latency(case, out / "model" / "model.onnx")


def run_step(case: Case, step: str) -> None:
    """Run a step, unless it has a result. The original is made first if it is missing."""
    file = case.folder / f"{step}.json"
    if file.exists():
        return
    if step != "original":
        run_step(case, "original")
    case.folder.mkdir(parents=True, exist_ok=True)
    result = run_netcarve(case) if step == "netcarve" else run_baseline(case, step)
    file.write_text(json.dumps(result) + "\n")
    print(case.task.name, case.network, case.seed, step, json.dumps(result), file=sys.stderr, flush=True)


def forget(case: Case, steps: list[str]) -> None:
    """Remove these steps' results. The other steps derive from the original, so they go when it goes."""
    if "original" in steps:
        steps = list(STEPS)
    for step in steps:
        (case.folder / f"{step}.json").unlink(missing_ok=True)


def has_candidate(events: Path) -> bool:
    if not events.exists():
        return False
    whole_lines = events.read_text().split("\n")[:-1]
    return any(json.loads(line)["event"] == "candidate" for line in whole_lines)


def seconds_to_first_candidate(case: Case, start_flags: list[object]) -> float:
    """Watch a search's events from outside, so that Python's start counts too, and stop it at its first candidate."""
    limit_ms = LATENCY_SHARE * original_latency_ms(case)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        command = [sys.executable, *map(str, search_arguments(case, limit_ms, out) + start_flags)]
        started = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                while not has_candidate(out / "events.jsonl"):
                    if process.poll() is not None:
                        raise SystemExit(f"The search ended without a candidate: {' '.join(command)}")
                    time.sleep(0.05)
                return time.monotonic() - started
            finally:
                process.kill()


def print_first_candidates(cases: list[Case]) -> None:
    print_row("Task", "Seed", "Seconds with `--pretrained`", "Seconds with `--model`")
    print_row(*["---"] * 4)
    for case in cases:
        run_step(case, "original")
        pretrained = seconds_to_first_candidate(case, ["--method", "transfer", "--pretrained", "resnet50"])
        fine_tuned = seconds_to_first_candidate(case, model_flags(case))
        print_row(case.task.name, case.seed, f"{pretrained:.1f}", f"{fine_tuned:.1f}")


def step_names(text: str) -> list[str]:
    names = text.split(",")
    if not set(names) <= set(STEPS):
        raise argparse.ArgumentTypeError(f"choose from {','.join(STEPS)}")
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", type=Path, nargs="+", metavar="TASK")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--networks", choices=NETWORKS, nargs="+", default=list(NETWORKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--no-mirror", action="store_true", help="for pictures whose meaning changes in a mirror")
    parser.add_argument("--only", type=step_names, default=STEPS, help="the steps to run, with commas between")
    parser.add_argument("--again", type=step_names, default=[], help="finished steps to run again")
    parser.add_argument("--first-candidate", action="store_true")
    args = parser.parse_args()

    measure("-m", "netcarve", "profile", "--here")  # a machine is profiled once, so no search should pay for it
    networks = ["resnet50"] if args.first_candidate else args.networks
    cases = [
        Case(task.absolute(), network, seed, args.seconds, not args.no_mirror, args.work)
        for task, network, seed in itertools.product(args.tasks, networks, args.seeds)
    ]
    if args.first_candidate:
        print_first_candidates(cases)
        return

    folders: dict[tuple[str, str], list[Path]] = {}
    for case in cases:
        forget(case, args.again)
        for step in STEPS:
            if step in args.only or step in args.again:
                run_step(case, step)
        folders.setdefault((case.task.name, case.network), []).append(case.folder)
    print_table(folders)


if __name__ == "__main__":
    main()
