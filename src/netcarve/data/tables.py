"""A CSV or TSV file of file names and labels, as people and spreadsheets save one.

Its form is found from what it names: the right separator and column are those that give the most pictures.
"""

import csv
import io
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from netcarve.data import pictures
from netcarve.data.naming import Files
from netcarve.errors import InputError
from netcarve.text_files import decode_text

SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl")
LABEL_COLUMNS = (
    *("label", "labels", "class", "classname", "labelname", "category", "target", "finelabel"),
    *("classid", "labelid", "categoryid", "classes", "species", "breed", "diagnosis"),
)
_FILE_COLUMN = re.compile(r"(file|image|img|picture|photo)?s?(file)?(name|path|id)?")
_TRIED_ROWS = 300
Row = list[str]


def plain_name(header: str) -> str:
    return re.sub(r"[\W_]+", "", header.casefold())


class Table(NamedTuple):
    path: Path
    header: Row  # blank where it has none
    rows: list[tuple[int, Row]]  # with their line numbers
    files: int  # the column of the files
    guessed: bool  # its encoding

    def column(self, names: Sequence[str]) -> int | None:
        plain = [plain_name(name) if index != self.files else None for index, name in enumerate(self.header)]
        return next((plain.index(name) for name in names if name in plain), None)


def _from_json_lines(path: Path, text: str) -> str:
    try:
        records = [dict(json.loads(line)) for line in text.split("\n") if line.strip()]
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} must have one JSON object on each line ({error}).") from error
    writer = csv.DictWriter(lines := io.StringIO(), list({key: None for record in records for key in record}))
    writer.writeheader()
    writer.writerows(records)
    return lines.getvalue()


def _rows(text: str, separator: str, most: int | None = None) -> list[tuple[int, Row]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=separator != "\t")
    cleaned = ([unicodedata.normalize("NFC", cell).strip().strip("\ufeff\u200b\x1a") for cell in row] for row in reader)
    return list(itertools.islice(((reader.line_num, row) for row in cleaned if any(row)), most))


def _has_suffix(cell: str) -> bool:
    return os.path.splitext(cell)[1].lower() in pictures.SUFFIXES


def _merit(cells: list[str], files: Files) -> tuple | None:
    """Of a column, as that of the files. Row numbers and labels may name numbered pictures by chance."""
    if not (named := {cell for cell in cells if cell and files.named(cell)}):
        return None
    title = next((name for name in map(plain_name, cells[:10]) if name and _FILE_COLUMN.fullmatch(name)), None)
    is_likely = bool(title) or any(not cell.isdigit() for cell in named)
    return any(map(_has_suffix, named)), is_likely, title not in (None, "id", "name"), len(named), bool(title)


def parse(path: Path, files: Files) -> Table | None:
    """None if it names no picture."""
    try:
        text, guessed = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    found = []
    if path.suffix.lower() == ".jsonl":
        text = _from_json_lines(path, text)
    for separator in ",;\t| ":
        with suppress(csv.Error):
            rows = [row for _, row in _rows(text, separator, _TRIED_ROWS)]
            is_cut = 2 * sum(len(row) > 1 for row in rows) > len(rows)
            for column in range(min(max(map(len, rows), default=0), 50)):
                if merit := _merit([row[column] for row in rows if column < len(row)], files):
                    found.append(((*merit, is_cut), separator, column))
    if not found:
        return None
    _, separator, column = max(found, key=lambda entry: entry[0])
    try:
        numbered = _rows(text, separator)
    except csv.Error as error:
        raise InputError(f"{path} cannot be read ({error}). Look for a quotation mark that is not closed.") from error
    width = max(len(row) for _, row in numbered)
    numbered = [(line, row + [""] * (width - len(row))) for line, row in numbered]
    start, header = _header([row for _, row in numbered[:_TRIED_ROWS]], column, files)
    return Table(path, header, [(line, row) for line, row in numbered[start:] if row != header], column, guessed)


def _header(rows: list[Row], column: int, files: Files) -> tuple[int, Row]:
    """Where the data starts, and the row that names its columns. Titles may lie above that."""

    suffixed = all(_has_suffix(row[column]) for row in rows[1:][-3:]) and len(rows) > 3

    def is_data(row: Row) -> bool:
        return _has_suffix(row[column]) or (not suffixed and bool(files.named(row[column])))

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
