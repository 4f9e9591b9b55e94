"""Keeps users' text as text, in a terminal and in a spreadsheet."""

import re
import unicodedata
from collections.abc import Sequence

_DIRECTION_MARKS = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: object) -> str:
    """One line, with whatever a terminal would obey spelled out."""
    return "".join(
        c.encode("unicode_escape").decode()
        if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") or c in _DIRECTION_MARKS
        else c
        for c in str(text)
    )


def csv_cell(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running a name as a formula."""
    text = printable(text)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-[0-9]+", text)
    return "'" + text if is_formula else text


def labelled(rows: Sequence[tuple[str, str]]) -> list[str]:
    width = max([9, *(len(label) for label, _ in rows)])
    return [f"  {label:<{width}}  {text}" for label, text in rows]


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Numbers first and to the right, so that a name of any width cannot break the columns."""
    widths = [max(len(str(row[column])) for row in rows) for column in range(len(rows[0]) - 1)]
    return ["  " + "  ".join([*(str(x).rjust(width) for x, width in zip(row, widths)), str(row[-1])]) for row in rows]
