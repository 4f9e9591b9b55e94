"""Rebuilds the embedded demo data: the first 400 training and 100 test pictures of each Fashion-MNIST class.

apt-get install dataset-fashion-mnist
python scripts/make_demo.py
"""

import argparse
import io
import zipfile
from pathlib import Path

import numpy as np

from netcarve.data.known import DEMO, KNOWN
from netcarve.data.read_options import ReadOptions
from netcarve.data.sources import read_source

CLASSES = KNOWN["fashion-mnist"].classes
PER_CLASS = {"train": 400, "test": 100}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parts = read_source(parser.parse_args().source, ReadOptions()).parts
    arrays = {"classes": np.array(CLASSES)}
    for split, count in PER_CLASS.items():
        part = parts[split]
        rows = np.sort(np.concatenate([np.flatnonzero(part.labels == c)[:count] for c in range(len(CLASSES))]))
        arrays |= {f"x_{split}": part.images[rows, :, :, 0], f"y_{split}": part.labels[rows].astype(np.uint8)}
    with zipfile.ZipFile(DEMO, "w") as archive:
        for name, array in arrays.items():  # ZipInfo's fixed date makes the file repeatable
            content = io.BytesIO()
            np.save(content, array)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), content.getvalue(), zipfile.ZIP_DEFLATED, 9)
    print(f"{DEMO}: {DEMO.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
