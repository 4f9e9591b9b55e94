"""Cuts small, real classification tasks out of public repositories, the same way every time.

    python benchmarks/real_task_sources.py NAME REPOSITORY TASKS_DIR

REPOSITORY is a clone of the task's source, which `SOURCES` names, or its git directory. The task goes to
TASKS_DIR/NAME, as train/CLASS/ and test/CLASS/. Some tasks have more:

    spare/CLASS/    further labelled pictures, on which portfolio.py tunes, so that the test split chooses nothing
    unlabelled/     the training pictures that were left over

The pictures stay under their sources' licences.
"""

import argparse
import csv
import io
import random
import subprocess
import wave
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image

Files = dict[PurePosixPath, bytes]
Rows = Iterator[tuple[str, str, PurePosixPath]]  # split, class, file


def read(repository: str) -> Files:
    """Every file of the newest commit that the clone holds."""
    git = ["git", "-C", repository]
    names = subprocess.check_output([*git, "ls-tree", "-rz", "--name-only", "HEAD"], text=True).split("\0")[:-1]
    asked = "".join(f"HEAD:{name}\n" for name in names).encode()
    stream, files = io.BytesIO(subprocess.check_output([*git, "cat-file", "--batch"], input=asked)), {}
    for name in names:
        if (size := stream.readline().split()[-1]).isdigit():
            files[PurePosixPath(name)] = stream.read(int(size) + 1)[:-1]
    return files


def by_class(paths: list[PurePosixPath], label: Callable[[PurePosixPath], str]) -> dict[str, list[PurePosixPath]]:
    """Each class's files, in a fixed random order."""
    found = defaultdict(list)
    for path in random.Random(0).sample(sorted(paths), len(paths)):
        found[label(path)].append(path)
    return found


def deal(name: str, paths: list[PurePosixPath], **counts: int) -> Rows:
    """Give the first of a class's files to the first split, the next to the second, and so on."""
    splits = [split for split, count in counts.items() for _ in range(count)]
    return ((split, name, path) for split, path in zip(splits, paths))


def clothing(files: Files) -> Rows:
    """Phone photographs of 10 kinds of garment, 60 of each."""
    pictures = [path for path in files if path.suffix == ".jpg"]
    for name, paths in by_class([p for p in pictures if p.parts[0] == "train"], lambda p: p.parent.name).items():
        yield from deal(name, paths, train=60, spare=50)
        yield from deal(name, paths[60:], unlabelled=len(paths))
    yield from (("test", path.parent.name, path) for path in pictures if path.parts[0] != "train")


def grocery(files: Files) -> Rows:
    """Shop photographs of 81 products, many nearly alike, 15 of each. The test split is from other visits."""
    for split, count in (("train", 15), ("test", 12)):
        pictures = [path for path in files if path.suffix == ".jpg" and path.parts[:2] == ("dataset", split)]
        for name, paths in by_class(pictures, lambda p: p.parent.name).items():
            yield from ((split, name, path) for path in paths[:count])
            yield from deal(name, paths[count:], **{"unlabelled": len(paths)} if split == "train" else {"spare": 8})


def signs(files: Files) -> Rows:
    """Hands that show 10 digits, 20 of each. File numbers follow the people, so the test has other hands."""
    for name, paths in by_class([p for p in files if p.parts[0] == "Dataset"], lambda p: p.parent.name).items():
        ordered = sorted(paths)
        yield from (("train", name, path) for path in ordered[:120:6])
        yield from (("spare", name, path) for path in ordered[1:120:2])
        yield from (("test", name, path) for path in ordered[125:])


def steel(files: Files) -> Rows:
    """Gray pictures of 6 kinds of flaw in rolled steel, 10 of each."""
    pictures = [path for path in files if path.parts[0] == "IMAGES"]
    for name, paths in by_class(pictures, lambda p: p.stem.rpartition("_")[0]).items():
        yield from deal(name, paths, train=10, test=120, spare=100)


def spectrogram(recording: bytes) -> bytes:
    """The first second of a WAV file as a gray PNG: 64 frequencies by 64 moments, over a range of 60 dB."""
    with wave.open(io.BytesIO(recording)) as opened:
        sound = np.frombuffer(opened.readframes(8192), np.int16)
    frames = np.pad(sound, (0, 8192 - len(sound))).reshape(64, 128) * np.hanning(128)
    decibels = 20 * np.log10(np.abs(np.fft.rfft(frames))[:, :0:-1].T + 1e-6)
    picture = io.BytesIO()
    Image.fromarray((255 * (1 + (decibels - decibels.max()) / 60).clip(0)).astype(np.uint8)).save(picture, "PNG")
    return picture.getvalue()


def spoken(files: Files) -> Rows:
    """Spectrograms of 10 spoken digits, 200 of each: not photographs. The test split has two other speakers."""
    for path in [path for path in files if path.parts[0] == "recordings" and path.suffix == ".wav"]:
        digit, speaker, _ = path.stem.split("_")
        files[path.with_suffix(".png")] = spectrogram(files[path])
        yield ("test" if speaker in ("george", "yweweler") else "train", digit, path.with_suffix(".png"))


def speakers(files: Files) -> Rows:
    """The training split of `spoken`, with one of its four speakers as the spare pictures."""
    for split, digit, path in spoken(files):
        if split == "train":
            yield ("spare" if "_lucas_" in path.name else "train", digit, path)


