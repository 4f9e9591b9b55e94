"""Finds the picture that a cell of a table means, in a time that does not grow with the number of pictures."""

import functools
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from netcarve.data import pictures
from netcarve.data.names import split_in

_LEVELS_ABOVE_TABLE = 4  # from which its relative paths may start
Key = tuple[str, ...]  # a file's stem, and then the names of some of its folders, the innermost first


class Found(NamedTuple):
    """The pictures that match a cell best: several if the cell is ambiguous."""

    paths: Sequence[str]
    written_folders: int = 0
    shared_folders: int = 0  # how many of those, from the innermost on, are the pictures' own
    is_elsewhere: bool = False  # whether the cell has one folder where the picture, below the root, has another


def _parts(name: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", unicodedata.normalize("NFC", name)) if part not in ("", ".", "..")]


def _stem(name: str) -> str:
    """Return what all spellings of a file's name share. A spreadsheet drops leading zeros."""
    stem, suffix = os.path.splitext(name.casefold().replace("\u00a0", " "))
    return re.sub(r"^0*(\d+)(?:[.,]0+)?$", r"\1", stem if suffix in pictures.SUFFIXES else stem + suffix)


def _as_uploaded(stem: str) -> str:
    """Return a stem as a web server stores it, with underscores for spaces and without brackets and the like."""
    return re.sub(r"[^-\w.]", "", stem.replace(" ", "_"))


def _without_web_address(cell: str) -> str:
    """Return the path in an address such as /data/local-files/?d=my%20cats/1.jpg or https://host/1.jpg?token=2."""
    address, _, query = cell.partition("?")
    return unquote(query[2:] if query.startswith("d=") else address)


class FileIndex:
    """Looks up picture files by whatever a table may call them.

    Args:
        root: The folder that was searched.
        paths: The pictures in it.
        may_leave: Whether a cell may lead to a picture outside it.
    """

    def __init__(self, root: Path, paths: Sequence[str], may_leave: bool = True) -> None:
        self.root = root
        self.paths = paths
        self._may_leave = may_leave
        self._known = set(paths)
        self._by_key: dict[Key, list[str]] = {}
        for path in paths:
            self._by_key.setdefault((_stem(_parts(os.path.basename(path))[-1]),), []).append(path)
        self._divided: set[Key] = set()
        self._best = functools.cache(self._best_among)

    def find(self, cell: str, table: Path, split: str | None = None) -> Found:
        """Return the pictures that a cell of `table` means, in a row of `split`."""
        for spelling in self._spellings(cell):
            written = _parts(spelling)
            if not written or "\0" in spelling:
                continue
            folders = len(written) - 1
            beside_table = _followed(table.parent, spelling)
            if folders and beside_table in self._known:
                return Found([beside_table], folders, folders)
            # A copy of a data set has its own pictures, though its table may still lead to the original's.
            found = self._by_name(written, table, split)
            is_certain = found.paths and not found.is_elsewhere
            if not is_certain and (exact := self._exactly_at(spelling, table)):
                return Found([exact], folders, folders)
            if found.paths:
                return found
        return Found([])

    def _spellings(self, cell: str) -> Iterator[str]:
        yield cell
        path = _without_web_address(cell)
        if path != cell:
            yield path
        if upload := re.search(r"upload/(?:\d+/)?(?:[0-9a-f]{8}-)?([^/]+)$", path):  # as Label Studio names a file
            yield upload[1]
            yield self._stems_before_upload.get(_stem(upload[1]), "")

    def _exactly_at(self, cell: str, table: Path) -> str | None:
        """Return the picture that a path leads to from the table's folder, or from one a few levels above."""
        if not pictures.has_suffix(cell):
            return None
        for folder in list(table.parents)[: 1 + _LEVELS_ABOVE_TABLE]:
            path = _followed(folder, cell)
            is_outside = not path.startswith(os.path.join(self.root, ""))
            if path in self._known or (self._may_leave and is_outside and os.path.isfile(path)):
                return path
        return None

    def _by_name(self, written: list[str], table: Path, split: str | None) -> Found:
        *folders, name = written
        key: Key = (_stem(name),)
        if key not in self._by_key:
            return Found([])
        for folder in reversed(folders):
            self._divide(key)
            if (*key, folder.casefold()) not in self._by_key:
                break
            key = (*key, folder.casefold())
        # A folder that is not here may be from another machine. One that is here must be the file's.
        if folders and len(key) == 1 and folders[-1].casefold() in self.folder_names:
            return Found([])
        paths = self._best(key, name, len(folders), table, split)
        shared = len(key) - 1
        own_folders = len(_parts(paths[0][len(str(self.root)) :])) - 1 if paths else 0
        return Found(paths, len(folders), shared, is_elsewhere=shared < min(len(folders), own_folders))

    def _divide(self, key: Key) -> None:
        """Index the pictures of a key by one more of their folders."""
        if key not in self._divided:
            self._divided.add(key)
            for path in self._by_key[key]:
                for folder in _parts(path)[-len(key) - 1 : -len(key)]:
                    self._by_key.setdefault((*key, folder.casefold()), []).append(path)

    def _best_among(self, key: Key, name: str, written_folders: int, table: Path, split: str | None) -> list[str]:
        paths = self._by_key[key]
        if split and not written_folders:
            # A bare name is not that of another split's picture, though validation may pick from the training folder.
            allowed = (None, split, "train") if split == "validation" else (None, split)
            paths = [path for path in paths if self._folder_splits.get(self._top_folder(path)) in allowed]
        if len(paths) < 2:
            return paths
        matches = [_match(path, name, written_folders, table, split) for path in paths]
        best = max(matches)
        return [path for path, match in zip(paths, matches) if match == best]

    def _top_folder(self, path: str) -> str:
        return _parts(path[len(str(self.root)) :])[0]

    @functools.cached_property
    def _folder_splits(self) -> dict[str, str | None]:
        """Map each top folder to its split, if the pictures lie in the folders of several splits."""
        splits = {top: split_in(top) for top in set(map(self._top_folder, self.paths)) if (self.root / top).is_dir()}
        return splits if len(set(splits.values()) - {None}) > 1 else {}

    @functools.cached_property
    def folder_names(self) -> set[str]:
        """The names of the folders that have pictures directly in them, in lower case."""
        return {_parts(folder)[-1].casefold() for folder in set(map(os.path.dirname, self.paths)) if _parts(folder)}

    @functools.cached_property
    def _stems_before_upload(self) -> dict[str, str]:
        return {_as_uploaded(key[0]): key[0] for key in self._by_key}


def _followed(folder: Path, cell: str) -> str:
    return os.path.normpath(os.path.join(folder, cell.replace("\\", "/")))


class _Match(NamedTuple):
    """How well one of several pictures of the same name matches a cell. Earlier fields count for more."""

    is_in_split: bool
    is_relative_to_table: bool
    has_same_suffix: bool
    has_same_spelling: bool


def _match(path: str, written_name: str, written_folders: int, table: Path, split: str | None) -> _Match:
    *folders, name = _parts(path)
    return _Match(
        split is not None and split in map(split_in, folders[-2:]),
        folders[: len(folders) - written_folders] == _parts(str(table.parent)),
        name.casefold() == written_name.casefold(),
        written_name in (name, os.path.splitext(name)[0]),
    )
