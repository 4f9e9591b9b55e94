"""A search from ResNet-18's weights, at half the MACs, against a plain fine-tune of them in the same time.

    python benchmarks/few_pictures.py DATA [--per-class 100] [--seconds 120] [--size 128] [--seeds 0 1 2]

Each seed draws its own training pictures, at most half of each class. Both entrants are scored, outside the time, on
up to 200 other pictures of each class: of the test split, if there is one. --size, --rate and --batch are the
fine-tune's; tune them with --tune, which holds pictures out of the training split and runs the fine-tune alone.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from measuring import measure

WRITE = """
import sys
from pathlib import Path
import numpy as np
from PIL import Image
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source

data, folder, most, seed, tuning = sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:])
parts = read_source(data, ReadOptions(choose=lambda glance: (3, *[min(224, max(glance.sizes["median"]))] * 2))).parts
train, random = parts["train"], np.random.default_rng(seed)
for label, name in enumerate(train.names):
    rows = random.permutation(np.flatnonzero(train.labels == label))
    count, held = min(most, len(rows) // 2), train if tuning else parts.get("test", train)
    others = (rows[count:] if held is train else np.flatnonzero(held.labels == label))[:200]
    # netcarve would otherwise set a test split aside. This one is a token, and decides nothing.
    places = {"given/train": (train, rows[:count]), "given/test": (held, others[:1]), "held": (held, others)}
    for place, (part, some) in places.items():
        (folder / place / name).mkdir(parents=True)
        for row in some:
            Image.fromarray(part.images[row : row + 1][0]).save(folder / place / name / f"{row}.png")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    for name, default in {"per-class": 100, "seconds": 120, "size": 128, "rate": 1e-3, "batch": 32}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_args()
    rows: dict[str, list[dict]] = {"fine-tune": [], "netcarve": []}
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            given, held, out = (Path(scratch, name) for name in ("given", "held", "run"))
            measure("-c", WRITE, args.data, scratch, args.per_class, seed, int(args.tune))
            flags = ["--seconds", args.seconds, "--size", args.size, "--rate", args.rate, "--batch", args.batch]
            script = Path(__file__).with_name("finetune.py")
            rows["fine-tune"].append(
                plain := json.loads(measure(script, given / "train", held, *flags, "--seed", seed).output)
            )
            print(json.dumps(plain), flush=True)
            if args.tune:
                continue
            flags = ["--time", args.seconds, "--max-macs", plain["macs"] // 2, "--seed", seed, "--device", "cpu"]
            flags += ["--method", "transfer", "--pretrained", "resnet18", "--metric", "accuracy"]
            done = measure("-m", "netcarve", "search", given, *flags, "--out", out)
            result = json.loads((out / "result.json").read_text())
            found = json.loads(measure("-m", "netcarve", "evaluate", out, held, "--json").output)
            ours = {key: result[key] for key in ("macs", "epochs", "method", "candidates", "architecture")}
            rows["netcarve"].append(
                {"accuracy": found["accuracy"], "wall": round(done.seconds), "held": found["samples"], **ours}
            )
            print(json.dumps(rows["netcarve"][-1]), flush=True)
    for entrant, found in rows.items():
        if found:
            accuracy, macs = (statistics.mean(row[key] for row in found) for key in ("accuracy", "macs"))
            print(f"{entrant:10} {accuracy:.2%} at {macs / 1e6:.0f}M MACs")


if __name__ == "__main__":
    main()
