"""The memory plan's predicted peak against the whole process's measured one, on the CPU.

python benchmarks/memory_plan.py CIFAR_DIR
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from measuring import measure

CASES = [
    "search demo --method carve --epochs 2",
    "search {} --method carve --max-macs 17M --epochs 1",
    "search {} --method carve --max-macs 17M --epochs 1 --memory 750MB",
    "search demo --method carve --image-size 96 --max-macs 100M --epochs 1",
    "search demo --method carve --max-macs 100M --epochs 1",
    "train demo --arch default --image-size 128 --max-macs 300M --epochs 1",
    "train demo --arch default --image-size 128 --max-macs 300M --epochs 1 --memory 750MB",
]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("cifar")
args = parser.parse_args()

for case in CASES:
    with tempfile.TemporaryDirectory() as out:
        arguments = [word.format(args.cifar) for word in case.split()]
        try:
            peak = measure("-m", "netcarve", *arguments, "--device", "cpu", "--out", out).peak
        except subprocess.CalledProcessError:
            print(f"refused: {case.format('CIFAR')}", flush=True)
            continue
        plan = json.loads(Path(out, "settings.json").read_text())["memory"]
    figures = f"predicted {plan['peak'] / 1e6:5.0f} MB, measured {peak / 1e6:5.0f} MB ({plan['peak'] / peak - 1:+4.0%})"
    print(
        f"{figures}, micro-batch {plan['micro_batch']:3}{', recomputed' * plan['recompute']}: {case.format('CIFAR')}",
        flush=True,
    )
