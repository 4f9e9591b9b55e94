"""What the columns of a table of labels mean."""

import re
from collections.abc import Sequence
from pathlib import Path

from netcarve.data.decoding import Item
from netcarve.data.names import SPLIT_NAMES, listing, natural_order, split_in
from netcarve.data.naming import Files
from netcarve.data.tables import LABEL_COLUMNS, Table, plain_name
from netcarve.errors import InputError

SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage", "dataset")
_NO_LABEL = ("", "nan", "n/a", "#n/a", "na", "null")


def label_of(cell: object) -> str | None:
    """A spreadsheet writes 3 as 3.0, and has many ways to write nothing."""
    text = re.sub(r"^(-?\d+)[.,]0+$", r"\1", str(cell).strip())
    return None if cell is None or text.casefold() in _NO_LABEL else text


def _labels(table: Table, taken: Sequence[int | None]) -> list[str | None]:
    """Of each row."""
    columns = [[*map(label_of, cells)] for cells in zip(*(row for _, row in table.rows))]
    if (chosen := table.column(LABEL_COLUMNS)) is not None and chosen not in taken:
        return columns[chosen]
    others = [index for index, cells in enumerate(columns) if index not in (table.files, *taken) and any(cells)]
    if len(others) > 1:  # a column whose cells all differ numbers the rows
        others = [index for index in others if len(set(columns[index])) < len(table.rows)] or others
    if len(others) < 2:
        return columns[others[0]] if others else [None] * len(table.rows)
    marks = [[table.header[i] for i in others if columns[i][row] != "0"] for row in range(len(table.rows))]
    if all(len(names) == 1 and names[0] for names in marks) and all({*columns[i]} <= {"0", "1"} for i in others):
        return [names[0] for names in marks]
    names = [table.header[index] or f"column {index + 1}" for index in others]
    raise InputError(f"{table.path} has several columns that may be the class: {listing(names)}. Name one 'label'.")


def items_of(
    table: Table, split: str | None, files: Files, group: str | None, warnings: list[str]
) -> dict[str, list[Item]]:
    """By split. `split` is that of the whole table, if it has one."""
    groups, splits = table.column([plain_name(group)]) if group else None, table.column(SPLIT_COLUMNS)
    if splits is not None and not any(split_in(row[splits]) for _, row in table.rows):
        splits = None
    if table.guessed and any(not cell.isascii() for _, row in table.rows for cell in row):
        warnings.append(
            f"{table.path} is not Unicode, and is read as Windows-1252. If the classes look wrong, save it as UTF-8."
        )
    found: dict[str, dict[str, Item]] = {}
    missing, unlabelled = list[str](), list[str]()
    for (line, row), label in zip(table.rows, _labels(table, (groups, splits))):
        place, cell = f"{table.path}, line {line}", row[table.files]
        if any(table.header) and any(row[max(i for i, name in enumerate(table.header) if name) + 1 :]):
            raise InputError(
                f"{place}, has more cells than the header. Put quotation marks around a label with a separator in it."
            )
        if label is None:
            unlabelled.append(cell)
            continue
        own = split if splits is None else split_in(row[splits])
        if splits is not None and own is None:
            raise InputError(f"{place}, has the split {row[splits]!r}. Write one of {listing(list(SPLIT_NAMES))}.")
        if "\n" in label + cell:
            raise InputError(f"{place}, ends a cell of several lines. Look for a quotation mark that is not closed.")
        paths = files.named(cell, own, table.path)
        if len(paths) > 1:
            paths = [path for path in paths if Path(path).parent.name == label] or paths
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
