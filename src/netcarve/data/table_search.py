"""Finds the tables that name a folder's pictures, and the files that look like data but cannot be read."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from netcarve.data import pictures, tables
from netcarve.data.file_index import FileIndex
from netcarve.data.folders import Folder
from netcarve.data.names import split_in
from netcarve.data.tables import Table
from netcarve.errors import InputError

_USUAL_SUFFIXES = (".csv", ".tsv", ".tab")
_USUAL_NAMES = ("metadata.jsonl", "info.labels")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".mat")
_PACKED = (".zip", ".tar", ".tar.gz", ".tgz", ".rar", ".7z", ".npz", ".parquet")
_NO_PICTURES = "no column of it names the pictures here"
_MOST_IN_FOLDER = 20  # a folder with more tables has one for each picture
_MOST_TABLES = 50
_PEEKED_BYTES = 20_000
_PICTURE_NAME = re.compile("|".join(map(re.escape, sorted(pictures.SUFFIXES))).encode())


class Search(NamedTuple):
    """What was found.

    Attributes:
        near: The tables that lie where labels usually do: CSV files at the top, or else in the folders just below.
        far: All other tables.
        unread: Files that may hold labels or pictures, in a form or a place that is not read, with the cause.
    """

    near: list[Table]
    far: list[Table]
    unread: dict[Path, str]

    @property
    def tables(self) -> list[Table]:
        return [*self.near, *self.far]


def find_tables(root: Folder, files: FileIndex) -> Search:
    near_paths = _near_paths(root)
    near = {path: tables.parse(path, files) for path in near_paths}
    unread = {
        path: _NO_PICTURES
        for path, table in near.items()
        if not table and (speaks_of_pictures(path) or _is_named_like_labels(path))
    }
    far = []
    for path in sorted(set(_far_paths(root)) - near.keys(), key=lambda path: (len(path.parts), path))[:_MOST_TABLES]:
        try:
            table, cause = tables.parse(path, files), _NO_PICTURES
        except InputError as error:  # it may be anything, such as a program's settings
            table, cause = None, str(error).replace(str(path), "it").rstrip(".")
        if table and _mostly_names_pictures(table, files):
            far.append(table)
        elif speaks_of_pictures(path) or "split" in path.name.lower() or split_in(path.stem):
            unread[path] = cause
    for folder in root.walk():
        for path in folder.other_files:
            if path.name.lower().endswith(_SPREADSHEETS):
                unread[path] = "save it as CSV"
            elif path.name.lower().endswith(_PACKED):
                unread[path] = "unpack it here, or give it alone as the data"
    return Search(list(filter(None, near.values())), far, unread)


def _near_paths(folder: Folder) -> list[Path]:
    if paths := list(filter(_is_usual_table, folder.other_files)):
        return paths
    if len(folder.children) == 1 and not split_in(folder.children[0].name):  # an archive's own folder
        return _near_paths(folder.children[0])
    return [path for child in folder.children for path in _tables_of(child) if _is_usual_table(path)]


def _is_usual_table(path: Path) -> bool:
    is_usual = path.suffix.lower() in _USUAL_SUFFIXES or path.name in _USUAL_NAMES
    return is_usual and "submission" not in path.name.lower()


def _tables_of(folder: Folder) -> list[Path]:
    paths = [path for path in folder.other_files if path.suffix.lower() in tables.SUFFIXES]
    if len(paths) > _MOST_IN_FOLDER:
        return [path for path in paths if _is_named_like_labels(path)][:_MOST_IN_FOLDER]
    return paths


def _far_paths(root: Folder) -> Iterator[Path]:
    for folder in root.walk():
        for path in _tables_of(folder):
            is_prose = path.name.lower().startswith(("readme", "licen")) or "submission" in path.name.lower()
            if not is_prose and (_is_named_like_labels(path) or speaks_of_pictures(path)):
                yield path


def _is_named_like_labels(path: Path) -> bool:
    has_word = re.search("label|class|split|annotation|metadata|truth", path.name.lower()) or split_in(path.stem)
    return bool(has_word) and not re.search(r"\d{3}", path.stem)


def speaks_of_pictures(path: Path) -> bool:
    """Return whether the start of a file has several names of pictures."""
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(_PEEKED_BYTES).lower().replace(b"\0", b"")  # UTF-16 has a zero in each letter
        return len(_PICTURE_NAME.findall(start)) > 2
    return False


def _mostly_names_pictures(table: Table, files: FileIndex) -> bool:
    """Tell a table of pictures from one whose numbers happen to be the names of a few."""
    cells = table.cells(table.file_column)[:100]
    if any(map(pictures.has_suffix, cells)):
        return True
    found = {os.path.basename(path) for cell in cells for path in files.find(cell, table.path).paths[:1]}
    return len(found) > len(cells) / 2
