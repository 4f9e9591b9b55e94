"""Every built-in searcher and Optuna's TPE on the tables of NAS-Bench-201 and NAS-Bench-Macro.

python benchmarks/searchers.py DATA_DIR        (needs `pip install optuna`)

TPE has Optuna's default settings. Like the built-in searchers it pays only for distinct architectures within the limit:
a repeat is told its score for free, and one over the limit is told a score of zero for free.
"""

import argparse
import time
from pathlib import Path

from netcarve.bench.limits import within
from netcarve.bench.regret import histories, summary
from netcarve.bench.table import read_latency, read_table
from netcarve.methods.searchers import DEFAULT_SEARCHER, SEARCHERS
from netcarve.space import Architecture

TEST_TARGETS = {"cifar10": 94.3, "cifar100": 73.45}
TRIALS_PER_EVALUATION = 10  # TPE stops after so many, since repeats are free


def best_of(table, architectures):
    return max(table.validation[architecture] for architecture in architectures)


def tpe(table, allowed, evaluations, seed):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    best = best_of(table, allowed)
    scored = {}
    for _ in range(TRIALS_PER_EVALUATION * evaluations):
        trial = study.ask()
        choices = {label: trial.suggest_categorical(label, values) for label, values in table.options.items()}
        candidate = Architecture(choices)
        if candidate in allowed:
            scored[candidate] = table.validation[candidate]
        study.tell(trial, scored.get(candidate, 0.0))
        if len(scored) == evaluations or scored.get(candidate) == best:  # with the best, its pick cannot change
            break
    return list(scored)


def compare(title, table, allowed, evaluations, seeds):
    best = best_of(table, allowed)
    print(f"\n{title}: {len(allowed):,} architectures, best {best:.3f}")
    results = {}
    for name in [*SEARCHERS, "tpe"]:
        start = time.process_time()
        if name == "tpe":
            runs = [tpe(table, allowed, evaluations, seed) for seed in seeds]
        else:
            runs = histories(SEARCHERS[name], table, allowed, evaluations, seeds)
        results[name] = result = summary(table, allowed, runs)
        cut_short = [run for run in runs if len(run) < evaluations and best_of(table, run) < best]
        milliseconds = 1000 * (time.process_time() - start) / sum(map(len, runs))
        print(
            f"  {name:12} regret {result['regret']:.3f} ± {result['regret_error']:.3f}  "
            f"found best {result['found_best']:6.1%}  test {result['test']:.3f} ± {result['test_std']:.3f}  "
            f"test regret {result['test_regret']:.3f}  {milliseconds:.2f} ms an evaluation  {len(cut_short)} cut short",
            flush=True,
        )
    return results


def verdict(claim, met):
    print(f"  target: {claim}: {'met' if met else 'MISSED'}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--evaluations", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0, help="tune from 1000 up, and report from 0")
    args = parser.parse_args()
    evaluations = args.evaluations
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    default = next(name for name, searcher in SEARCHERS.items() if searcher is DEFAULT_SEARCHER)

    for dataset in ("cifar10", "cifar100", "imagenet16"):
        table = read_table(args.data / "nas_bench_201.csv.gz", dataset)
        results = compare(f"NAS-Bench-201, {dataset}", table, within(table), evaluations, seeds)
        if target := TEST_TARGETS.get(dataset):
            verdict(f"test accuracy of at least {target}", results[default]["test"] >= target)
            verdict("lower regret than TPE", results[default]["regret"] < results["tpe"]["regret"])

    table = read_table(args.data / "nas_bench_201.csv.gz", "cifar10")
    latency = read_latency(args.data / "nas_bench_201_latency.csv.gz", "raspi4", table)
    for name, divisor in (("median", 2), ("lower quartile", 4)):
        limit = sorted(latency.values())[len(latency) // divisor]
        allowed = within(table, max_latency=limit, latency=latency)
        title = f"NAS-Bench-201, cifar10, Raspberry Pi 4 within {limit} ms ({name})"
        results = compare(title, table, allowed, evaluations, seeds)
        ratio = results[default]["regret"] / results["random"]["regret"]
        verdict(f"at most half the regret of random search ({ratio:.2f} of it)", ratio <= 0.5)

    table = read_table(args.data / "nas_bench_macro.csv.gz")
    compare("NAS-Bench-Macro, on test accuracy", table, within(table), evaluations, seeds)


if __name__ == "__main__":
    main()
