"""Turns the rows of tables into labelled pictures, and reports every row that gives none."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from netcarve.data import columns, target_columns
from netcarve.data.cells import Labels
from netcarve.data.columns import LabelColumn
from netcarve.data.file_index import FileIndex
from netcarve.data.labelling import Labelling, by_split_folder, in_order
from netcarve.data.names import SPLIT_NAMES, listing, plain_name, split_in, split_of_file
from netcarve.data.pictures import Item
from netcarve.data.read_options import ReadOptions
from netcarve.data.tables import Table
from netcarve.errors import InputError

_MOST_WITH_SEVERAL_LABELS = 0.2  # of the rows


def label_by_tables(
    chosen: Sequence[tuple[Table, int | None]], files: FileIndex, options: ReadOptions, needs_training: bool = True
) -> Labelling:
    """Read tables, each with its column of labels, or with None if that is still to be found.

    `needs_training` is as for `by_split_folder`.
    """
    warnings: list[str] = []
    origins: dict[str, list[str]] = {}  # the tables' names, by the name of their column
    splits: dict[str | None, dict[str, tuple[Item, Path]]] = {}
    for table, column in chosen:
        reader = _TableReader(table, column, files, options, warnings)
        origins.setdefault(reader.labels.name, []).append(str(table.path.relative_to(files.root)))
        for line, split, item in reader.items():
            earlier, other_table = splits.setdefault(split, {}).setdefault(item.name, (item, table.path))
            if earlier.label != item.label:
                conflict = f"{table.path}, line {line}, gives {Path(item.name).name!r} the label {item.label!r}"
                if other_table == table.path:
                    advice = "Keep one." if options.reads_targets else "Keep one class, or add --task multilabel."
                    raise InputError(f"{conflict}, but it has {earlier.label!r}. {advice}")
                raise InputError(
                    f"{conflict}, but {other_table} gives {earlier.label!r}. Give one of them as the data."
                )

    by_split = {split: {name: item for name, (item, _) in rows.items()} for split, rows in splits.items()}
    unsplit = by_split.pop(None, {})
    items = {str(split): list(rows.values()) for split, rows in by_split.items()}
    # A table without splits may have its pictures in split folders.
    rest = [item for name, item in unsplit.items() if not any(name in rows for rows in by_split.values())]
    for split, more in by_split_folder(rest, files.root, needs_training).items():
        items[split] = items.get(split, []) + more
    layout = f"labels in {', '.join(dict.fromkeys(table.path.name for table, _ in chosen))}"
    origin = " and ".join(f"{column} of {', '.join(names)}" for column, names in origins.items())
    return Labelling({split: in_order(some) for split, some in items.items() if some}, layout, origin, warnings)


class _TableReader:
    """Reads one table. What it skips goes into `warnings`."""

    labels: LabelColumn

    def __init__(
        self, table: Table, column: int | None, files: FileIndex, options: ReadOptions, warnings: list[str]
    ) -> None:
        self.table = table
        self.files = files
        self.warnings = warnings
        group = options.group
        self.group_column = table.column([plain_name(group)]) if group and plain_name(group) else None
        self.split_column = columns.split_column(table, warnings)
        taken = (self.group_column, self.split_column)
        if options.reads_targets:
            self.labels = target_columns.target_column(table, str(options.label_kind), options.label, taken)
        elif column is None:
            self.labels = columns.label_column(table, taken, warnings)
        else:
            self.labels = columns.in_column(table, column)
        if options.label_kind is None:
            target_columns.require_classes(self.labels.labels, f"{self.labels.name} of {table.path}")
        if table.is_encoding_guessed and any(not cell.isascii() for _, row in table.rows for cell in row):
            warnings.append(
                f"{table.path} is not Unicode, and is read as Windows-1252. "
                "If the classes look wrong, save it as UTF-8."
            )

    def items(self) -> Iterator[tuple[int, str | None, Item]]:
        """Yield the line, the split and the picture of each row that has one picture and one label."""
        table = self.table
        self._check_widths()
        self._report_unlabelled()
        rows = [(line, row, some[0]) for (line, row), some in zip(table.rows, self.labels.labels) if len(some) == 1]
        splits = self._splits([(line, row) for line, row, _ in rows])
        found = [self.files.find(row[table.file_column], table.path, split) for (_, row, _), split in zip(rows, splits)]
        # If day1/a.png is here, day2/b.png is not another name for day1/b.png. Otherwise the pictures have just moved.
        proven_depths = {each.written_folders for each in found if each.shared_folders and not each.is_elsewhere}
        missing = []
        for (line, row, label), split, match in zip(rows, splits, found):
            cell = row[table.file_column]
            if "\n" in label + cell:
                raise self._error(line, "ends a cell of several lines. Look for a quotation mark that is not closed.")
            paths = match.paths
            if not paths or (match.is_elsewhere and match.written_folders in proven_depths):
                missing.append(cell)
                continue
            if len(paths) > 1:
                paths = self._in_named_folder(cell, label, split) or paths
            if len(paths) > 1:
                raise InputError(
                    f"{table.path}, line {line}: {cell!r} may be {listing(paths, 3)}. Write its folder and its "
                    "extension too."
                )
            group = None if self.group_column is None else row[self.group_column] or None
            yield line, split, Item(paths[0], label, group)
        self._report(missing, "whose picture is missing")

    def _in_named_folder(self, cell: str, label: str, split: str | None) -> Sequence[str]:
        """Of several pictures with one name, return that in the folder of its label, or in one that the table names."""
        name = cell.replace("\\", "/").rpartition("/")[2]
        for folder in (label, *self._folders_in_name):
            found = self.files.find(f"{folder}/{name}", self.table.path, split)
            if found.shared_folders and found.paths:
                return found.paths
        return []

    @functools.cached_property
    def _folders_in_name(self) -> list[str]:
        stem = self.table.path.stem.casefold()
        named = [
            name for name in self.files.folder_names if re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stem)
        ]
        return sorted(named, key=lambda name: (-len(name), name))

    def _error(self, line: int, fault: str) -> InputError:
        return InputError(f"{self.table.path}, line {line}, {fault}")

    def _check_widths(self) -> None:
        header = self.table.header
        width = max((index + 1 for index, name in enumerate(header) if name), default=len(header))
        for line, row in self.table.rows:
            if any(row[width:]):
                advice = "Put quotation marks around a label with a separator in it."
                raise self._error(line, f"has more cells than the header. {advice}")

    def _splits(self, rows: list[tuple[int, list[str]]]) -> list[str | None]:
        if self.split_column is None:
            return [split_of_file(self.table.path, self.files.root)] * len(rows)
        splits = {word: split_in(word) for word in set(self.table.cells(self.split_column))}
        for line, row in rows:
            if splits[row[self.split_column]] is None:
                word = row[self.split_column]
                raise self._error(
                    line, f"has the split {word!r}. Write one of {listing(list(SPLIT_NAMES), len(SPLIT_NAMES))}."
                )
        return [splits[row[self.split_column]] for _, row in rows]

    def _report_unlabelled(self) -> None:
        """Report the rows with no label or with several. Refuse a table in which many have several."""
        table = self.table
        rows: list[tuple[list[str], Labels]] = [(row, some) for (_, row), some in zip(table.rows, self.labels.labels)]
        several = [row[table.file_column] for row, labels in rows if len(labels) > 1]
        if len(several) > _MOST_WITH_SEVERAL_LABELS * len(rows):
            raise InputError(
                f"{len(several):,} rows of {table.path} have several labels: {listing(several, 3)}. Add --task "
                "multilabel, keep one label in each row, or choose another column with --label."
            )
        self._report(several, "with several labels", " --task multilabel would use them.")
        unlabelled = [row for row, labels in rows if not labels]
        words = [] if self.labels.column is None else sorted({row[self.labels.column] for row in unlabelled} - {""})
        remark = f" {listing(words)} counts as no label: if it is a class, rename it." if words else ""
        self._report([row[table.file_column] for row in unlabelled], "without a label", remark)

    def _report(self, names: list[str], reason: str, remark: str = "") -> None:
        if names:
            skipped = f"Rows of {self.table.path} {reason} are skipped: {len(names)}."
            self.warnings.append(f"{skipped} {listing(names, 5)}.{remark}")
