"""Keeps users' text as text, in a terminal and in a spreadsheet."""

import re
import unicodedata

_DIRECTION_MARKS = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: object) -> str:
    """Return the text as one line, with whatever a terminal would obey spelled out."""
    return "".join(
        c.encode("unicode_escape").decode()
        if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") or c in _DIRECTION_MARKS
        else c
        for c in str(text)
    )


def csv_cell(text: str) -> str:
    """Return the text, after an apostrophe if a spreadsheet would run it as a formula."""
    text = printable(text)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-[0-9]+(\.[0-9]+)?", text)
    return "'" + text if is_formula else text
