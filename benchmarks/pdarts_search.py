"""A reduced P-DARTS search on CIFAR-10, and its cell beside random cells of like size under one recipe.

python benchmarks/pdarts_search.py CIFAR_BINARY_DIR OUT_DIR

Repeating the command carries it on.
"""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import netcarve
from netcarve.models import darts_network, darts_supernet, genotype
from netcarve.models.darts.networks import genotype_of
from netcarve.models.darts.operations import STANDARD
from netcarve.space import cost, sample

PICTURES, RECORD = 8000, 3073
SEARCH = "--init_channels 8 --batch_size 64 --epochs 6 --warmup_epochs 2 --arch_learning_rate 3e-3"
SIZE, EPOCHS, RANDOM, LIKE = {"channels": 12, "layers": 5}, 2, 3, 0.1

data, out = map(Path, sys.argv[1:])
(cut := out / "cut").mkdir(parents=True, exist_ok=True)
(cut / "data_batch_1.bin").write_bytes((data / "data_batch_1.bin").read_bytes()[: PICTURES * RECORD])
shutil.copy(data / "batches.meta.txt", cut)
where = ["--tmp_data_dir", cut, "--out", out / "search", "--resume", "auto"]
subprocess.run([sys.executable, "-m", "netcarve", "pdarts", "search", *SEARCH.split(), *where], check=True)


def size(cells):
    return cost(darts_network(cells, **SIZE), (3, 32, 32))


found, space = genotype(out / "search"), darts_supernet(channels=2, layers=3, operations=STANDARD[1:])
target, draws = size(found), (genotype_of(sample(space, seed)) for seed in itertools.count())
alike = (cells for cells in draws if all(abs(a / b - 1) <= LIKE for a, b in zip(size(cells), target)))
for name, cells in zip(["found", *(f"random-{n}" for n in range(1, RANDOM + 1))], itertools.chain([found], alike)):
    run = netcarve.train(data, cells, options=SIZE, epochs=EPOCHS, out=out / name, resume="auto", progress=False)
    print(
        f"{name:9} {run.params:7,} parameters {run.macs:11,} MACs, test error {1 - run.accuracy['test']:.2%}",
        flush=True,
    )
