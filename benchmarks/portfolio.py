"""Trains some fixed configurations on the tasks that the method auto was tuned on, and the method itself.

    python benchmarks/portfolio.py TASKS_DIR --results FILE.json [--seconds 60] [--tasks clothing ...]

real_task_sources.py makes the tasks. All is measured on their spare pictures, and never on a test split. The table
shows which configuration is best on average, and how far auto is from each task's best. A repeated call carries on.
"""

import argparse
import json
import statistics
from pathlib import Path

from measuring import measure, print_row
from real_tasks import search_and_evaluate

TASKS = ("clothing", "grocery", "aerial", "steel", "solar", "signs", "letters", "speakers")
CONFIGURATIONS = {
    "V4, 224": "--backbone mobilenetv4_small --side 224",
    "V4, 224, mirror": "--backbone mobilenetv4_small --side 224 --mirror",
    "V3, 224": "--backbone mobilenetv3_large --side 224",
    "V4 short, 160": "--backbone mobilenetv4_small --side 160 --short",
    "V4 short, 96": "--backbone mobilenetv4_small --side 96 --short",
}
AUTO = "auto"


def accuracy(task: Path, entrant: str, seconds: int) -> float:
    if entrant == AUTO:
        return search_and_evaluate(task, "spare", "--time", f"{seconds}s")["accuracy"]
    flags = ["--seconds", seconds, "--split", "spare", *CONFIGURATIONS[entrant].split()]
    return json.loads(measure(Path(__file__).with_name("fixed_configuration.py"), task, *flags).output)["accuracy"]


def print_table(errors: dict[str, dict[str, float]]) -> None:
    """A row for each entrant. Its mean is geometric, with a point added to each error and then taken off."""
    rows = [["Configuration", *errors, "Mean"], ["---"] * (len(errors) + 2)]
    by_entrant = {entrant: [of_task[entrant] for of_task in errors.values()] for entrant in (*CONFIGURATIONS, AUTO)}
    by_entrant["the best for each task"] = [min(map(of_task.get, CONFIGURATIONS)) for of_task in errors.values()]
    for entrant, values in by_entrant.items():
        mean = statistics.geometric_mean(value + 1 for value in values) - 1
        rows.append([entrant, *(f"{value:.1f}" for value in (*values, mean))])
    for row in rows:
        print_row(*row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks_dir", type=Path)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    args = parser.parse_args()
    errors = json.loads(args.results.read_text()) if args.results.exists() else {}
    for task in args.tasks:
        for entrant in (*CONFIGURATIONS, AUTO):
            if entrant not in errors.setdefault(task, {}):
                errors[task][entrant] = 100 * (1 - accuracy(args.tasks_dir / task, entrant, args.seconds))
                args.results.write_text(json.dumps(errors, indent=1))
    print_table({task: errors[task] for task in args.tasks})


if __name__ == "__main__":
    main()
