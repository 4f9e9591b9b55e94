"""How loading grows with the pictures, and how long training then waits for them.

    python benchmarks/loading.py [--pictures 6000] [--memory 700MB]

It writes that many JPEG files of 160x120, and ten times as many. Each set is loaded twice at 96x96, by a process of its
own. The larger then trains for a minute, with its cache dropped from the system's memory first.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from measuring import measure

WRITE = """
import sys
from pathlib import Path
import numpy as np
from PIL import Image

rng = np.random.default_rng(0)
for index in range(int(sys.argv[2])):
    folder = Path(sys.argv[1], str(index % 10))
    folder.mkdir(parents=True, exist_ok=True)
    picture = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
    picture.resize((160, 120), Image.Resampling.BILINEAR).save(folder / f"{index}.jpg")
"""
LOAD = """
import sys, time
from netcarve.data.dataset import fingerprint
from netcarve.data.read_options import ReadOptions
from netcarve.data.splits import make_splits
from netcarve.job import resources
from netcarve.units import parse_bytes

runtime = resources.choose_runtime("cpu", False)
start = time.perf_counter()
source = resources.load(sys.argv[1], ReadOptions((96, 96)), runtime, parse_bytes(sys.argv[2], ""))
make_splits(source, 0).statistics()
fingerprint(source)
print(time.perf_counter() - start)
"""
TRAIN = """
import json, sys, time, netcarve
from netcarve.data.batches import Feed

waits = []  # for each batch: when it was asked for, when it came, and the seconds of reading
reads = []
training = Feed.training

def timed_read(method):
    def wrapper(*arguments):
        start = time.perf_counter()
        result = method(*arguments)
        reads.append(time.perf_counter() - start)
        return result
    return wrapper

def timed_training(*arguments, **options):
    waits.clear()
    batches = training(*arguments, **options)
    while True:
        reads.clear()
        start = time.perf_counter()
        batch = next(batches)
        waits.append((start, time.perf_counter(), sum(reads)))
        yield batch

Feed.training = timed_training
Feed._locate = timed_read(Feed._locate)
Feed._prefetch = timed_read(Feed._prefetch)
options = {"image_size": 96, "max_macs": "40M", "time": 60, "memory": sys.argv[2], "device": "cpu", "progress": False}
netcarve.train(sys.argv[1], "default", out=sys.argv[3], **options)
waiting = sum(end - start for start, end, _ in waits)
reading = sum(seconds for _, _, seconds in waits)
total = waits[-1][1] - waits[0][0]
print(json.dumps([reading / total, (waiting - reading) / total]))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pictures", type=int, default=6000)
    parser.add_argument("--memory", default="700MB")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NETCARVE_CACHE"] = cache = os.path.join(scratch, "cache")
        for count in (args.pictures, 10 * args.pictures):
            folder = Path(scratch, str(count))
            measure("-c", WRITE, folder, count)
            os.sync()
            for state in ("first", "cached"):
                result = measure("-c", LOAD, folder, args.memory)
                print(
                    f"{count:7,} pictures, {state:6}: {float(result.output):6.2f} s, peak {result.peak / 1e6:.0f} MB",
                    flush=True,
                )
        for path in Path(cache).rglob("*.rows"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        result = measure("-c", TRAIN, folder, args.memory, Path(scratch, "run"))
        reading, augmenting = json.loads(result.output)
        print(f"training: {reading:.1%} reading, {augmenting:.1%} augmenting, peak {result.peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
