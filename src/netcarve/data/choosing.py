"""Chooses between a folder's class folders and its tables: one labels the training pictures, the other any more."""

import re
from contextlib import suppress

from netcarve.data import columns, target_columns
from netcarve.data.cells import labels_in
from netcarve.data.class_folders import label_by_folders
from netcarve.data.file_index import FileIndex
from netcarve.data.file_names import BY_FILE_NAME
from netcarve.data.folders import Folder
from netcarve.data.labelling import Labelling
from netcarve.data.leftovers import CSV_ADVICE
from netcarve.data.names import listing, split_of_file
from netcarve.data.read_options import ReadOptions
from netcarve.data.rows import label_by_tables
from netcarve.data.table_search import Search, find_tables
from netcarve.data.tables import LABEL_COLUMNS, SUFFIXES, Table
from netcarve.errors import InputError

_UNREAD_SHOWN = 6
_GUESSES = re.compile("predict|preds|result|output", re.IGNORECASE)  # in the name of a table of a model's answers


def label_by_tables_or_folders(root: Folder, files: FileIndex, options: ReadOptions) -> Labelling:
    search = find_tables(root, files)
    if options.label is not None and all(len(table.header) < 2 for table in search.tables):
        raise InputError(
            f"--label names a column, but no table in {root.path} has one beside its pictures. Leave it out, or give "
            f"--label {BY_FILE_NAME} if the pictures' names start with their classes."
        )
    used = _tables_of_targets(search, files, options)
    if used:
        labelling = label_by_given_tables(used, files, options)
    else:
        labelling, used = _choose(root, search, files, options)

    unused = _unused_tables(search.tables, used)
    lists = [table for table in unused if _is_only_a_list(table)]
    if others := [table for table in unused if table not in lists]:
        advice = "To use one, give it as the data, or name its column with --label."
        labelling.warnings.append(f"Tables that are not used for labels: {_names(others, root)}. {advice}")
    if lists:
        advice = f"If they give splits or classes, {CSV_ADVICE}."
        labelling.warnings.append(f"Lists of pictures that are not obeyed: {_names(lists, root)}. {advice}")
    if search.unread:
        causes = [f"{str(path.relative_to(root.path))!r} ({cause})" for path, cause in search.unread.items()]
        more = f" and {len(causes) - _UNREAD_SHOWN} more" if len(causes) > _UNREAD_SHOWN else ""
        labelling.warnings.append(f"Not read: {', '.join(causes[:_UNREAD_SHOWN])}{more}.")
        if any(path.suffix.lower() in SUFFIXES for path in search.unread):
            labelling.warnings[-1] += f" To use the labels or splits of such a file, {CSV_ADVICE}."
    return labelling


def _tables_of_targets(search: Search, files: FileIndex, options: ReadOptions) -> list[Table]:
    """Return the tables to take tags or numbers from, if those are wanted. Folders give them only for lack of any."""
    if not options.reads_targets or options.class_depth is not None:
        return []
    if options.label is None:
        return _likeliest(search.near or search.far, files)
    named = [table for table in search.tables if target_columns.named_columns(table, options.label)]
    return _likeliest(named or search.tables, files)


def _choose(root: Folder, search: Search, files: FileIndex, options: ReadOptions) -> tuple[Labelling, list[Table]]:
    """Return the labelling by class folders, by tables or by both, and the tables that it has used."""
    by_folders, refusal = _by_folders(root, search, files, options)
    candidates = _candidates(search, by_folders, files, options)
    tables_lead = _tables_lead(candidates, by_folders, files, options)
    used = [] if tables_lead else _add_splits_of_tables(by_folders, search.tables, files, options)
    if tables_lead or (options.label is not None and not used):
        used = candidates or search.tables
        return _by_leading_tables(used, by_folders, refusal, files, options), used
    if refusal:
        raise InputError(refusal)
    return by_folders, used


