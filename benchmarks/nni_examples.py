"""Runs the darts, pdarts, enas and spos examples of NNI 1.9 on netcarve, with their imports and data loaders changed.

    git clone --branch v1.9 https://github.com/microsoft/nni CLONE
    python benchmarks/nni_examples.py CLONE [--only enas]

The loaders give a few random pictures. The spos example also wants a table of FLOPs that NNI does not ship, and gets a
made-up one. Its tester asserts that there is a CUDA card, so it runs with assertions off.
"""

import argparse
import collections
import functools
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CIFAR = """
import torch
def get_dataset(*_, **__):
    return [torch.utils.data.TensorDataset(torch.randn(n, 3, 32, 32), torch.arange(n) % 10) for n in (20, 8)]
"""
IMAGENET = """
import torch
def get_imagenet_iter_dali(*_, **__):
    return [(torch.randn(2, 3, 224, 224), torch.randint(1000, (2,))) for _ in range(2)]
"""
# This takes the place of `nnictl create --config config_search.yml`.
EVOLUTION = """
import runpy, sys
from network import ShuffleNetV2OneShot
from tuner import EvolutionWithFlops

sys.argv = ["tester.py", "--checkpoint", "checkpoints/epoch_0.pth.tar", "--train-iters", "2"]
evolution = EvolutionWithFlops(max_epochs=1, num_select=2, num_population=3, num_crossover=1, num_mutation=1)
evolution.run(lambda: runpy.run_path("tester.py", run_name="__main__"), ShuffleNetV2OneShot())
"""
SMALL = "--epochs 1 --batch-size 4"
COMMANDS = [
    ("darts", f"search.py {SMALL} --layers 3 --channels 4"),
    ("darts", f"search.py {SMALL} --layers 3 --channels 4 --unrolled"),
    ("darts", f"retrain.py {SMALL} --layers 5"),
    ("pdarts", f"search.py {SMALL} --channels 4"),
    ("enas", "search.py --epochs 1 --batch-size 2 --search-for macro"),
    ("enas", "search.py --epochs 1 --batch-size 2 --search-for micro"),
    ("spos", "supernet.py --epochs 1"),
    ("spos", "-O evolution.py"),
    ("spos", "scratch.py --epochs 1"),
    ("spos", "scratch.py --epochs 1 --architecture checkpoints/002_000.json"),
]


def adapt(examples: Path) -> None:
    for path in examples.rglob("*.py"):
        text = path.read_text(encoding="utf-8").replace("nni.nas.pytorch", "netcarve.compat.nni")
        text = re.sub("^import nni$", "from netcarve.compat import nni", text, flags=re.MULTILINE)
        needs_old_pytorch = path.parent.name == "spos" or path.name == "retrain.py"
        path.write_text(("import netcarve.compat.nni.old_pytorch\n" if needs_old_pytorch else "") + text, "utf-8")
    for name, text in {"darts/datasets": CIFAR, "enas/datasets": CIFAR, "spos/dataloader": IMAGENET}.items():
        (examples / f"{name}.py").write_text(text)
    (examples / "spos/evolution.py").write_text(EVOLUTION)
    (examples / "spos/data").mkdir()
    same_for_all = functools.partial(collections.defaultdict, functools.partial(float, 14.5e6))
    (examples / "spos/data/op_flops_dict.pkl").write_bytes(pickle.dumps(collections.defaultdict(same_for_all)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clone", type=Path)
    parser.add_argument("--only")
    args = parser.parse_args()
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        for name in dict(COMMANDS):
            shutil.copytree(args.clone / "examples/nas" / name, Path(scratch, name))
        adapt(Path(scratch))
        for name, command in (pair for pair in COMMANDS if args.only in (None, pair[0])):
            start = time.monotonic()
            words = [sys.executable, *command.split()]
            done = subprocess.run(words, cwd=Path(scratch, name), capture_output=True, text=True, check=False)
            print(f"{'FAILED' if done.returncode else 'ran'} in {time.monotonic() - start:.0f} s: {name}, {command}")
            print(done.stderr[-2000:] if done.returncode else "", end="", flush=True)
            failures += bool(done.returncode)
    sys.exit(failures)


if __name__ == "__main__":
    main()
