"""Training speed of two single-thread processes against one, and what they send each other.

    python benchmarks/processes.py DATA [--macs 17e6] [--epochs 10] [--steps 200] [--rounds 3] [--device cpu]

Both run `netcarve train --arch default` at the same global batch, and are stopped after some steps. Those steps are
timed whole, with their batches, updates, progress scores and checkpoints.

It also times the host's work on one batch in each of several processes that have 1,024 pictures each. The meta device
stands in for a card, so that only the host works.
"""

import argparse
import json
import os
import statistics
import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch
from measuring import measure

from netcarve.batch_parts import Place
from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Split

RUN = """
import contextlib, sys, time, netcarve
from netcarve.engine.processes import Team
from netcarve.job.supervisor import RunSupervisor

data, macs, epochs, steps, device, count, out = sys.argv[1:]
sent, ends, add_up, pause = [0], [], Team.add_up, RunSupervisor.pause

def timed(self):
    ends.append(time.perf_counter())
    if len(ends) > int(steps):
        self.stop.set()
    pause(self)

Team.add_up, RunSupervisor.pause = lambda self, flat: sent.append(flat.nbytes) or add_up(self, flat), timed
with contextlib.suppress(KeyboardInterrupt):
    given = {"max_macs": macs, "epochs": int(epochs), "device": device, "devices": int(count), "out": out}
    netcarve.train(data, "default", progress=False, **given)
print((ends[-1] - ends[0]) / (len(ends) - 1), sum(sent) / len(ends))
"""


def host_seconds(processes: int) -> float:
    count = 200_000
    split = Split(np.zeros((64, 32, 32, 3), np.uint8), np.arange(count) % 64, np.zeros(count, int))
    feed = Feed(split.take(slice(64)), torch.device("meta"), [0.5] * 3, [0.25] * 3, resident=True)
    feed.split = split
    batches = feed.training(1024 * processes, Augmentation(True, 2, 0.5), 0, 0, Place(0, processes))
    next(batches)
    return timeit.timeit(lambda: next(batches), number=50) / 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--macs", default="17e6")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    for count in (1, 8, 64):
        print(f"{count} processes: the host plans a batch in {1000 * host_seconds(count):.1f} ms")
    speeds: dict[int, list[float]] = {1: [], 2: []}
    for _ in range(args.rounds):
        for count, found in speeds.items():
            with tempfile.TemporaryDirectory() as out:
                done = measure("-c", RUN, args.data, args.macs, args.epochs, args.steps, args.device, count, out)
                batch = json.loads(Path(out, "settings.json").read_text())["recipe"]["batch_size"]
            seconds, sent = map(float, done.output.split())
            found.append(batch / seconds)
            print(f"{count}: {found[-1]:,.0f} pictures/s at batch {batch}, {sent / 1e6:.2f} MB a step", flush=True)
    print(f"ratio of the medians: {statistics.median(speeds[2]) / statistics.median(speeds[1]):.2f}x")


if __name__ == "__main__":
    main()