def label_by_given_tables(given: list[Table], files: FileIndex, options: ReadOptions) -> Labelling:
    """Read these tables. With --label, read those of them that have that column."""
    if options.class_depth is not None:
        raise InputError(f"--class-depth is for class folders, and the labels are in {given[0].path}. Leave it out.")
    if options.label is None:
        return label_by_tables([(table, None) for table in given], files, options)
    with_columns = [(table, columns.column_called(table, options.label)) for table in given]
    if options.reads_targets:  # there may be several columns, which the reader finds again
        found = [(table, target_columns.named_columns(table, options.label)) for table in given]
        with_columns = [(table, some[0] if some else None) for table, some in found]
    if all(column is None for _, column in with_columns):
        table = given[0]
        titles = [table.title(column) for column in range(len(table.header)) if column != table.file_column]
        raise InputError(
            f"--label is {options.label!r}, but beside its files {table.path} has only {', '.join(titles[:12])}. "
            "Give a column's name, or its number from 1."
        )
    return label_by_tables([pair for pair in with_columns if pair[1] is not None], files, options)


def _by_folders(root: Folder, search: Search, files: FileIndex, options: ReadOptions) -> tuple[Labelling, str | None]:
    """Return the labelling by class folders, or an empty one with the reason why they cannot be read."""
    nothing = Labelling({}, "class folders", "")
    try:
        labelling = label_by_folders(root, options.class_depth)
    except InputError as error:
        return nothing, str(error)
    if labelling.doubt:
        rivals = [table for table in search.tables if len(table.header) > 1]
        rivals = [table for table in rivals if columns.column_of_classes(table, labelling.classes()) is None]
        if _cover_training(rivals, labelling, files):  # a table has other classes than the top folders, too
            return nothing, f"{labelling.doubt} Add one of these."
        labelling.warnings.append(f"{labelling.doubt} This run takes the first.")
    return labelling, None


def _candidates(search: Search, by_folders: Labelling, files: FileIndex, options: ReadOptions) -> list[Table]:
    """Return the tables that would give the labels, if tables do."""
    if options.label is not None:
        named = [table for table in search.tables if columns.column_called(table, options.label) is not None]
        return _likeliest(named, files)
    if options.class_depth is not None:
        return []
    has_classes = len(by_folders.classes()) > 1
    near_rows, far_rows = (sum(len(table.rows) for table in some) for some in (search.near, search.far))
    likeliest = _likeliest(search.near if has_classes or near_rows >= far_rows / 2 else search.far, files)
    # A table beside the labels may hold anything, such as captions, or the test pictures without their classes.
    with_labels = [table for table in likeliest if table.column(LABEL_COLUMNS) is not None]
    labels_training = any(split_of_file(table.path, files.root) in (None, "train") for table in with_labels)
    return with_labels if labels_training else likeliest


def _likeliest(found: list[Table], files: FileIndex) -> list[Table]:
    """Leave out bare lists and a model's answers. If a table is named for training, keep only those of the splits."""
    wide = [table for table in found if len(table.header) > 1]
    truths = [table for table in wide if not _GUESSES.search(table.path.name)] or wide
    splits = [split_of_file(table.path, files.root) for table in truths]
    return [table for table, split in zip(truths, splits) if split] if "train" in splits else truths


def _tables_lead(candidates: list[Table], by_folders: Labelling, files: FileIndex, options: ReadOptions) -> bool:
    """Return whether the tables label the training pictures. Beside class folders, they must add something."""
    if not candidates or len(by_folders.classes()) < 2:
        return bool(candidates)
    if options.label is not None or options.group is not None:
        return _cover_training(candidates, by_folders, files)
    labelling = [(table, column) for table in candidates if (column := _likely_label_column(table)) is not None]
    if not _cover_training([table for table, _ in labelling], by_folders, files):
        return False
    labels = {label for table, column in labelling for some in labels_in(table.cells(column)) for label in some}
    return any(_has_splits(table, files) for table in candidates) or not labels <= by_folders.classes()


def _has_splits(table: Table, files: FileIndex) -> bool:
    return bool(split_of_file(table.path, files.root)) or columns.split_column(table, []) is not None


