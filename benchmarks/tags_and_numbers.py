"""netcarve on tags and on numbers, against stock fine-tunes with the same loss, time and latency.

    python benchmarks/table_task_sources.py NAME REPOSITORY TASKS_DIR
    python benchmarks/tags_and_numbers.py TASKS_DIR --work FOLDER [--seconds 60] [--seeds 0 1 2] [--split spare]

Each case runs on one core, beside another on each further core. Its figures stay in FOLDER, and are not made again.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from measuring import measure, on_each_core, print_row
from table_task_sources import SOURCES

from netcarve.tasks import MultiLabel, Regression

STOCK = ("resnet18", "lite0")
NO_CROP = ("platelets",)  # the stock fine-tunes are told this, and the search is not
FIGURES = {"multilabel": ("mean_average_precision", "f1_micro"), "regression": ("mae", "r2")}


def run_stock(task: Path, network: str, flags: list, split: str) -> dict:
    kind = SOURCES[task.name].task
    flags = [*flags, "--task", kind, "--net", network, "--split", split]
    if task.name in NO_CROP:
        flags.append("--no-crop")
    found = json.loads(measure(Path(__file__).with_name("stock_finetune.py"), task, *flags).output)
    outputs, labels = torch.tensor(found.pop("outputs")), np.array(found.pop("labels"))
    names = [str(column) for column in range(labels.shape[1])]
    return found | (MultiLabel(names) if kind == "multilabel" else Regression(names, "values")).metrics(outputs, labels)


def run_search(task: Path, flags: list, split: str) -> dict:
    with tempfile.TemporaryDirectory() as out:
        measure("-m", "netcarve", "search", task / "train", *flags, "--task", SOURCES[task.name].task, "--out", out)
        result = json.loads(Path(out, "result.json").read_text())
        tested = measure("-m", "netcarve", "evaluate", out, task / split, "--no-near-duplicates", "--json")
    return json.loads(tested.output) | {key: result[key] for key in ("latency_ms", "epochs", "architecture")}


def run_case(task: Path, seed: int, seconds: float, split: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for network in STOCK:
        if not (path := folder / f"{network}.json").exists():
            path.write_text(json.dumps(run_stock(task, network, ["--seconds", seconds, "--seed", seed], split)))
    limit = max(json.loads((folder / f"{network}.json").read_text())["latency_ms"] for network in STOCK)
    if not (path := folder / "search.json").exists():
        flags = ["--time", seconds, "--seed", seed, "--max-latency", limit, "--no-test"]
        path.write_text(json.dumps(run_search(task, flags, split)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", nargs="+", default=list(SOURCES))
    parser.add_argument("--split", default="test")
    parser.add_argument("--here", action="store_true", help="measure in this process, and print nothing")
    args = parser.parse_args()

    def folder_of(task: str, seed: int) -> Path:
        return args.work / f"{task}-{args.split}-{args.seconds:g}-{seed}"

    cases = [(task, seed) for seed in args.seeds for task in args.tasks]
    if args.here:
        for task, seed in cases:
            run_case(args.folder / task, seed, args.seconds, args.split, folder_of(task, seed))
        return
    flags = [args.folder, "--work", args.work, "--seconds", args.seconds, "--split", args.split, "--here"]
    on_each_core([[__file__, *flags, "--tasks", task, "--seeds", seed] for task, seed in cases])
    print_row("task", "figure", *STOCK, "search")
    for task in args.tasks:
        for key in (*FIGURES[SOURCES[task].task], "latency_ms", "epochs"):
            cells = []
            for entrant in (*STOCK, "search"):
                files = [folder_of(task, seed) / f"{entrant}.json" for seed in args.seeds]
                values = [json.loads(file.read_text())[key] for file in files]
                cells.append(f"{statistics.mean(values):.3g} ({min(values):.3g} to {max(values):.3g})")
            print_row(task, key, *cells)


if __name__ == "__main__":
    main()
