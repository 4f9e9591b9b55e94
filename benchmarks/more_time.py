"""Whether more time makes the default search worse on a small task, or only seems to on its one test split.

    python benchmarks/more_time.py TASKS_DIR/brains [--seconds 30 120] [--splits 5] [--max-latency 5ms]

The task's pictures are dealt anew into train/ and test/, which keep their sizes, and each deal is searched with both
budgets. Use it only on a task whose pictures are independent: it ignores any people or places that they share.
"""

import argparse
import random
import shutil
import statistics
import tempfile
from pathlib import Path

from measuring import print_row
from real_tasks import search_and_evaluate


def deal(task: Path, seed: int, out: Path) -> None:
    for folder in sorted((task / "train").iterdir()):
        train = sorted(folder.iterdir())
        pictures = train + sorted((task / "test" / folder.name).iterdir())
        random.Random(seed).shuffle(pictures)
        for split, share in (("train", pictures[: len(train)]), ("test", pictures[len(train) :])):
            (out / split / folder.name).mkdir(parents=True)
            for picture in share:
                shutil.copy(picture, out / split / folder.name)


def error(task: Path, seconds: int, seed: int, limit: str) -> float:
    found = search_and_evaluate(task, "test", "--time", f"{seconds}s", "--max-latency", limit, "--seed", seed)
    return 100 * (1 - found["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("--seconds", type=int, nargs=2, default=[30, 120])
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--max-latency", default="5ms")
    args = parser.parse_args()

    print_row("Split", *(f"{seconds} seconds" for seconds in args.seconds))
    print_row("---", "---", "---")
    changes = []
    for seed in range(args.splits):
        with tempfile.TemporaryDirectory() as scratch:
            deal(args.task, seed, Path(scratch))
            first, second = (error(Path(scratch), seconds, seed, args.max_latency) for seconds in args.seconds)
        print_row(str(seed), f"{first:.1f}", f"{second:.1f}")
        changes.append(second - first)
    standard_error = statistics.stdev(changes) / len(changes) ** 0.5
    print(f"The error changes by {statistics.mean(changes):+.1f} points (standard error {standard_error:.1f}).")


if __name__ == "__main__":
    main()
