"""Reads public picture sets from the roots of their repositories, and follows the advice of each refusal.

    python benchmarks/published_data.py CLONES

CLONES is a folder with clones of the repositories in `SETS`. A set counts as right if it has the classes and the
number of labelled pictures that it holds. A refusal must offer the very flag or path that is then tried.
"""

import argparse
from pathlib import Path

from measuring import print_row

import netcarve

# The repository, its classes and labelled pictures, and which of a refusal's offers its user would take.
SETS = [
    ("alexeygrigorev/clothing-dataset-small", 10, 3781, None),
    ("marcusklasson/GroceryStoreDataset", 81, 5421, "--class-depth 3"),
    ("ardamavi/Sign-Language-Digits-Dataset", 10, 2062, None),
    ("siddhartamukherjee/NEU-DET-Steel-Surface-Defect-Detection", 6, 1770, "--label filename"),
    ("abin24/Magnetic-tile-defect-datasets.", 6, 1344, None),
    ("zae-bayern/elpv-dataset", 4, 2624, "--label 2"),
    ("palewithout/RSSCN7", 7, 2800, None),
    ("995114879/17flowers", 17, 1360, None),
    ("MohamedAliHabib/Brain-Tumor-Detection", 2, 253, None),
    ("zxaoyou/segmentation_WBC", 5, 400, None),
    ("frobertpixto/hand-drawn-shapes-dataset", 4, 27292, "--class-depth 3"),
    ("chandrikadeb7/Face-Mask-Detection", 2, 4094, None),
    ("prajnasb/observations", 2, 1651, None),
    ("Bangkit-TheFedProject/egg-candling-dataset", 4, 662, None),
    ("Kaleab213/electric-components-classification", 5, 3839, None),
    ("KristerMartinez/CLIP", 2, 6921, "CurrentDataSet"),
]


def read(root, advice):
    """Return what `inspect` says, and the advice that it took to get there."""
    try:
        return netcarve.inspect(root, progress=False), ""
    except netcarve.InputError as refusal:
        if not advice or advice not in str(refusal):
            raise
    if not advice.startswith("--"):
        return netcarve.inspect(root / advice, progress=False), advice
    flag, value = advice.split()
    return netcarve.inspect(root, progress=False, **{flag[2:].replace("-", "_"): value}), advice


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clones", type=Path)
    args = parser.parse_args()
    print_row("repository", "advice", "classes", "pictures", "right", "in groups", "largest group")
    for repository, classes, pictures, advice in SETS:
        facts, taken = read(args.clones / repository.partition("/")[2], advice)
        counts = len(facts["classes"]), sum(facts["samples"].values())
        sizes = list(map(len, facts["near_duplicates"]["all"]))
        grouped = f"{sum(sizes) / counts[1]:.1%}", max(sizes, default="")
        print_row(repository, taken, *counts, "yes" if counts == (classes, pictures) else "NO", *grouped)


if __name__ == "__main__":
    main()
