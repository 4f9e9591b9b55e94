"""Works out which columns of a table hold the labels and the splits."""

import functools
import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from netcarve.data.cells import Labels, label_of, labels_in
from netcarve.data.names import SPLIT_NAMES, listing, natural_order, plain_name, split_in
from netcarve.data.tables import LABEL_COLUMNS, Table
from netcarve.errors import InputError

SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage", "dataset")
_WORDS_FOR_MARKS = {"true": 1, "x": 1, "false": 0, "": 0}
_LEAST_MARKS = 0.9  # of the cells of a one-hot column. The rest may be a total, or mistyped.
_LEAST_WITH_ONE_MARK = 0.8  # of the rows of one-hot columns
_VAGUE_NAMES = ("category", "target", "species")  # beside which any other column of words may be the one
_MOST_OFFERED = 6


class LabelColumn(NamedTuple):
    """The labels of a table's rows. `column` is None if they come from one-hot columns, or if there are none."""

    labels: list[Labels]
    column: int | None
    name: str  # as a message gives it


def column_called(table: Table, name: str) -> int | None:
    """Return the column that --label means, by its name or by its number from 1."""
    named = table.column([plain_name(name)]) if plain_name(name) else None
    number = re.fullmatch(r"(?:column *)?([0-9]{1,4})", name.strip().lower())
    if named is not None or not number:
        return named
    column = int(number[1]) - 1
    return column if 0 <= column < len(table.header) and column != table.file_column else None


def column_of_classes(table: Table, classes: Collection[str]) -> int | None:
    """Return the column whose cells are mostly among these classes. One with a usual name comes first."""
    for column in [table.column(LABEL_COLUMNS), *range(len(table.header))]:
        if column is not None and column != table.file_column:
            known = [labels for labels in labels_in(table.cells(column)) if labels and labels[0] in classes]
            if len(known) > len(table.rows) / 2:
                return column
    return None


def split_column(table: Table, warnings: list[str]) -> int | None:
    """Return the column of the splits, known by its name or by its words. Warn of one that cannot be obeyed."""
    named = table.column(SPLIT_COLUMNS)
    if named is not None and any(map(split_in, set(table.cells(named)))):
        return named
    columns = [column for column in range(len(table.header)) if column != table.file_column]
    for column in columns:
        splits = {SPLIT_NAMES.get(cell.lower()) for cell in table.cells(column)}
        if "train" in splits and None not in splits:
            return column
    if _one_hot(table, columns):  # a class may be called anything
        return None
    for column in columns:
        words = sorted(set(table.cells(column)))
        if _is_about_splits(table, column) and len(words) > 1:
            warnings.append(unknown_splits_warning(f"{table.title(column)} of {table.path}", words))
    return None


def _is_about_splits(table: Table, column: int) -> bool:
    """Return whether a column has a name such as split, fold or is_valid."""
    name = plain_name(table.header[column])
    is_flag = name.startswith("is") and split_in(table.header[column]) is not None
    return name in (*SPLIT_COLUMNS, *SPLIT_NAMES, "fold", "kfold") or "split" in name or is_flag


def unknown_splits_warning(column: str, words: list[str]) -> str:
    return (
        f"The splits in {column} are not obeyed, since they are {listing(words, 4)}. To keep them, write train, "
        "validation and test in a column 'split'."
    )


