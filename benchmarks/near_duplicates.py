"""How the search for near-duplicates grows with the number of pictures.

    python benchmarks/near_duplicates.py [--pictures 10000,100000,300000,1000000]

The pictures are random textures of 32x32 in 20 classes, in a random order. In one set all are distinct. In the other,
each is one of four shifted and noisy copies. Each search runs in a process of its own, with an empty cache.
"""

import argparse
import json
import os
import tempfile

from measuring import measure, print_row

WRITE = """
import sys
import numpy as np
from scipy.ndimage import gaussian_filter

folder, count, copies = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
rng = np.random.default_rng(0)
places = rng.permutation(count).reshape(-1, copies)
x = np.lib.format.open_memmap(f"{folder}/x.npy", "w+", np.uint8, (count, 32, 32))
for rows in np.array_split(places, count // 2000):
    noise = rng.standard_normal((len(rows), 36, 36), np.float32)
    textures = 128 + sum(gain * gaussian_filter(noise, (0, sigma, sigma)) for sigma, gain in ((1, 40), (4, 400)))
    for copy in rows.T:
        top, left = rng.integers(5, size=2)
        x[copy] = (textures[:, top : top + 32, left : left + 32] + rng.normal(0, 1, (len(rows), 32, 32))).clip(0, 255)
sources = np.argsort(places.ravel()) // copies
np.save(f"{folder}/y.npy", sources % 20)
np.save(f"{folder}/sources.npy", sources)
"""
SEARCH = """
import json, sys, time
import numpy as np
from netcarve.data import linking
from netcarve.data.copies import find_copies
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source

source = read_source(sys.argv[1], ReadOptions(max_bytes=10**8))
start = time.perf_counter()
groups = find_copies(source, False, lambda *_: None).overall
seconds = time.perf_counter() - start
truth = linking.by_value(np.load(f"{sys.argv[1]}/sources.npy"))
pairs = [int((linking.sizes(x) - 1).sum()) for x in (truth, groups, linking.by_value(truth * len(truth) + groups))]
print(json.dumps([seconds, *pairs]))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pictures", default="10000,100000,300000,1000000")
    args = parser.parse_args()
    print_row("copies", "pictures", "seconds", "ms a picture", "against the first", "pairs found", "false", "peak")
    for copies in (1, 4):
        first = None
        for count in map(int, args.pictures.split(",")):
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
                os.environ["NETCARVE_CACHE"] = cache
                measure("-c", WRITE, folder, count, copies)
                search = measure("-c", SEARCH, folder)
            seconds, true, linked, right = json.loads(search.output)
            each = 1000 * seconds / count
            first = first or each
            found = f"{right / true:.0%}" if true else ""
            times = f"{seconds:.1f}", f"{each:.2f}", f"{each / first:.2f}x"
            print_row(copies, f"{count:,}", *times, found, (linked - right) // 2, f"{search.peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