def _cover_training(found: list[Table], by_folders: Labelling, files: FileIndex) -> bool:
    """Return whether the tables name at least half of the pictures in the training split's class folders."""
    named: set[str] = set()
    for table in found:
        split = split_of_file(table.path, files.root)
        for cell in set(table.cells(table.file_column)):
            named.update(files.find(cell, table.path, split).paths)
    items = by_folders.items["train"]
    return sum(1 for item in items if item.name in named) >= len(items) / 2


def _likely_label_column(table: Table) -> int | None:
    """Return a column with a usual name for labels, or else the second of two columns if its values repeat."""
    column = table.column(LABEL_COLUMNS)
    if column is None and len(table.header) == 2:
        other = 1 - table.file_column
        if len(set(table.cells(other))) <= len(table.rows) / 2:
            return other
    return column


def _by_leading_tables(
    leading: list[Table], by_folders: Labelling, refusal: str | None, files: FileIndex, options: ReadOptions
) -> Labelling:
    """Read the tables, and take any further split from the class folders. `refusal` is why those are of no use."""
    try:
        labelling = label_by_given_tables(leading, files, options)
    except InputError as error:
        raise InputError(f"{error} Or leave the table aside: {refusal}" if refusal else str(error)) from error
    differs_from_folders = len(by_folders.classes()) > 1 and not labelling.classes() <= by_folders.classes()
    if differs_from_folders and options.label is None:
        labelling.warnings.append(
            f"The labels come from {leading[0].path.name}, and not from the folders' names. --class-depth 1 would "
            "take those."
        )
    _add_splits(labelling, by_folders)
    return labelling


def _add_splits(labelling: Labelling, other: Labelling) -> bool:
    """Take from another labelling the splits that this one lacks, if they have its classes. Say whether it had any."""
    classes = labelling.classes()
    in_use = {item.name for items in labelling.items.values() for item in items if item.label in classes}
    has_added = False
    for split, items in other.items.items():
        new = [item for item in items if item.name not in in_use]
        if classes.isdisjoint(labelling.classes(split)) and any(item.label in classes for item in new):
            labelling.items[split] = new
            labelling.origin += f"; for the {split} split, {other.origin}"
            has_added = True
    return has_added


def _add_splits_of_tables(
    labelling: Labelling, found: list[Table], files: FileIndex, options: ReadOptions
) -> list[Table]:
    """Let tables such as val.csv label the splits that have no class folders. Return the tables that did."""
    classes = labelling.classes()
    if sum(item.label in classes for items in labelling.items.values() for item in items) == len(files.paths):
        return []
    used = []
    for table in found:
        if _GUESSES.search(table.path.name):
            continue
        column = columns.column_called(table, options.label) if options.label else None
        if column is None:
            column = columns.column_of_classes(table, classes)
        if column is not None:
            with suppress(InputError):  # it is then reported as unused
                by_table = label_by_tables([(table, column)], files, options, needs_training=False)
                if _add_splits(labelling, by_table):
                    labelling.warnings += by_table.warnings
                    used.append(table)
    return used


def _unused_tables(found: list[Table], used: list[Table]) -> list[Table]:
    """Return the tables that are not used, but for a folder's part of a table of the same name above it."""
    unused = []
    for table in found:
        wholes = [other for other in used if other.path.name == table.path.name and len(other.rows) >= len(table.rows)]
        if not any(table.path.is_relative_to(whole.path.parent) for whole in wholes):
            unused.append(table)
    return unused


def _is_only_a_list(table: Table) -> bool:
    """Return whether a table has nothing beside its files but their splits, or values that never repeat."""
    others = set(range(len(table.header))) - {table.file_column, columns.split_column(table, [])}
    has_labels = table.column(LABEL_COLUMNS) is not None
    return not has_labels and all(len(set(table.cells(column))) == len(table.rows) for column in others)


def _names(found: list[Table], root: Folder) -> str:
    return listing([str(table.path.relative_to(root.path)) for table in found])
