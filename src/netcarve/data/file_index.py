"""Finds the picture that a cell of a table means."""

import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from netcarve.data import pictures
from netcarve.data.names import split_in


def _parts(name: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", unicodedata.normalize("NFC", name)) if part not in ("", ".", "..")]


def _stem(name: str) -> str:
    """Return what all spellings of a file's name share. A spreadsheet drops leading zeros."""
    stem, suffix = os.path.splitext(name.casefold())
    return re.sub(r"^0*(\d+)(?:[.,]0+)?$", r"\1", stem if suffix in pictures.SUFFIXES else stem + suffix)


class FileIndex:
    """Looks up picture files by whatever a table may call them."""

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self.root = root
        self.paths = paths
        self._by_stem: dict[str, list[str]] = {}
        for path in paths:
            self._by_stem.setdefault(_stem(_parts(path)[-1]), []).append(path)

    def find(self, cell: str, split: str | None = None, table: Path | None = None) -> list[str]:
        """Return the paths that match a cell best: several if the cell is ambiguous."""
        written = _parts(cell)
        paths = self._by_stem.get(_stem(written[-1]), []) if written else []
        is_bare = len(written) == 1
        if split and is_bare:
            # A bare name is not that of another split's picture, though validation may pick from the training folder.
            allowed = (None, split, "train") if split == "validation" else (None, split)
            paths = [path for path in paths if self._folder_splits.get(self._top_folder(path)) in allowed]
        if not paths or (is_bare and len(paths) == 1):
            return paths
        from_table = _parts(os.path.normpath(table.parent.joinpath(*re.split(r"[/\\]", cell)))) if table else []
        matches = [_match(path, written, split, from_table) for path in paths]
        best = max(matches)
        # A folder that is not here may be from another machine. One that is here must be the file's.
        if not is_bare and not best.shared_folders and written[-2].casefold() in self._folder_names:
            return []
        return [path for path, match in zip(paths, matches) if match == best]

    def _top_folder(self, path: str) -> str:
        return _parts(path[len(str(self.root)) :])[0]

    @functools.cached_property
    def _folder_splits(self) -> dict[str, str | None]:
        """Map each top folder to its split, if the pictures lie in the folders of several splits."""
        splits = {top: split_in(top) for top in set(map(self._top_folder, self.paths)) if (self.root / top).is_dir()}
        return splits if len(set(splits.values()) - {None}) > 1 else {}

    @functools.cached_property
    def _folder_names(self) -> set[str]:
        return {_parts(folder)[-1].casefold() for folder in set(map(os.path.dirname, self.paths)) if _parts(folder)}


class _Match(NamedTuple):
    """How well a path matches a cell. Earlier fields count for more."""

    shared_folders: int
    is_in_split: bool
    is_relative_to_table: bool
    has_same_suffix: bool
    has_same_spelling: bool


def _match(path: str, written: list[str], split: str | None, from_table: list[str]) -> _Match:
    *folders, name = _parts(path)
    upwards = zip(reversed(folders), reversed(written[:-1]))
    return _Match(
        len(list(itertools.takewhile(lambda pair: pair[0].casefold() == pair[1].casefold(), upwards))),
        split is not None and split in map(split_in, folders[-2:]),
        bool(from_table) and folders == from_table[:-1],
        name.casefold() == written[-1].casefold(),
        written[-1] in (name, os.path.splitext(name)[0]),
    )
