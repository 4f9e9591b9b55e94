"""Does the default method's score rank networks as training them alone does?

    python benchmarks/ranking.py DATA --macs 6e6 [--epochs 10] [--alone 2] [--networks 20]

The networks are uniform draws from the search's space, within its limit. Each trains alone, from scratch, and is scored
on test pictures. The search has seen none of them.
"""

import argparse
import json
import random
import tempfile

import netcarve
from netcarve.job import statistics
from netcarve.job.commands.trials import Trials
from netcarve.job.reopening import reopen_search


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--macs", type=float, required=True)
    parser.add_argument("--epochs", type=int, default=10, help="of the search")
    parser.add_argument("--alone", type=int, default=2, help="epochs of each network")
    parser.add_argument("--networks", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rows, rng = [], random.Random(args.seed)
    with tempfile.TemporaryDirectory() as out:
        run = netcarve.search(
            args.data, method="carve", max_macs=args.macs, epochs=args.epochs, seed=args.seed, out=out, progress=False
        )
        with reopen_search(run, None, "cpu", {}) as search:
            trials, space = Trials(search, run.architecture, args.alone, None), search.method.space
            while len(rows) < args.networks:
                pick = space.canonical({label: rng.choice(values) for label, values in search.method.choices.items()})
                if space.meter.fits(pick):
                    rows.append({**search.rate(pick), **space.cost(pick)._asdict(), "architecture": dict(pick)})
                    rows[-1]["accuracy"] = trials.accuracy(pick, len(rows), None)
                    print(json.dumps(rows[-1]), flush=True)
    for key, sign in (("score", 1), ("supernet_loss", -1), ("supernet_accuracy", 1), ("macs", 1), ("params", 1)):
        tau = statistics.kendall([sign * row[key] for row in rows], [row["accuracy"] for row in rows]) or 0
        print("{:18} tau {:.2f} ({:.2f} to {:.2f})".format(key, tau, *statistics.kendall_interval(tau, len(rows))))


if __name__ == "__main__":
    main()
