"""Finds the picture that a cell of a table means."""

import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from netcarve.data import pictures
from netcarve.data.names import split_in

_SOURCE = {"validation": "train"}  # a list of validation pictures may pick from the training folder


def _parts(name: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", unicodedata.normalize("NFC", name)) if part not in ("", ".", "..")]


def _stem(name: str) -> str:
    """What all spellings of a file's name share. A spreadsheet drops leading zeros."""
    stem, suffix = os.path.splitext(name := name.casefold())
    return re.sub(r"^0*(\d+)(?:[.,]0+)?$", r"\1", stem if suffix in pictures.SUFFIXES else name)


class Files:
    """Pictures, by whatever a table may call them."""

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self.root = root
        self.paths, self._by_stem = paths, dict[str, list[str]]()
        for path in paths:
            self._by_stem.setdefault(_stem(_parts(path)[-1]), []).append(path)

    def named(self, cell: str, split: str | None = None, table: Path | None = None) -> list[str]:
        """Those that fit best: several if the cell is ambiguous."""
        found = self._by_stem.get(_stem(said[-1]), []) if (said := _parts(cell)) else []
        if split and len(said) == 1:  # a bare name is not that of another split's picture
            found = [path for path in found if self._split_of(path) in (None, split, _SOURCE.get(split))]
        if not found or (len(found) == 1 and len(said) == 1):
            return found
        beside = table and _parts(os.path.normpath(table.parent.joinpath(*re.split(r"[/\\]", cell))))

        def fit(path: str) -> tuple:
            *folders, name = _parts(path)
            pairs = zip(folders[::-1], said[-2::-1])
            shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0].casefold() == pair[1].casefold(), pairs))
            in_split = split is not None and split in map(split_in, folders[-2:])
            exact = (name.casefold() == said[-1].casefold(), said[-1] in (name, os.path.splitext(name)[0]))
            return shared, in_split, bool(beside) and folders == (beside or [])[:-1], *exact

        best = max(fits := [*map(fit, found)])
        return [path for path, score in zip(found, fits) if score == best and self._may_be(said, score[0])]

    def _split_of(self, path: str) -> str | None:
        """That of its top folder, if the pictures lie in several such."""
        return self._splits.get(_parts(path[len(str(self.root)) :])[0])

    @functools.cached_property
    def _splits(self) -> dict[str, str | None]:
        tops = {_parts(path[len(str(self.root)) :])[0] for path in self.paths}
        found = {top: split_in(top) for top in tops if (self.root / top).is_dir()}
        return found if len(set(found.values()) - {None}) > 1 else {}

    def _may_be(self, said: list[str], shared: int) -> bool:
        """A folder that is not here may be from another machine. One that is here must be the file's."""
        return len(said) == 1 or shared > 0 or said[-2].casefold() not in self._folders

    @functools.cached_property
    def _folders(self) -> set[str]:
        return {_parts(folder)[-1].casefold() for folder in set(map(os.path.dirname, self.paths)) if _parts(folder)}
