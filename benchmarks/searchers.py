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
MOST_TRIALS = 10  # times the evaluations


def tpe(table, allowed, evaluations, seed):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    best, scored = max(table.validation[a] for a in allowed), {}
    for _ in range(MOST_TRIALS * evaluations):
        trial = study.ask()
        new = Architecture({label: trial.suggest_categorical(label, values) for label, values in table.options.items()})
        if new in allowed:
            scored[new] = table.validation[new]
        study.tell(trial, scored.get(new, 0.0))
        if len(scored) == evaluations or scored.get(new) == best:  # once it has the best, its pick cannot change
            break
    return list(scored)


def compare(title, table, allowed, evaluations, seeds):
    print(f"\n{title}: {len(allowed):,} architectures, best {max(table.validation[a] for a in allowed):.3f}")
    results = {}
    for name in [*SEARCHERS, "tpe"]:
        start = time.process_time()
        if name == "tpe":
            runs = [tpe(table, allowed, evaluations, seed) for seed in seeds]
        else:
            runs = histories(SEARCHERS[name], table, allowed, evaluations, seeds)
        results[name] = r = summary(table, allowed, runs)
        best = max(table.validation[a] for a in allowed)
        short = sum(len(run) < evaluations and max(table.validation[a] for a in run) < best for run in runs)
        print(
            f"  {name:12} regret {r['regret']:.3f} ± {r['regret_error']:.3f}  found best {r['found_best']:6.1%}  "
            f"test {r['test']:.3f} ± {r['test_std']:.3f}  test regret {r['test_regret']:.3f}  "
            f"{1000 * (time.process_time() - start) / sum(map(len, runs)):.2f} ms an evaluation  {short} cut short",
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
    asked = parser.parse_args()
    budget = asked.evaluations, range(asked.first_seed, asked.first_seed + asked.seeds)
    default = next(name for name, searcher in SEARCHERS.items() if searcher is DEFAULT_SEARCHER)

    for dataset in ("cifar10", "cifar100", "imagenet16"):
        table = read_table(asked.data / "nas_bench_201.csv.gz", dataset)
        results = compare(f"NAS-Bench-201, {dataset}", table, within(table), *budget)
        if target := TEST_TARGETS.get(dataset):
            verdict(f"test accuracy of at least {target}", results[default]["test"] >= target)
            verdict("lower regret than TPE", results[default]["regret"] < results["tpe"]["regret"])

    table = read_table(asked.data / "nas_bench_201.csv.gz", "cifar10")
    latency = read_latency(asked.data / "nas_bench_201_latency.csv.gz", "raspi4", table)
    for name, part in (("median", 2), ("lower quartile", 4)):
        limit = sorted(latency.values())[len(latency) // part]
        allowed = within(table, max_latency=limit, latency=latency)
        results = compare(f"NAS-Bench-201, cifar10, Raspberry Pi 4 within {limit} ms ({name})", table, allowed, *budget)
        ratio = results[default]["regret"] / results["random"]["regret"]
        verdict(f"at most half the regret of random search ({ratio:.2f} of it)", ratio <= 0.5)

    table = read_table(asked.data / "nas_bench_macro.csv.gz")
    compare("NAS-Bench-Macro, on test accuracy", table, within(table), *budget)


if __name__ == "__main__":
    main()