def label_column(table: Table, taken: Collection[int | None], warnings: list[str]) -> LabelColumn:
    """Find the labels: in a column with a usual name, in one-hot columns, or in the only column that is left."""
    free = [column for column in range(len(table.header)) if column not in (table.file_column, *taken)]
    usual = [column for name in LABEL_COLUMNS for column in free if plain_name(table.header[column]) == name]
    if usual:
        chosen = in_column(table, usual[0])
        others = usual[1:]
        if plain_name(table.header[usual[0]]) in _VAGUE_NAMES:
            others += [column for column in free if column not in usual and _has_words_that_repeat(table, column)]
        varying = [column for column in others if len(set(table.cells(column))) > 1]
        if rivals := [table.header[column] for column in varying if not _says_the_same(table, usual[0], column)]:
            warnings.append(
                f"The labels are {chosen.name} of {table.path}, and not {listing(rivals)}. --label chooses another."
            )
        return chosen
    values = {column: set(map(label_of, set(table.cells(column)))) for column in free}
    filled = [column for column in free if values[column] != {None}]
    plain = [column for column in filled if not _is_about_splits(table, column)]
    if one_hot := _one_hot(table, filled) or _one_hot(table, plain):
        return one_hot
    # A column of classes has more than one value, and fewer than there are rows. Others number or date the rows.
    likely = [column for column in plain if 1 < len(values[column]) < len(table.rows)] or filled
    if len(likely) > 1:
        likely = [column for column in likely if _is_about_whole_pictures(table, column)]
        if not likely:
            raise InputError(
                f"{table.path} has several rows for most of its pictures, as a list of boxes does. netcarve gives a "
                "whole picture one class. Cut the objects out, or write a table with one row for each picture."
            )
    if len(likely) > 1:
        offers = " ".join(_offer(table, column, values[column]) for column in likely[:_MOST_OFFERED])
        if len(marked_columns(table, likely)) > 1:
            offers = f"--task multilabel takes each column of ones and zeros for a tag. {offers}"
        raise InputError(f"{table.path} has several columns that may be the class. {offers} Add one of these.")
    return in_column(table, likely[0]) if likely else LabelColumn([()] * len(table.rows), None, "no column")


def in_column(table: Table, column: int) -> LabelColumn:
    return LabelColumn(labels_in(table.cells(column)), column, table.title(column))


def _is_about_whole_pictures(table: Table, column: int) -> bool:
    """Return whether a column has one value for most pictures. Pictures of the same bare name are one here."""
    files = table.cells(table.file_column)
    return len(set(zip(files, table.cells(column)))) < 1.5 * len(set(files))


def _has_words_that_repeat(table: Table, column: int) -> bool:
    values = set(table.cells(column))
    return len(values) <= len(table.rows) / 2 and any(character.isalpha() for value in values for character in value)


def _says_the_same(table: Table, first: int, second: int) -> bool:
    """Return whether two columns divide the rows alike, as a class's name and its number do."""
    one, other = table.cells(first), table.cells(second)
    return len(set(one)) == len(set(other)) == len(set(zip(one, other)))


def _offer(table: Table, column: int, values: set[str | None]) -> str:
    header = table.header[column]
    is_typable = re.fullmatch(r"[^\W\d]\w*", header) and column_called(table, header) == column
    named = f" ({header!r})" if header and not is_typable else ""
    classes = listing(natural_order(filter(None, values)), 3)
    return f"--label {header if is_typable else column + 1}{named} gives the classes {classes}."


@functools.lru_cache(64)
def mark(cell: str) -> bool | None:
    """Return whether a cell is marked, or None if it is neither a one nor a zero."""
    text = (label_of(cell) or "").lower()
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(_WORDS_FOR_MARKS.get(text, text)))
    return None


def marked_columns(table: Table, columns: list[int]) -> list[int]:
    """Return those of the columns that have a name, and nearly nothing but ones and zeros."""
    most_others = (1 - _LEAST_MARKS) * len(table.rows)
    return [c for c in columns if table.header[c] and list(map(mark, table.cells(c))).count(None) <= most_others]


def _one_hot(table: Table, columns: list[int]) -> LabelColumn | None:
    """Read the columns of ones and zeros as one class each, if nearly every row has just one mark among them."""
    marks = {table.header[column]: list(map(mark, table.cells(column))) for column in marked_columns(table, columns)}
    rows = zip(*marks.values())
    labels = [() if None in row else tuple(name for name, is_marked in zip(marks, row) if is_marked) for row in rows]
    if len(marks) < 2 or sum(1 for some in labels if len(some) == 1) < _LEAST_WITH_ONE_MARK * len(labels):
        return None
    return LabelColumn(labels, None, f"the one-hot columns {listing(list(marks), 3)}")
