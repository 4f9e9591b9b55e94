"""Finds the tags or the numbers in a table, and notices a table that has those where one class was expected."""

from collections import Counter
from collections.abc import Collection, Sequence

from netcarve.data import columns, targets
from netcarve.data.cells import Labels, is_made_of, label_of
from netcarve.data.columns import LabelColumn
from netcarve.data.dataset import MULTILABEL
from netcarve.data.names import listing
from netcarve.data.tables import LABEL_COLUMNS, Table
from netcarve.errors import InputError

_TAG_COLUMNS = ("tags", "tag", *LABEL_COLUMNS)
_NUMBER_COLUMNS = ("target", "value", "label", "grade", "score", "y")
_LEAST_NUMBERS = 0.9  # of the cells of a column of numbers
_MOST_FRACTIONAL_CLASSES = 5
_MOST_WHOLE_CLASSES = 20  # if most of them occur only once or twice
_MOST_COMBINED = 0.05  # of the rows


def named_columns(table: Table, label: str) -> list[int] | None:
    """Return the columns that --label names, with commas between several, or None if the table lacks one."""
    whole = columns.column_called(table, label)
    found = [whole] if whole is not None else [columns.column_called(table, name) for name in label.split(",")]
    return None if None in found else [column for column in found if column is not None]


def target_column(table: Table, kind: str, label: str | None, taken: Collection[int | None]) -> LabelColumn:
    """Return each row's tags or numbers as one label. `taken` are the columns that hold something else."""
    free = [column for column in range(len(table.header)) if column not in (table.file_column, *taken)]
    free = [column for column in free if any(table.cells(column))]
    chosen = named_columns(table, label) if label else None
    if kind == MULTILABEL:
        chosen = chosen or _tag_columns(table, free)
        labels = _listed_tags(table, chosen[0]) if len(chosen) == 1 else _marked_tags(table, chosen)
    else:
        chosen = chosen or _number_columns(table, free)
        labels = _numbers(table, chosen)
    if len(chosen) == 1:
        return LabelColumn(labels, None, table.title(chosen[0]))
    return LabelColumn(labels, None, f"the columns {listing([_name(table, column) for column in chosen], 3)}")


def _name(table: Table, column: int) -> str:
    return table.header[column] or f"column {column + 1}"


def _only(table: Table, candidates: list[int], what: str) -> list[int]:
    if not candidates:
        raise InputError(f"{table.path} has no column of {what}. Name one with --label, or leave --task out.")
    if len(candidates) > 1:
        names = listing([_name(table, column) for column in candidates])
        raise InputError(f"{table.path} has several columns that may be the {what}: {names}. Choose with --label.")
    return candidates


def _tag_columns(table: Table, free: list[int]) -> list[int]:
    usual = table.column(_TAG_COLUMNS)
    marked = columns.marked_columns(table, free)
    if usual in free and usual not in marked:
        return [usual]
    return marked if len(marked) > 1 else _only(table, free, "tags")


def _number_columns(table: Table, free: list[int]) -> list[int]:
    numeric = [column for column in free if _holds_numbers(table.cells(column))]
    usual = table.column(_NUMBER_COLUMNS)
    return [usual] if usual in numeric else _only(table, numeric or free, "numbers")


def _holds_numbers(cells: list[str]) -> bool:
    filled = [cell.replace(",", ".") for cell in cells if label_of(cell) is not None]
    return bool(filled) and sum(targets.number_in(cell) is not None for cell in filled) >= _LEAST_NUMBERS * len(filled)


def _listed_tags(table: Table, column: int) -> list[Labels]:
    """An empty cell means no tag, and NA no label. A picture that has several rows has the tags of them all."""
    files, cells = table.cells(table.file_column), table.cells(column)
    if line := next((line for (line, _), cell in zip(table.rows, cells) if "\n" in cell), None):
        raise InputError(
            f"{table.path}, line {line}, ends a cell of several lines. Look for a quotation mark that is not closed."
        )
    by_file: dict[str, set[str]] = {}
    for file, tags in zip(files, targets.tags_in(cells, may_split_at_spaces=len(set(files)) > 0.9 * len(files))):
        by_file.setdefault(file, set()).update(tags)
    is_missing = [cell != "" and label_of(cell) is None for cell in cells]
    return [() if missing else (targets.as_label(sorted(by_file[file])),) for file, missing in zip(files, is_missing)]


def _marked_tags(table: Table, chosen: list[int]) -> list[Labels]:
    labels: list[Labels] = []
    for line, row in table.rows:
        marks = {_name(table, column): columns.mark(row[column]) for column in chosen}
        if odd := [row[column] for column in chosen if columns.mark(row[column]) is None]:
            raise InputError(f"{table.path}, line {line}, has {odd[0]!r} in a column of tags. Write 1 or 0.")
        is_missing = any(row[column] and label_of(row[column]) is None for column in chosen)
        labels.append(() if is_missing else (targets.as_label({name: int(bool(x)) for name, x in marks.items()}),))
    return labels


def _numbers(table: Table, chosen: list[int]) -> list[Labels]:
    # 1,234 has a decimal comma if another cell of its column can have no other.
    has_decimal_commas = {
        column: any("," in cell and targets.number_in(cell) is not None for cell in table.cells(column))
        for column in chosen
    }
    labels: list[Labels] = []
    for line, row in table.rows:
        numbers = {}
        for column in chosen:
            cell = row[column]
            number = targets.number_in(cell.replace(",", ".") if has_decimal_commas[column] else cell)
            if number is not None:
                numbers[table.header[column] or (targets.UNNAMED if len(chosen) == 1 else f"column {column + 1}")] = (
                    number
                )
            elif label_of(cell) is not None:
                raise InputError(
                    f"{table.path}, line {line}, has {cell!r} in {table.title(column)}. Write a plain number, without "
                    "a unit or a separator of thousands, or choose another column with --label."
                )
        labels.append((targets.as_label(numbers),) if len(numbers) == len(chosen) else ())
    return labels


def require_classes(labels: Sequence[Labels], origin: str) -> None:
    """Refuse a column that may hold tags or numbers. This is for a user who has not given --task."""
    counts = Counter(some[0] for some in labels if len(some) == 1)
    combined = sorted(label for label in counts if is_made_of(label, counts))
    if sum(counts[label] for label in combined) > _MOST_COMBINED * len(labels):
        raise InputError(
            f"In {origin}, pictures seem to have several labels: {listing(combined, 3)}. Add --task multilabel, or "
            "--task classes to make each combination a class."
        )
    numbers = [targets.number_in(label) for label in counts]
    if not numbers or None in numbers:
        return
    is_fractional = any(number % 1 for number in numbers if number)
    is_sparse = counts.total() < 3 * len(counts)
    if len(counts) > (_MOST_FRACTIONAL_CLASSES if is_fractional else _MOST_WHOLE_CLASSES) and (
        is_fractional or is_sparse
    ):
        raise InputError(
            f"The labels in {origin} look like measurements: {listing(list(counts), 4)}. Add --task regression, or "
            "--task classes to make each value a class."
        )
