"""Works out which columns of a table hold the labels, the splits and the groups."""

import re
from collections.abc import Sequence
from pathlib import Path

from netcarve.data.file_index import FileIndex
from netcarve.data.names import SPLIT_NAMES, listing, natural_order, plain_name, split_in
from netcarve.data.pictures import Item
from netcarve.data.tables import LABEL_COLUMNS, Table
from netcarve.errors import InputError

SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage", "dataset")
_NO_LABEL = ("", "nan", "n/a", "#n/a", "na", "null")


def label_of(cell: object) -> str | None:
    """Return the label in a cell, if any. A spreadsheet writes 3 as 3.0, and has many ways to write nothing."""
    text = re.sub(r"^(-?\d+)[.,]0+$", r"\1", str(cell).strip())
    return None if cell is None or text.casefold() in _NO_LABEL else text


def _labels(table: Table, taken: Sequence[int | None]) -> list[str | None]:
    """Return each row's label: from a column with a usual name, the only free column, or one-hot columns."""
    columns = [list(map(label_of, cells)) for cells in zip(*(row for _, row in table.rows))]
    named = table.column(LABEL_COLUMNS)
    if named is not None and named not in taken:
        return columns[named]
    others = [index for index, cells in enumerate(columns) if index not in (table.file_column, *taken) and any(cells)]
    if len(others) > 1:  # a column whose cells all differ numbers the rows
        others = [index for index in others if len(set(columns[index])) < len(table.rows)] or others
    if len(others) < 2:
        return columns[others[0]] if others else [None] * len(table.rows)
    marks = [[table.header[i] for i in others if columns[i][row] != "0"] for row in range(len(table.rows))]
    if all(len(names) == 1 and names[0] for names in marks) and all(set(columns[i]) <= {"0", "1"} for i in others):
        return [names[0] for names in marks]
    names = [table.header[index] or f"column {index + 1}" for index in others]
    raise InputError(f"{table.path} has several columns that may be the class: {listing(names)}. Name one 'label'.")


def items_of(
    table: Table, split: str | None, files: FileIndex, group: str | None, warnings: list[str]
) -> dict[str, list[Item]]:
    """Return a table's labelled pictures by split. `split` is that of the whole table, if it has one."""
    group_column = table.column([plain_name(group)]) if group else None
    split_column = table.column(SPLIT_COLUMNS)
    if split_column is not None and not any(split_in(row[split_column]) for _, row in table.rows):
        split_column = None
    if table.is_encoding_guessed and any(not cell.isascii() for _, row in table.rows for cell in row):
        warnings.append(
            f"{table.path} is not Unicode, and is read as Windows-1252. If the classes look wrong, save it as UTF-8."
        )
    items: dict[str, dict[str, Item]] = {}
    missing, unlabelled = [], []
    width = max((index + 1 for index, name in enumerate(table.header) if name), default=len(table.header))
    for (line, row), label in zip(table.rows, _labels(table, (group_column, split_column))):
        place = f"{table.path}, line {line}"
        cell = row[table.file_column]
        if any(row[width:]):
            raise InputError(
                f"{place}, has more cells than the header. Put quotation marks around a label with a separator in it."
            )
        if label is None:
            unlabelled.append(cell)
            continue
        if split_column is not None:
            split = split_in(row[split_column])
            if split is None:
                choices = listing(list(SPLIT_NAMES))
                raise InputError(f"{place}, has the split {row[split_column]!r}. Write one of {choices}.")
        if "\n" in label + cell:
            raise InputError(f"{place}, ends a cell of several lines. Look for a quotation mark that is not closed.")
        paths = files.find(cell, split, table.path)
        if len(paths) > 1:
            paths = [path for path in paths if Path(path).parent.name == label] or paths
        if len(paths) > 1:
            raise InputError(f"{place}: {cell!r} may be {listing(paths, 3)}. Write its folder and its extension too.")
        if not paths:
            missing.append(cell)
            continue
        item = Item(paths[0], label, None if group_column is None else row[group_column] or None)
        earlier = items.setdefault(split or "train", {}).setdefault(item.name, item)
        if earlier.label != label:
            raise InputError(f"{place}, gives {cell!r} the label {label!r}, but it has {earlier.label!r}. Keep one.")
    for names, reason in ((missing, "whose picture is missing"), (unlabelled, "without a label")):
        if names:
            warnings.append(f"Rows of {table.path} {reason} are skipped: {len(names)}. {listing(names, 5)}.")
    return {name: _in_order(list(by_path.values())) for name, by_path in items.items()}


def _in_order(items: list[Item]) -> list[Item]:
    """Sort items as class folders would list them, whatever the order of the rows."""
    rank = {label: index for index, label in enumerate(natural_order({item.label for item in items}))}
    return sorted(items, key=lambda item: (rank[item.label], item.name))
