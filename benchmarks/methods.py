"""What each method picks in equal time, by a table's true accuracies.

    python benchmarks/methods.py CIFAR_DIR TABLE [--macs 56e6] [--seconds 60] [--seeds 0 1 2] [--methods spos darts ...]

Every search runs on real CIFAR-10 with its default options, and stops at its pick. With `--workers` above one, that
many run at once, on one thread each.
"""

import argparse
import json
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor

from measuring import measure, print_row

METHODS = "spos fairnas sandwich enas darts betadarts dartspt drnas gdas proxyless naswot synflow params"


def with_error(values: list[float]) -> str:
    """Return the mean, and its standard error over the seeds."""
    if len(values) < 2:
        return "".join(f"{value:.2f}" for value in values)
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values) / len(values) ** 0.5:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("table")
    parser.add_argument("--space", choices=("macro", "nb201"), default="macro")
    parser.add_argument("--macs", type=float)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", default=METHODS.split())
    parser.add_argument("--samples", type=int, default=100, help="networks that each search ranks")
    parser.add_argument("--set", action="append", default=[], help="an option of the space")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    if args.workers > 1:
        os.environ["OMP_NUM_THREADS"] = "1"

    def run(task: tuple[int, str]) -> dict:
        seed, method = task
        flags = ["--space", args.space, "--method", method, "--time", args.seconds, "--seed", seed, "--device", "cpu"]
        flags += [word for option in ("share=1", *args.set) for word in ("--set", option)]
        flags += ["--max-macs", int(args.macs)] if args.macs else []
        with tempfile.TemporaryDirectory() as out:
            wall = measure("-m", "netcarve", "search", args.data, *flags, "--out", out).seconds
            scored = measure("-m", "netcarve", "bench", args.table, "--run", out, "--samples", args.samples, "--json")
        print(json.dumps(row := {"seed": seed, "wall": round(wall), **json.loads(scored.output)}), flush=True)
        return row

    with ThreadPoolExecutor(args.workers) as pool:
        rows = list(pool.map(run, [(seed, method) for seed in args.seeds for method in args.methods]))
    for method in args.methods:
        own = [row for row in rows if row["method"] == method]
        picks, taus = ([row[key] for row in own if row[key] is not None] for key in ("accuracy", "tau"))
        print_row(method, with_error(picks), with_error(taus), " ".join(row["code"] for row in own))
    print({key: rows[0][key] for key in ("best", "largest", "random", "macs_tau")})


if __name__ == "__main__":
    main()
