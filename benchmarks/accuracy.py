"""Does the search pay for itself? Test error at one MACs limit and one total wall time.

    python benchmarks/accuracy.py DATA --macs 17e6 [--seconds 300] [--seeds 0 1 2] [--entrants plain search]
    python benchmarks/accuracy.py DATA --entrants carve search

plain    plain_net.py, a well-tuned fixed network
search   netcarve search
carve    netcarve search --method carve, which never starts from pretrained weights
default  netcarve train --arch default: the centre of the space, with no search
random   a uniform draw from the networks of the same space within the limit, trained by the same recipe

The first entrant is the baseline. They take turns within each seed, so that a machine's slow spells fall on all.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from measuring import measure

ENTRANTS = ("plain", "search", "carve", "default", "random")
NEED_A_LIMIT = {"plain", "random"}
DRAW = """
import random, sys
from netcarve.models.space import Shapes
from netcarve.limits import Limits
from netcarve.models import elastic
from netcarve import inspect
from netcarve.models.elastic import scaling
from netcarve.space import Architecture
data, macs, dice = inspect(sys.argv[1]), int(sys.argv[2]), random.Random(int(sys.argv[3]))
task = Shapes(tuple(data["input_shape"]), len(data["classes"]))
options = scaling.options_around(scaling.reference(task, Limits(macs)))
while elastic.cost(pick := {label: dice.choice(values) for label, values in options.items()}, *task).macs > macs:
    pass
Architecture(pick).save(sys.argv[4])
"""


def run(entrant: str, data: Path, macs: int | None, seconds: float, seed: int) -> dict:
    if entrant == "plain":
        script = Path(__file__).with_name("plain_net.py")
        done = measure(script, data, "--macs", macs, "--seconds", seconds, "--seed", seed)
        result = json.loads(done.output)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            pick, out = Path(scratch, "pick.json"), Path(scratch, "run")
            if entrant == "random":
                measure("-c", DRAW, data, macs, seed, pick)
            commands = {
                "search": ["search"],
                "carve": ["search", "--method", "carve"],
                "default": ["train", "--arch", "default"],
                "random": ["train", "--arch", pick],
            }
            flags = ["--time", seconds, "--seed", seed, "--device", "cpu", "--out", out]
            if macs:
                flags += ["--max-macs", macs]
            done = measure("-m", "netcarve", *commands[entrant], data, *flags)
            result = json.loads((out / "result.json").read_text())
            result["accuracy"] = result["accuracy"]["test"]
            result["planned_mb"] = json.loads((out / "settings.json").read_text())["memory"]["peak"] // 10**6
    kept = {key: result.get(key) for key in ("planned_mb", "accuracy", "macs", "epochs", "architecture")}
    return {"entrant": entrant, "seed": seed, "wall": round(done.seconds, 1), "peak_mb": done.peak // 10**6, **kept}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--macs", type=lambda text: int(float(text)))
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=ENTRANTS)
    args = parser.parse_args()
    if not args.macs and NEED_A_LIMIT.intersection(args.entrants):
        parser.error("The entrants plain and random need --macs.")

    errors: dict[str, list[float]] = {entrant: [] for entrant in args.entrants}
    for seed in args.seeds:
        for entrant, found in errors.items():
            row = run(entrant, args.data, args.macs, args.seconds, seed)
            found.append(100 * (1 - row["accuracy"]))
            print(json.dumps(row), flush=True)
    baseline = args.entrants[0]
    for entrant, found in errors.items():
        mean, each = statistics.mean(found), ", ".join(f"{error:.2f}" for error in found)
        change = mean / statistics.mean(errors[baseline]) - 1
        print(f"{entrant:8} error {mean:.2f}% ({each}), {change:+.1%} on {baseline}")


if __name__ == "__main__":
    main()
