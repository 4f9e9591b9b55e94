"""Cuts small, real tasks of tags and of numbers out of public repositories, the same way every time.

    python benchmarks/table_task_sources.py NAME REPOSITORY TASKS_DIR

The task goes to TASKS_DIR/NAME, as train/, test/ and perhaps spare/, each with its pictures and a labels.csv. Tuning
may use spare/, so that the test split chooses nothing. The pictures stay under their sources' licences.
"""

import argparse
import csv
import random
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from real_task_sources import Files, grocery, hash_of, read, table_of

Rows = Iterator[tuple[str, str, PurePosixPath]]  # split, label, file


def _solar_cells(files: Files) -> Iterator[tuple[str, float, str, PurePosixPath]]:
    """Yield each cell's split, grade, kind and file. Neighbours in the numbering share a module, and so a split."""
    table = PurePosixPath("src/elpv_dataset/data/labels.csv")
    for number, line in enumerate(files[table].decode().splitlines()):
        name, grade, kind = line.split()
        yield ("train", "test", "spare", "test")[number // 60 % 4], float(grade), kind, table.parent / name


def grades(files: Files) -> Rows:
    """An expert's grade of a solar cell's damage: 0, 1/3, 2/3 or 1."""
    return ((split, f"{grade:.3f}", path) for split, grade, _, path in _solar_cells(files))


def panels(files: Files) -> Rows:
    """Whether a solar cell is monocrystalline, whether it is damaged, and whether surely so."""
    for split, grade, kind, path in _solar_cells(files):
        tags = {"mono": kind == "mono", "damaged": grade > 0, "broken": grade == 1}
        yield split, "|".join(tag for tag, has in tags.items() if has), path


def platelets(files: Files) -> Rows:
    """The number of platelets in a picture of blood."""
    boxes = table_of(files, "test.csv")
    counts = Counter(box["filename"] for box in boxes if box["cell_type"] == "Platelets")
    paths = [PurePosixPath("BCCD/JPEGImages", name) for name in sorted({box["filename"] for box in boxes})]
    paths = [path for path in random.Random(0).sample(paths, len(paths)) if path in files]
    return (("train" if place < 200 else "test", str(counts[path.name]), path) for place, path in enumerate(paths))


def shelves(files: Files) -> Rows:
    """The pictures of the task grocery, tagged with their department and their kind, such as Fruit and Apple."""
    return ((split, "|".join(path.parts[2:4]), path) for split, _, path in grocery(files) if split != "unlabelled")


class Source(NamedTuple):
    repository: str  # on GitHub
    task: str
    rows: Callable[[Files], Rows]


SOURCES = {
    "panels": Source("zae-bayern/elpv-dataset", "multilabel", panels),
    "shelves": Source("marcusklasson/GroceryStoreDataset", "multilabel", shelves),
    "grades": Source("zae-bayern/elpv-dataset", "regression", grades),
    "platelets": Source("Shenggan/BCCD_Dataset", "regression", platelets),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=SOURCES)
    parser.add_argument("repository")
    parser.add_argument("tasks", type=Path)
    args = parser.parse_args()
    files = read(args.repository)
    tables: dict[Path, list[tuple[str, str]]] = {}
    for split, label, path in SOURCES[args.name].rows(files):
        folder, name = args.tasks / args.name / split, f"{hash_of(path)}{path.suffix}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(files[path])
        tables.setdefault(folder, [("file", "label")]).append((name, label))
    for folder, rows in tables.items():
        with open(folder / "labels.csv", "w", newline="") as file:
            csv.writer(file).writerows(rows)


if __name__ == "__main__":
    main()
