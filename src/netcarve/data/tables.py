"""A CSV or TSV file of file names and labels, as people and spreadsheets save one.

Its form is found from what it names: the right separator and column are those that give the most pictures.
"""

import codecs
import csv
import functools
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from netcarve.data import pictures
from netcarve.data.dataset import SPLIT_NAMES, listing, natural_order, split_in
from netcarve.data.decoding import Item
from netcarve.errors import InputError

SUFFIXES = (".csv", ".tsv", ".tab")
LABEL_COLUMNS = (
    *("label", "labels", "class", "classname", "labelname", "category", "target", "y", "finelabel"),
    *("classid", "labelid", "categoryid", "classes", "species", "breed", "diagnosis", "type", "tag"),
)
_FILE_COLUMN = re.compile(r"(file|image|img|picture|photo)?s?(file)?(name|path|id)?")
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage", "dataset")
_NO_LABEL = ("", "nan", "n/a", "#n/a", "na", "null")
_TRIED_ROWS = 300
Row = list[str]


def plain_name(header: str) -> str:
    return re.sub(r"[\W_]+", "", header.casefold())


def _parts(name: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", unicodedata.normalize("NFC", name)) if part not in ("", ".", "..")]


def _stem(name: str) -> str:
    """What all spellings of a file's name share. A spreadsheet drops leading zeros."""
    stem, suffix = os.path.splitext(name := name.casefold())
    return re.sub(r"^0*(\d+)(?:[.,]0+)?$", r"\1", stem if suffix in pictures.SUFFIXES else name)


class Files:
    """Pictures, by whatever a table may call them."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths, self._by_stem = paths, dict[str, list[str]]()
        for path in paths:
            self._by_stem.setdefault(_stem(_parts(path)[-1]), []).append(path)

    def named(self, cell: str, split: str | None = None, table: Path | None = None) -> list[str]:
        """Those that fit best: several if the cell is ambiguous."""
        found = self._by_stem.get(_stem(said[-1]), []) if (said := _parts(cell)) else []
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

    def _may_be(self, said: list[str], shared: int) -> bool:
        """A folder that is not here may be from another machine. One that is here must be the file's."""
        return len(said) == 1 or shared > 0 or said[-2].casefold() not in self._folders

    @functools.cached_property
    def _folders(self) -> set[str]:
        return {_parts(folder)[-1].casefold() for folder in set(map(os.path.dirname, self.paths)) if _parts(folder)}


class Table(NamedTuple):
    path: Path
    header: Row  # blank where it has none
    rows: list[tuple[int, Row]]  # with their line numbers
    files: int  # the column of the files

    def column(self, names: Sequence[str]) -> int | None:
        plain = [plain_name(name) if index != self.files else None for index, name in enumerate(self.header)]
        return next((plain.index(name) for name in names if name in plain), None)


def _text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-32" if content.startswith(codecs.BOM_UTF32_LE) else "utf-16", "replace")
    if b"\0" in content[:40]:
        return content.decode("utf-16-be" if content[0] == 0 else "utf-16-le", "replace")
    with suppress(UnicodeDecodeError):
        return content.decode("utf-8-sig")
    return content.decode("cp1252", "replace")  # as Excel saves in the West


def _rows(text: str, separator: str, most: int | None = None) -> list[tuple[int, Row]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=separator != "\t")
    cleaned = ([unicodedata.normalize("NFC", cell).strip().strip("\ufeff\u200b\x1a") for cell in row] for row in reader)
    return list(itertools.islice(((reader.line_num, row) for row in cleaned if any(row)), most))


def parse(path: Path, files: Files) -> Table | None:
    """None if it names no picture."""
    text, best = _text(path), ((False, 0, False, False), ",", 0)
    for separator in ",;\t| ":
        with suppress(csv.Error):
            rows = [row for _, row in _rows(text, separator, _TRIED_ROWS)]
            is_cut = 2 * sum(len(row) > 1 for row in rows) > len(rows)
            for column in range(min(max(map(len, rows), default=0), 50)):
                cells = [row[column] for row in rows if column < len(row)]
                named = {cell for cell in cells if cell and files.named(cell)}
                titled = any(plain_name(cell) and _FILE_COLUMN.fullmatch(plain_name(cell)) for cell in cells[:10])
                # A column of row numbers may name numbered files by chance.
                is_likely = bool(named) and (titled or any(not cell.isdigit() for cell in named))
                if named and (score := (is_likely, len(named), titled, is_cut)) > best[0]:
                    best = (score, separator, column)
    score, separator, column = best
    if not score[1]:
        return None
    try:
        numbered = _rows(text, separator)
    except csv.Error as error:
        raise InputError(f"{path} cannot be read ({error}). Look for a quotation mark that is not closed.") from error
    width = max(len(row) for _, row in numbered)
    numbered = [(line, row + [""] * (width - len(row))) for line, row in numbered]
    start, header = _header([row for _, row in numbered[:_TRIED_ROWS]], column, files)
    return Table(path, header, [(line, row) for line, row in numbered[start:] if row != header], column)


def _header(rows: list[Row], column: int, files: Files) -> tuple[int, Row]:
    """Where the data starts, and the row that names its columns. Titles may lie above that."""

    def is_data(row: Row) -> bool:
        return bool(files.named(row[column])) or os.path.splitext(row[column])[1].lower() in pictures.SUFFIXES

    def likeness(index: int) -> tuple:
        names = [plain_name(cell) for cell in rows[index] if cell]
        return sum(name in LABEL_COLUMNS or bool(_FILE_COLUMN.fullmatch(name)) for name in names if name), len(names)

    first = next(index for index, row in enumerate(rows) if is_data(row))
    above = [
        index
        for index in range(first)
        if rows[index][column] and (sum(map(bool, rows[index])) > 1 or len(rows[0]) == 1)
    ]
    return (first, [""] * len(rows[0])) if not above else ((best := max(above, key=likeness)) + 1, rows[best])


def _labels(table: Table, taken: Sequence[int | None]) -> list[str] | None:
    """Of each row. None if the table has no column for them."""
    columns = list(zip(*(row for _, row in table.rows)))
    if (chosen := table.column(LABEL_COLUMNS)) is None or chosen in taken:
        others = [index for index, cells in enumerate(columns) if index not in (table.files, *taken) and any(cells)]
        if len(others) > 1:  # a column whose cells all differ numbers the rows
            others = [index for index in others if len(set(columns[index])) < len(table.rows)] or others
        if not others:
            return None
        if len(others) > 1:
            marks = [[table.header[i] for i in others if _whole(row[i]) != "0"] for _, row in table.rows]
            if all(len(names) == 1 and names[0] for names in marks) and all(
                {*map(_whole, columns[i])} <= {"0", "1"} for i in others
            ):
                return [names[0] for names in marks]
            names = [table.header[index] or f"column {index + 1}" for index in others]
            raise InputError(
                f"{table.path} has several columns that may be the class: {listing(names)}. Name one 'label'."
            )
        (chosen,) = others
    return [*map(_whole, columns[chosen])]


def _whole(cell: str) -> str:
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def items_of(
    table: Table, split: str | None, files: Files, group: str | None, warnings: list[str]
) -> dict[str, list[Item]]:
    """By split. `split` is that of the whole table, if it has one."""
    groups, splits = table.column([plain_name(group)]) if group else None, table.column(_SPLIT_COLUMNS)
    if splits is not None and not any(split_in(row[splits]) for _, row in table.rows):
        splits = None
    found: dict[str, dict[str, Item]] = {}
    missing, unlabelled = list[str](), list[str]()
    for (line, row), label in zip(table.rows, _labels(table, (groups, splits)) or [""] * len(table.rows)):
        place, cell = f"{table.path}, line {line}", row[table.files]
        if label.casefold() in _NO_LABEL:
            unlabelled.append(cell)
            continue
        own = split if splits is None else split_in(row[splits])
        if splits is not None and own is None:
            raise InputError(f"{place}, has the split {row[splits]!r}. Write one of {listing(list(SPLIT_NAMES))}.")
        if "\n" in label + cell:
            raise InputError(f"{place}, ends a cell of several lines. Look for a quotation mark that is not closed.")
        paths = files.named(cell, own, table.path)
        if len(paths) > 1:
            paths = [path for path in paths if _parts(path)[-2] == label] or paths
        if len(paths) > 1:
            raise InputError(f"{place}: {cell!r} may be {listing(paths, 3)}. Write its folder and its extension too.")
        if not paths:
            missing.append(cell)
            continue
        item = Item(paths[0], label, None if groups is None else row[groups] or None)
        if (earlier := found.setdefault(own or "train", {}).setdefault(item.name, item)).label != label:
            raise InputError(f"{place}, gives {cell!r} the label {label!r}, but it has {earlier.label!r}. Keep one.")
    for names, what in ((missing, "whose picture is missing"), (unlabelled, "without a label")):
        if names:
            warnings.append(f"Rows of {table.path} {what} are skipped: {len(names)}. {listing(names, 5)}.")
    return {name: _in_order(list(items.values())) for name, items in found.items()}


def _in_order(items: list[Item]) -> list[Item]:
    """As class folders would list them, whatever the order of the rows."""
    rank = {label: index for index, label in enumerate(natural_order({item.label for item in items}))}
    return sorted(items, key=lambda item: (rank[item.label], item.name))
