"""Training speed of two single-thread processes against one, and what they send each other.

    python benchmarks/processes.py DATA [--macs 17e6] [--epochs 1] [--rounds 3] [--device cpu]

Both train the default network at the same global batch. The time is that of the whole training phase, with its
batches, updates, progress scores and checkpoints.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from measuring import measure

RUN = """
import sys, netcarve
from netcarve.engine.processes import Team
sent, add_up = [], Team.add_up
Team.add_up = lambda self, flat: sent.append(flat.nbytes) or add_up(self, flat)
data, macs, epochs, device, count, out = sys.argv[1:]
netcarve.train(
    data, "default", max_macs=macs, epochs=int(epochs), device=device, devices=int(count), out=out, progress=False
)
print(sum(sent))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--macs", default="17e6")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    speeds: dict[int, list[float]] = {1: [], 2: []}
    for _ in range(args.rounds):
        for count, found in speeds.items():
            with tempfile.TemporaryDirectory() as out:
                sent = int(measure("-c", RUN, args.data, args.macs, args.epochs, args.device, count, out).output)
                events = map(json.loads, Path(out, "events.jsonl").read_text().splitlines())
                began = {event["phase"]: event["seconds"] for event in events if event["event"] == "phase"}
                recipe = json.loads(Path(out, "settings.json").read_text())["recipe"]
            steps, batch = recipe["steps"], recipe["batch_size"]
            found.append(steps * batch / (began["export"] - began["train"]))
            print(
                f"{count}: {found[-1]:,.0f} pictures/s at batch {batch}, {sent / steps / 1e6:.2f} MB a step", flush=True
            )
    print(f"ratio of the medians: {statistics.median(speeds[2]) / statistics.median(speeds[1]):.2f}x")


if __name__ == "__main__":
    main()
