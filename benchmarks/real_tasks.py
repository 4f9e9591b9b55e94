"""The default search against what an engineer would do instead, in equal time and within equal latency.

    python benchmarks/real_tasks.py TASKS_DIR --work FOLDER [--tasks clothing ...] [--seconds 120] [--seeds 0 1 2]

real_task_sources.py makes the tasks. Every entrant has a process of its own, the same seconds and all of train/.
Loading counts as time spent, and the test does not.

    resnet18, lite0   stock_finetune.py. The slower one's latency is the limit of the others.
    auto              netcarve search, whose time includes starting Python, exporting and timing the result
    fixed             netcarve's training of the one configuration that is best on average, with no search
    unlabelled        auto, with the task's unlabelled pictures
    teacher           teacher.py, which has no limit on time or latency

Results go to FOLDER/TASK/SECONDS/seedN/ENTRANT.json. A case that has all its entrants is skipped. An unfinished one
keeps only what ran on a machine like this one, so that every comparison is between equals.
"""

import argparse
import itertools
import json
import platform
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from measuring import measure, print_row

SHARED = ("clothing", "grocery", "signs", "steel", "spoken")
TUNED_ON = ("aerial", "letters")
HELD_OUT = ("cells", "flowers", "shapes", "brains")
GROUPS = {"the first five": SHARED, "the further ones that were tuned on": TUNED_ON, "those held out": HELD_OUT}
NO_MIRROR = ("signs", "spoken", "letters")  # the stock fine-tunes are told this, and the search is not
STOCK = ("resnet18", "lite0")
ENTRANTS = (*STOCK, "auto", "fixed", "unlabelled", "teacher")
HERE = Path(__file__).parent


class Case(NamedTuple):
    task: Path
    seconds: int
    seed: int
    work: Path

    def file(self, entrant: str) -> Path:
        return self.work / self.task.name / str(self.seconds) / f"seed{self.seed}" / f"{entrant}.json"

    def result(self, entrant: str) -> dict:
        return json.loads(self.file(entrant).read_text())

    @property
    def limit_ms(self) -> float:
        return max(self.result(entrant)["latency_ms"] for entrant in STOCK)


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = dict(map(str.strip, line.split(":", 1)) for line in lines if ":" in line)
    return f"{fields.get('model name', platform.processor())} {fields.get('cpu family')}/{fields.get('model')}"


def run_stock(case: Case, network: str) -> dict:
    flags = ["--net", network, "--seconds", case.seconds, "--seed", case.seed]
    if case.task.name in NO_MIRROR:
        flags.append("--no-mirror")
    return json.loads(measure(HERE / "stock_finetune.py", case.task, *flags).output)


def run_fixed(case: Case) -> dict:
    flags = ["--seconds", case.seconds, "--seed", case.seed, "--max-latency", case.limit_ms]
    return json.loads(measure(HERE / "fixed_configuration.py", case.task, *flags).output)


def search_and_evaluate(task: Path, split: str, *flags: object) -> dict:
    """Search a task's training pictures, and measure the result on another of its folders.

    The search gets a fresh copy of the pictures, so that netcarve has none of them decoded in its cache.
    """
    with tempfile.TemporaryDirectory() as scratch:
        pictures = shutil.copytree(task / "train", Path(scratch, "pictures"))
        out = Path(scratch, "run")
        always = ["--no-test", "--metric", "accuracy", "--device", "cpu", "--out", out]
        command = measure("-m", "netcarve", "search", pictures, *always, *flags)
        result = json.loads((out / "result.json").read_text())
        tested = json.loads(measure("-m", "netcarve", "evaluate", out, task / split, "--json").output)
    reported = {key: result[key] for key in ("latency_ms", "precision", "epochs", "selection")}
    return {"accuracy": tested["accuracy"], "seconds": round(command.seconds, 1), **reported}


def run_search(case: Case, *more: object) -> dict:
    flags = ["--time", f"{case.seconds}s", "--max-latency", f"{case.limit_ms}ms", "--seed", case.seed]
    return search_and_evaluate(case.task, "test", *flags, *more)


def run_entrant(case: Case, entrant: str) -> dict:
    if entrant in STOCK:
        return run_stock(case, entrant)
    if entrant == "fixed":
        return run_fixed(case)
    if entrant == "teacher":
        return json.loads(measure(HERE / "teacher.py", case.task).output)
    if entrant == "auto":
        return run_search(case)
    with tempfile.TemporaryDirectory() as scratch:
        return run_search(case, "--unlabelled", shutil.copytree(case.task / "unlabelled", Path(scratch, "pictures")))


def run_case(case: Case, entrants: list[str]) -> None:
    if all(case.file(entrant).exists() for entrant in entrants):
        return
    for entrant in entrants:
        file = case.file(entrant)
        if not file.exists() or case.result(entrant)["machine"] != machine():
            result = run_entrant(case, entrant) | {"machine": machine()}
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(result) + "\n")
            print(case.task.name, case.seed, entrant, f"{result['accuracy']:.1%}", file=sys.stderr, flush=True)


def error(cases: list[Case], entrant: str) -> float:
    """Return an entrant's mean test error, in percent."""
    return statistics.mean(100 * (1 - case.result(entrant)["accuracy"]) for case in cases)


def ratio(ours: float, theirs: float) -> float:
    """Compare two errors. A point is added to each, so that a task that is all but solved cannot decide the mean."""
    return (ours + 1) / (theirs + 1)


def print_table(by_task: dict[str, list[Case]], entrants: list[str]) -> None:
    heading = ["Task", *entrants, "auto over the better stock one", "Its latency over the limit", "Its seconds"]
    rows = [heading, ["---"] * len(heading)]
    ratios: dict[str, dict[str, float]] = {"the better stock one": {}, "fixed": {}}
    for task, cases in by_task.items():
        ours = error(cases, "auto")
        ratios["the better stock one"][task] = ratio(ours, min(error(cases, entrant) for entrant in STOCK))
        if "fixed" in entrants:
            ratios["fixed"][task] = ratio(ours, error(cases, "fixed"))
        latency = max(case.result("auto")["latency_ms"] / case.limit_ms for case in cases)
        seconds = max(case.result("auto")["seconds"] for case in cases)
        errors = [f"{error(cases, entrant):.1f}" for entrant in entrants]
        rows.append([task, *errors, f"{ratios['the better stock one'][task]:.2f}", f"{latency:.2f}", f"{seconds:.0f}"])
    for row in rows:
        print_row(*row)
    for (baseline, of_task), (group, tasks) in itertools.product(ratios.items(), GROUPS.items()):
        if values := [of_task[task] for task in tasks if task in of_task]:
            print(f"auto over {baseline}, on {len(values)} of {group}: {statistics.geometric_mean(values):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="TASKS_DIR")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", default=[*SHARED, *TUNED_ON, *HELD_OUT])
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--also", nargs="*", choices=ENTRANTS[3:], default=["fixed"], help="further entrants")
    args = parser.parse_args()

    entrants = [*STOCK, "auto", *args.also]
    by_task = {
        task: [Case(args.folder.absolute() / task, args.seconds, seed, args.work) for seed in args.seeds]
        for task in args.tasks
    }
    measure("-m", "netcarve", "profile", "--here")  # a machine is profiled once, so no search should pay for it
    for case in sorted(itertools.chain(*by_task.values()), key=lambda case: case.seed):
        run_case(case, entrants)
    print_table(by_task, entrants)


if __name__ == "__main__":
    main()
