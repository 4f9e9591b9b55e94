"""How well do the measured blocks predict whole networks?

    python benchmarks/latency.py [--runtime onnxruntime] [--networks 60]

It measures a fresh table. The networks are uniform draws from the default space, for three inputs and limits that the
table's own networks do not share.

scaled   as a search on this machine predicts: by the table, scaled by a measurement of the space's centre
table    by the table alone, as for another device
MACs     the baseline: MACs, times the best single rate for these very networks
"""

import argparse
import os
import random
import statistics
import tempfile

import numpy as np

from netcarve.latency import fitting, tables, timing
from netcarve.latency.measure import RUNTIMES, Deployment, inference
from netcarve.limits import Limits
from netcarve.models import elastic
from netcarve.models.elastic import scaling
from netcarve.models.space import Shapes

TASKS = (((1, 28, 28), 4e6), ((3, 32, 32), 12e6), ((3, 96, 96), 40e6))


def report(name: str, predicted: np.ndarray, measured: np.ndarray) -> None:
    errors = np.abs(predicted / measured - 1)
    spearman = np.corrcoef(predicted.argsort().argsort(), measured.argsort().argsort())[0, 1]
    near = (errors <= 0.1).mean()
    print(f"  {name:7} within 10%: {near:4.0%}, median error {np.median(errors):5.1%}, Spearman {spearman:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runtime", choices=RUNTIMES, default=RUNTIMES[0])
    parser.add_argument("--networks", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    deployment, dice = Deployment(args.runtime), random.Random(args.seed)
    with tempfile.TemporaryDirectory() as os.environ["NETCARVE_CACHE"]:
        predictor = fitting.fit_predictor(tables.own_table(deployment, lambda _: None)[0])

    for shape, macs in TASKS:
        task = Shapes(shape, 10)
        options = scaling.options_around(centre := scaling.reference(task, Limits(int(macs))))
        paths = [{label: dice.choice(values) for label, values in options.items()} for _ in range(args.networks)]
        paths.append(centre)
        runs = [deployment.timed_call(elastic.network(path, shape, 10), shape) for path in paths]
        with inference(deployment.threads):
            measured = np.min([[timing.median_ms(run, 0.02) for run in runs] for _ in range(6)], 0)
        predicted = np.array([predictor(elastic.blocks(path, shape, 10)) for path in paths])
        scale, predicted, measured = measured[-1] / predicted[-1], predicted[:-1], measured[:-1]
        counted = np.array([elastic.cost(path, *task).macs for path in paths[:-1]])
        print(f"{shape}, {measured.min():.2f} to {measured.max():.2f} ms")
        report("scaled", scale * predicted, measured)
        report("table", predicted, measured)
        report("MACs", counted * statistics.median(measured / counted), measured)


if __name__ == "__main__":
    main()
