"""Reads the pictures of --unlabelled."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from netcarve.data import folders
from netcarve.data.dataset import Dataset, Source, Split, fingerprint, sample_positions
from netcarve.data.decoding import decode
from netcarve.data.pictures import Item
from netcarve.data.read_options import ReadOptions
from netcarve.errors import InputError

MOST_PICTURES = 20_000


def list_unlabelled(folder: str) -> list[str]:
    """Return every picture below a folder, or refuse a folder that has none."""
    if not Path(folder).is_dir():
        raise InputError(f"There is no folder {folder}. Give --unlabelled a folder of pictures.")
    files = folders.picture_files(Path(folder))
    if not files:
        raise InputError(f"There are no pictures in {folder}. Give --unlabelled a folder of pictures.")
    return files


def read_unlabelled(folder: str, options: ReadOptions) -> Source:
    """Decode the pictures below a folder, as the part "unlabelled". The names of subfolders are not labels."""
    files = list_unlabelled(folder)
    warnings = []
    if len(files) > MOST_PICTURES:
        warnings.append(f"Using {MOST_PICTURES:,} of the {len(files):,} unlabelled pictures, which is the most.")
        files = [files[position] for position in sorted(sample_positions(len(files), MOST_PICTURES))]
    return decode("pictures", Path(folder), {"unlabelled": [Item(name, "") for name in files]}, options, warnings)


def with_unlabelled(data: Dataset, labelled: Source, unlabelled: Source) -> Dataset:
    """Add the unlabelled pictures to the data, but for copies of labelled ones, which might be held out."""
    part = unlabelled.parts["unlabelled"]
    known = np.concatenate([other.digests for other in labelled.parts.values()])
    rows = np.flatnonzero(~np.isin(part.digests, known))
    warnings = [*data.warnings, *unlabelled.warnings]
    if copies := len(part.labels) - len(rows):
        warnings.append(f"Left out {copies:,} unlabelled pictures that are copies of labelled ones.")
    split = Split(part.images, rows, np.zeros(len(rows), np.int64)) if len(rows) else None
    return replace(data, unlabelled=split, unlabelled_fingerprint=fingerprint(unlabelled), warnings=tuple(warnings))
