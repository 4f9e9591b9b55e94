"""Reads a CSV file with a row for each architecture's code, as a program or a spreadsheet wrote it."""

import csv
import gzip
import io
import math
import os
import zlib
from pathlib import Path

from netcarve.errors import InputError
from netcarve.files import read_bytes
from netcarve.text_files import decode_text

CODE = "arch"


def _read_text(path: Path) -> str:
    content = read_bytes(path, "Give the path of a .csv or .csv.gz file.")
    try:
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Fetch it again.") from error
    text, _ = decode_text(content)
    if "\0" in text:
        raise InputError(f"{path} is not text. Save the table as CSV.")
    return text


class Sheet:
    """A table's columns and codes. `width` is the length of a code, if that is known from another table."""

    def __init__(self, path: str | os.PathLike[str], width: int = 0) -> None:
        self.path = Path(os.path.expanduser(path))
        text = _read_text(self.path)
        self._delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=self._delimiter)
        try:
            lines = [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
        except csv.Error as error:
            raise InputError(f"{self.path} is not CSV at line {reader.line_num}: {error}. Mend that line.") from error
        if len(lines) < 2:
            raise InputError(f"{self.path} has no rows. It needs a header, then a row for each architecture.")
        self.columns = [name.strip().lower() for name in lines[0][1]]
        if CODE not in self.columns:
            raise self.missing_error(f"column {CODE!r}", "Give that name to the column of codes, such as 012210.")
        self._rows = lines[1:]
        for number, row in self._rows:
            if len(row) < len(self.columns) or any(row[len(self.columns) :]):
                raise InputError(
                    f"Line {number} of {self.path} has {len(row)} cells, but the header has {len(self.columns)}. "
                    "Mend or remove that line."
                )
        self.codes, self.were_zeros_restored = self._read_codes(width)

    def missing_error(self, what: str, advice: str) -> InputError:
        shown = ", ".join(name[:30] for name in self.columns[:40])
        return InputError(f"{self.path} has no {what}. Its columns are {shown}. {advice}")

    def _read_codes(self, width: int) -> tuple[list[str], bool]:
        column = self.columns.index(CODE)
        written = [row[column].strip() for _, row in self._rows]
        # A spreadsheet takes codes for numbers, and then not one of them keeps a leading zero.
        as_numbers = all(code.isdecimal() and (code == "0" or code[0] != "0") for code in written if code)
        width = (width or max(map(len, written))) if as_numbers else len(written[0])
        lines: dict[str, int] = {}
        for (number, _), code in zip(self._rows, written):
            code = code.zfill(width) if as_numbers and code else code
            if not code or len(code) != width:
                raise InputError(
                    f"Line {number} of {self.path} has the code {code[:80]!r}, but others have {width} characters. "
                    "Write one character for each choice, and keep the column as text in a spreadsheet."
                )
            if lines.setdefault(code, number) != number:
                raise InputError(
                    f"Lines {lines[code]} and {number} of {self.path} both have the code {code[:80]!r}. "
                    "Keep one row for each architecture."
                )
        return list(lines), list(lines) != written

    def numbers(self, name: str) -> dict[str, float]:
        """Map each code to its number in a column, leaving out the empty cells."""
        column = self.columns.index(name)
        values = {}
        for code, (number, row) in zip(self.codes, self._rows):
            cell = row[column].strip()
            with_point = cell if self._delimiter == "," else cell.replace(",", ".")
            try:
                value = float(with_point or "nan")
            except ValueError:
                raise InputError(
                    f"Line {number} of {self.path} has {cell[:80]!r} in the column {name!r}. "
                    "Write a plain number there, or nothing."
                ) from None
            if math.isfinite(value):
                values[code] = value
        return values
