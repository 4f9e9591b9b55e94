"""Parses a CSV, TSV or JSON file of file names and labels, as people and spreadsheets save one.

Its form is found from what it names: the right separator and column are those that give the most pictures.
"""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from netcarve.data import json_tables
from netcarve.data.file_index import FileIndex
from netcarve.data.names import plain_name
from netcarve.data.pictures import has_suffix
from netcarve.errors import InputError
from netcarve.files import read_bytes
from netcarve.text_files import decode_text

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *json_tables.SUFFIXES)
# In order of preference.
LABEL_COLUMNS = ["label", "labels", "class", "classname", "labelname", "category", "target", "finelabel"]
LABEL_COLUMNS += ["classid", "labelid", "categoryid", "classes", "species", "breed", "diagnosis"]
LABEL_COLUMNS += ["classlabel", "choice", "choices"]
_FILE_COLUMN = re.compile(r"(file|image|img|picture|photo)?s?(file)?(name|path|id)?")
_INVISIBLE = "\ufeff\u200b\x1a\0"
_TRIED_ROWS = 300
_MOST_COLUMNS = 20_000
Row = list[str]
IsPicture = Callable[[str], bool]  # says whether a cell names a picture


class Table(NamedTuple):
    path: Path
    header: Row  # blank where it has none
    rows: list[tuple[int, Row]]  # with their line numbers
    file_column: int
    is_encoding_guessed: bool

    def column(self, names: Sequence[str]) -> int | None:
        """Return the column with the first of `names` that the header has. That of the files does not count."""
        plain = [plain_name(name) if index != self.file_column else None for index, name in enumerate(self.header)]
        return next((plain.index(name) for name in names if name in plain), None)

    def cells(self, column: int) -> list[str]:
        return [row[column] for _, row in self.rows]

    def title(self, column: int) -> str:
        """Return a column's name as a message gives it."""
        return f"the column {self.header[column]!r}" if self.header[column] else f"column {column + 1}"


def _rows(text: str, separator: str, most: int | None = None) -> list[tuple[int, Row]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=separator != "\t")
    cleaned = ([unicodedata.normalize("NFC", cell).strip().strip(_INVISIBLE) for cell in row] for row in reader)
    return list(itertools.islice(((reader.line_num, row) for row in cleaned if any(row)), most))


def _file_column_score(cells: list[str], is_picture: IsPicture) -> tuple | None:
    """Rank a column as that of the files, or return None if it names no picture."""
    matched = {cell for cell in cells if cell and is_picture(cell)}
    if not matched:
        return None
    title = next((name for name in map(plain_name, cells[:10]) if name and _FILE_COLUMN.fullmatch(name)), None)
    # Row numbers and labels may name numbered pictures by chance.
    is_likely = bool(title) or any(not cell.isdigit() for cell in matched)
    has_clear_title = title not in (None, "id", "name")
    return any(map(has_suffix, matched)), is_likely, has_clear_title, len(matched), bool(title)


def _find_format(text: str, is_picture: IsPicture) -> tuple[str, int] | None:
    """Return the separator and the column of the files, or None if no column names a picture."""
    scores = {}
    for separator in ",;\t| ":
        with suppress(csv.Error):
            rows = [row for _, row in _rows(text, separator, _TRIED_ROWS)]
            splits_most_rows = len([row for row in rows if len(row) > 1]) > len(rows) / 2
            for column in range(min(max(map(len, rows), default=0), 50)):
                if score := _file_column_score([row[column] for row in rows if column < len(row)], is_picture):
                    scores[separator, column] = (score, splits_most_rows)
    return max(scores, key=scores.__getitem__) if scores else None


def parse(path: Path, files: FileIndex) -> Table | None:
    """Parse a table, or return None if it names no picture."""
    text, is_encoding_guessed = decode_text(read_bytes(path, "Check its permissions."))
    if path.suffix.lower() in json_tables.SUFFIXES:
        text = json_tables.as_csv(path, text)

    def is_picture(cell: str) -> bool:
        return bool(files.find(cell, path).paths)

    table_format = _find_format(text, is_picture)
    if table_format is None:
        return None
    separator, column = table_format
    try:
        rows = _rows(text, separator)
    except csv.Error as error:
        raise InputError(f"{path} cannot be read ({error}). Look for a quotation mark that is not closed.") from error
    width = max(len(row) for _, row in rows)
    if width > _MOST_COLUMNS:
        raise InputError(f"{path} has a row of {width:,} cells, past the limit of {_MOST_COLUMNS:,}. Drop columns.")
    rows = [(line, row + [""] * (width - len(row))) for line, row in rows]
    start, header = _find_header([row for _, row in rows[:_TRIED_ROWS]], column, is_picture)
    rows = [(line, row) for line, row in rows[start:] if row != header]
    return Table(path, header, rows, column, is_encoding_guessed) if rows else None


def _find_header(rows: list[Row], column: int, is_picture: IsPicture) -> tuple[int, Row]:
    """Return where the data starts, and the row that names its columns. Titles may lie above that."""
    cells = [row[column] for row in rows]
    # Where the files have suffixes, a cell without one is a header, even if a picture has that name.
    needs_suffix = len(rows) > 3 and all(map(has_suffix, cells[-3:]))
    first = next(i for i, cell in enumerate(cells) if has_suffix(cell) or (not needs_suffix and is_picture(cell)))
    width = len(rows[0])
    # A title fills one cell, and a header more.
    candidates = [i for i in range(first) if cells[i] and (width == 1 or width - rows[i].count("") > 1)]
    if not candidates:
        return first, [""] * width
    best = max(candidates, key=lambda index: _header_score(rows[index]))
    return best + 1, rows[best]


def _header_score(row: Row) -> tuple[int, int]:
    names = [plain_name(cell) for cell in row if cell]
    familiar = [name for name in names if name and (name in LABEL_COLUMNS or _FILE_COLUMN.fullmatch(name))]
    return len(familiar), len(names)
