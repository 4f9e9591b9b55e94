"""Test error at one measured latency and one total wall time.

    python benchmarks/at_latency.py DATA --latency 0.4 [--seconds 300] [--seeds 0 1 2]

plain, resnet, mobilenet   fixed_nets.py, each at the greatest width that measures within the limit
search                     netcarve search --method carve --max-latency
macs                       netcarve search --method carve --max-macs, at the MACs of that plain network

Latency is in ONNX Runtime on one thread, and all entrants' are measured again, in turns, at the end. Scaling the fixed
networks and profiling the machine, which each happen once, are outside the time.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import plain_net
from fixed_nets import FAMILIES, count_macs
from measuring import measure

from netcarve.latency import tables, timing
from netcarve.latency.measure import Deployment

ENTRANTS = ("plain", "search", "macs", "resnet", "mobilenet")


def in_turns(runs: list) -> list[float]:
    return [*map(min, zip(*([timing.median_ms(run, 0.015) for run in runs] for _ in range(5))))]


def widest(family: str, shape: tuple[int, ...], limit: float) -> int:
    """Every width is tried, since a multiple of eight can be quicker than a narrower network."""
    widths, runs = [], []
    for width in range(2, 129, 2 if family == "mobilenet" else 1):
        widths.append(width)
        runs.append(Deployment().timed_call(FAMILIES[family](shape[0], width, 10), shape))
        if timing.median_ms(runs[-1], 0.01) > 2.5 * limit:
            break
    return max((width for width, ms in zip(widths, in_turns(runs)) if ms <= limit), default=widths[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--latency", type=float, required=True, help="in milliseconds")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--once", nargs="*", choices=ENTRANTS[2:], default=[], help="those that get only the first seed"
    )
    args = parser.parse_args()
    shape = tuple(plain_net.read_split(args.data, train=False)[0].shape[1:])
    tables.own_table(Deployment(), lambda _: None)
    widths = {family: widest(family, shape, args.latency) for family in FAMILIES}
    plain_macs = count_macs(plain_net.network(shape[0], widths["plain"], 10), shape)
    limits = {
        "search": ["--method", "carve", "--max-latency", args.latency],
        "macs": ["--method", "carve", "--max-macs", plain_macs],
    }

    rows, runs = [], []
    for seed, entrant in ((seed, entrant) for seed in args.seeds for entrant in ENTRANTS):
        if entrant in args.once and seed != args.seeds[0]:
            continue
        if entrant in FAMILIES:
            flags = ["--width", widths[entrant], "--seconds", args.seconds, "--seed", seed]
            result = json.loads(measure(Path(__file__).with_name("fixed_nets.py"), entrant, args.data, *flags).output)
            runs.append(Deployment().timed_call(FAMILIES[entrant](shape[0], widths[entrant], 10), shape))
        else:
            with tempfile.TemporaryDirectory() as out:
                flags = [*limits[entrant], "--time", args.seconds, "--seed", seed, "--device", "cpu", "--out", out]
                measure("-m", "netcarve", "search", args.data, *flags)
                result = json.loads(Path(out, "result.json").read_text())
                result["accuracy"] = result["accuracy"]["test"]
                runs.append(timing.one_picture(Path(out, "model", "model.onnx").read_bytes(), 1))
        kept = {key: result.get(key) for key in ("accuracy", "macs", "epochs", "width", "seconds", "warnings")}
        rows.append({"entrant": entrant, "seed": seed, **kept})
        print(json.dumps(rows[-1]), flush=True)

    latencies = in_turns(runs)
    for entrant in ENTRANTS:
        own = [(100 * (1 - row["accuracy"]), ms) for row, ms in zip(rows, latencies) if row["entrant"] == entrant]
        each = ", ".join(f"{error:.2f}% at {ms:.3f} ms" for error, ms in own)
        print(f"{entrant:9} error {statistics.mean(error for error, _ in own):.2f}% ({each})")


if __name__ == "__main__":
    main()