def aerial(files: Files) -> Rows:
    """Aerial photographs of 7 kinds of land, 30 of each."""
    pictures = [path for path in files if path.suffix == ".jpg" and len(path.parts) == 2]
    for name, paths in by_class(pictures, lambda p: p.parent.name).items():
        yield from deal(name, paths, train=30, test=120, spare=85)


def letters(files: Files) -> Rows:
    """Drawings of the 64 Greek and Korean letters of Omniglot, 8 of each. Each split has its own writers."""
    splits = ["train"] * 8 + ["spare"] * 5 + ["test"] * 7
    with zipfile.ZipFile(io.BytesIO(files[PurePosixPath("python/images_background_small1.zip")])) as archive:
        for path in map(PurePosixPath, sorted(archive.namelist())):
            if path.suffix == ".png" and not path.name.startswith(".") and path.parts[-3] in ("Greek", "Korean"):
                files[path] = archive.read(str(path))
                writer = int(path.stem.partition("_")[2])
                yield splits[writer - 1], f"{path.parts[-3]}_{path.parts[-2]}", path


def solar(files: Files) -> Rows:
    """Gray pictures of solar cells that are surely sound or surely faulty, 200 of each. Many cracks are hairlines."""
    table = PurePosixPath("src/elpv_dataset/data/labels.csv")
    chances = {table.parent / line.split()[0]: float(line.split()[1]) for line in files[table].decode().splitlines()}
    sure = [path for path, chance in chances.items() if chance in (0, 1)]
    for name, paths in by_class(sure, lambda p: "faulty" if chances[p] else "sound").items():
        yield from deal(name, paths, train=200, spare=300)


def table_of(files: Files, name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(files[PurePosixPath(name)].decode("utf-8-sig").splitlines()))


def cells(files: Files) -> Rows:
    """Microscope pictures of kinds of white blood cell, a third of each kind. Some kinds are rare."""
    labels = {}
    for number in (1, 2):
        for image, label in (row.values() for row in table_of(files, f"Class Labels of Dataset {number}.csv")):
            labels[PurePosixPath(f"Dataset {number}/{int(image):03}.bmp")] = label
    for name, paths in by_class(list(labels), labels.__getitem__).items():
        if len(paths) >= 20:
            yield from deal(name, paths, train=len(paths) // 3, test=len(paths))


def flowers(files: Files) -> Rows:
    """Photographs of 17 kinds of flower, some nearly alike, 10 of each."""
    pictures = [path for path in files if path.suffix == ".jpg" and path.parts[0] == "17flowers_traintest"]
    for name, paths in by_class(pictures, lambda p: p.parent.name).items():
        yield from deal(name, paths, train=10, test=50)


def shapes(files: Files) -> Rows:
    """Drawings of ellipses, rectangles, triangles and other shapes, 50 of each. The test has other people's."""
    pictures = [path for path in files if path.suffix == ".png" and path.parts[0] == "data" and "images" in path.parts]
    people = sorted({path.parts[1] for path in pictures})
    for split, count, drawn_by in (("train", 50, people[::2]), ("test", 200, people[1::2])):
        for name, paths in by_class([p for p in pictures if p.parts[1] in drawn_by], lambda p: p.parent.name).items():
            yield from deal(name, paths, **{split: count})


def brains(files: Files) -> Rows:
    """MRI slices of heads with a tumour or without, 40 of each. A file that repeats another is left out."""
    distinct = {files[path]: path for path in sorted(files) if path.parts[0] in ("yes", "no")}
    for name, paths in by_class(list(distinct.values()), lambda p: p.parent.name).items():
        yield from deal(name, paths, train=40, test=len(paths))


class Source(NamedTuple):
    """A task's repository on GitHub, and the function that cuts the task out of it."""

    repository: str
    rows: Callable[[Files], Rows]


SOURCES = {
    "clothing": Source("alexeygrigorev/clothing-dataset-small", clothing),
    "grocery": Source("marcusklasson/GroceryStoreDataset", grocery),
    "signs": Source("ardamavi/Sign-Language-Digits-Dataset", signs),
    "steel": Source("siddhartamukherjee/NEU-DET-Steel-Surface-Defect-Detection", steel),
    "spoken": Source("Jakobovski/free-spoken-digit-dataset", spoken),
    "speakers": Source("Jakobovski/free-spoken-digit-dataset", speakers),
    "aerial": Source("palewithout/RSSCN7", aerial),
    "letters": Source("brendenlake/omniglot", letters),
    "solar": Source("zae-bayern/elpv-dataset", solar),
    "cells": Source("zxaoyou/segmentation_WBC", cells),
    "flowers": Source("995114879/17flowers", flowers),
    "shapes": Source("frobertpixto/hand-drawn-shapes-dataset", shapes),
    "brains": Source("MohamedAliHabib/Brain-Tumor-Detection", brains),
}


def hash_of(path: PurePosixPath) -> str:
    """Return a name that no other file has, and that does not give the class away."""
    return f"{random.Random(str(path)).getrandbits(48):012x}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=SOURCES)
    parser.add_argument("repository")
    parser.add_argument("tasks", type=Path)
    args = parser.parse_args()
    files = read(args.repository)
    for split, name, path in SOURCES[args.name].rows(files):
        folder = args.tasks / args.name / split / ("" if split == "unlabelled" else name)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{hash_of(path)}{path.suffix}").write_bytes(files[path])


if __name__ == "__main__":
    main()
