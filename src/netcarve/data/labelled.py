"""Reads a folder of pictures, labelled by its folders, by its tables or by both.

One rule holds throughout: whatever looks like labels or data and is not used gets a warning.
"""

import os
import re
from collections import Counter
from pathlib import Path

from netcarve.data import columns, folders, pictures, tables
from netcarve.data.cells import labels_in, odd_label_warnings
from netcarve.data.class_folders import label_by_folders
from netcarve.data.dataset import Source
from netcarve.data.decoding import decode
from netcarve.data.file_index import FileIndex
from netcarve.data.file_names import BY_FILE_NAME, classes_in_names, label_by_names
from netcarve.data.folders import Folder
from netcarve.data.labelling import Labelling
from netcarve.data.masks import find_masks
from netcarve.data.names import listing, plain_name, split_in, split_of_file
from netcarve.data.read_options import ReadOptions
from netcarve.data.rows import label_by_tables
from netcarve.data.table_search import Search, find_tables
from netcarve.data.tables import LABEL_COLUMNS, Table
from netcarve.errors import InputError

_LABEL_FOLDERS = ("labels", "annotations", "meta", "metadata", "csv", "splits", "lists")  # they lie beside the pictures
_GUESSES = re.compile("predict|preds|result|output", re.IGNORECASE)  # in the name of a table of a model's answers


def read_pictures(path: Path, options: ReadOptions, may_leave: bool = True) -> Source:
    """Label and decode the pictures below a folder, or those that a table names.

    `may_leave` says whether a table may name pictures outside the folder.
    """
    with pictures.decoding():
        root = folders.scan(path) if path.is_dir() else _folder_of_table(path)
        masks = [] if options.keep_masks else find_masks(root.pictures)
        root = root.without(set(masks)) if masks else root
    files = FileIndex(root.path, root.pictures, may_leave)
    if not path.is_dir():
        labelling = _by_given_table(path, files, options)
    elif plain_name(options.label or "") == BY_FILE_NAME:
        labelling = label_by_names(root)
    else:
        labelling = _by_tables_or_folders(root, files, options)
    warnings = labelling.warnings
    if not any(labelling.items.values()):
        raise InputError(" ".join([f"No labelled pictures in {root.path}.", *warnings, _way_to_labels(root, options)]))

    if masks:
        example = os.path.relpath(masks[0], root.path)
        warnings.append(f"Left out {len(masks):,} masks, such as {example!r}. --keep-masks takes them for pictures.")
    warnings += _unused_pictures(root, labelling)
    warnings += odd_label_warnings({item.label for items in labelling.items.values() for item in items})
    source = decode(labelling.layout, root.path, labelling.items, options, warnings)
    source.labels_from = labelling.origin
    return source


def _folder_of_table(table: Path) -> Folder:
    folder = folders.scan(table.parent)
    lies_apart = not folder.pictures and folder.name.lower() in _LABEL_FOLDERS
    return folders.scan(table.parent.parent) if lies_apart else folder


def _by_given_table(path: Path, files: FileIndex, options: ReadOptions) -> Labelling:
    table = tables.parse(path, files)
    if table is None:
        raise InputError(
            f"{path} names none of the {len(files.paths):,} pictures in {files.root}. Put it beside the pictures or "
            "their folders, or write their whole paths, with a column of file names and a column 'label'."
        )
    return _by_tables([table], files, options)


def _by_tables(chosen: list[Table], files: FileIndex, options: ReadOptions) -> Labelling:
    if options.label is None:
        return label_by_tables([(table, None) for table in chosen], files, options.group)
    with_columns = [(table, columns.column_called(table, options.label)) for table in chosen]
    if all(column is None for _, column in with_columns):
        table = chosen[0]
        titles = [table.title(column) for column in range(len(table.header)) if column != table.file_column]
        raise InputError(
            f"--label is {options.label!r}, but beside its files {table.path} has only {', '.join(titles[:12])}. "
            "Give a column's name, or its number from 1."
        )
    return label_by_tables([pair for pair in with_columns if pair[1] is not None], files, options.group)


def _by_tables_or_folders(root: Folder, files: FileIndex, options: ReadOptions) -> Labelling:
    """Let the class folders or the tables label the training pictures, and the other label any further split."""
    search = find_tables(root, files)
    doubt = None
    try:
        by_folders = label_by_folders(root, options.class_depth)
    except InputError as error:
        by_folders, doubt = Labelling({}, "class folders", ""), error

    used = _main_tables(search, by_folders, files, options)
    if used:
        try:
            labelling = _by_tables(used, files, options)
        except InputError as error:
            raise InputError(f"{error} Or leave the table aside: {doubt}" if doubt else str(error)) from error
        if len(by_folders.classes()) > 1 and not labelling.classes() <= by_folders.classes() and not options.label:
            remark = "and not from the folders' names. --class-depth 1 would take those"
            labelling.warnings.append(f"The labels come from {used[0].path.name}, {remark}.")
        _add_splits(labelling, by_folders)
    elif doubt:
        raise doubt
    else:
        labelling = by_folders
        used = _add_splits_of_tables(labelling, [*search.near, *search.far], files, options.group)

    if unused := _unused_tables([*search.near, *search.far], used):
        advice = "To use one, give it as the data, or name its column with --label."
        labelling.warnings.append(f"Tables that are not used for labels: {_relative(unused, root)}. {advice}")
    if search.unread and not used:
        advice = (
            "Give an archive or an array file as the data, and save labels as a CSV file with a row for each picture."
        )
        labelling.warnings.append(f"Not read: {_relative(search.unread, root)}. {advice}")
    return labelling


def _unused_tables(found: list[Table], used: list[Table]) -> list[Path]:
    """Return the tables that are not used, but for a folder's part of a table of the same name above it."""
    paths = []
    for table in found:
        wholes = [other for other in used if other.path.name == table.path.name and len(other.rows) >= len(table.rows)]
        if not any(table.path.is_relative_to(whole.path.parent) for whole in wholes):
            paths.append(table.path)
    return paths


def _main_tables(search: Search, by_folders: Labelling, files: FileIndex, options: ReadOptions) -> list[Table]:
    """Return the tables that label the training pictures, with those of the other splits beside them."""
    has_classes = len(by_folders.classes()) > 1
    if options.label is not None:
        found = [*search.near, *search.far]
        if not found:
            raise InputError(
                f"--label names a column, but no table in {files.root} names its pictures. Leave it out, or give "
                f"--label {BY_FILE_NAME} if the pictures' names start with their classes."
            )
        found = [table for table in found if columns.column_called(table, options.label) is not None] or found
    elif options.class_depth is not None:
        return []
    else:
        found = search.near if has_classes or _rows(search.near) >= _rows(search.far) / 2 else search.far
    found = [table for table in found if len(table.header) > 1]
    found = [table for table in found if not _GUESSES.search(table.path.name)] or found
    if any(split_of_file(table.path, files.root) == "train" for table in found):
        found = [table for table in found if split_of_file(table.path, files.root)]
    # A table beside the labels may hold anything, such as captions, or the test pictures without their classes.
    with_labels = [table for table in found if table.column(LABEL_COLUMNS) is not None]
    if options.label is None and any(split_of_file(table.path, files.root) in (None, "train") for table in with_labels):
        found = with_labels
    is_asked_for = options.label is not None or options.group is not None
    return found if is_asked_for or not has_classes or _add_to_folders(found, by_folders, files) else []


def _rows(found: list[Table]) -> int:
    return sum(len(table.rows) for table in found)


def _add_to_folders(found: list[Table], by_folders: Labelling, files: FileIndex) -> bool:
    """Return whether tables label most training pictures, and give them splits or labels that the folders do not."""
    labelled: set[str] = set()
    labels: set[str] = set()
    for table in found:
        column = _likely_label_column(table)
        if column is not None:
            labels.update(label for some in labels_in(table.cells(column)) for label in some)
            for cell in set(table.cells(table.file_column)):
                labelled.update(files.find(cell, table.path).paths)
    items = by_folders.items["train"]
    if sum(1 for item in items if item.name in labelled) < len(items) / 2:
        return False
    has_splits = any(split_of_file(t.path, files.root) or columns.split_column(t, []) is not None for t in found)
    return has_splits or not labels <= by_folders.classes()


def _likely_label_column(table: Table) -> int | None:
    """Return a column with a usual name for labels, or else the second of two columns if its values repeat."""
    column = table.column(LABEL_COLUMNS)
    if column is None and len(table.header) == 2:
        other = 1 - table.file_column
        if len(set(table.cells(other))) <= len(table.rows) / 2:
            return other
    return column


def _add_splits(labelling: Labelling, other: Labelling) -> list[str]:
    """Take from another labelling the splits that this one lacks, if they have its classes. Return their names."""
    classes = labelling.classes()
    in_use = {item.name for items in labelling.items.values() for item in items if item.label in classes}
    added = []
    for split, items in other.items.items():
        new = [item for item in items if item.name not in in_use]
        if classes.isdisjoint(labelling.classes(split)) and any(item.label in classes for item in new):
            labelling.items[split] = new
            labelling.origin += f"; for the {split} split, {other.origin}"
            added.append(split)
    return added


def _add_splits_of_tables(labelling: Labelling, found: list[Table], files: FileIndex, group: str | None) -> list[Table]:
    """Let tables such as val.csv label the splits that have no class folders. Return the tables that did."""
    used = []
    for table in found:
        split = split_of_file(table.path, files.root)
        is_lacking = split is not None and labelling.classes().isdisjoint(labelling.classes(split))
        column = columns.column_of_classes(table, labelling.classes()) if is_lacking else None
        if column is not None and not _GUESSES.search(table.path.name):
            by_table = label_by_tables([(table, column)], files, group)
            if _add_splits(labelling, by_table):
                labelling.warnings += by_table.warnings
                used.append(table)
    return used


def _unused_pictures(root: Folder, labelling: Labelling) -> list[str]:
    """Warn of the pictures that got no label, by the outermost folders that have no other kind."""
    used = {item.name for items in labelling.items.values() for item in items}
    counts: Counter[str] = Counter()
    waiting = [root]
    while waiting:
        folder = waiting.pop()
        unused = [path for path in folder.pictures if path not in used]
        if unused and len(unused) == len(folder.pictures) and folder is not root:
            counts[str(folder.path)] = len(unused)
        elif unused:
            counts.update(path for path in unused if os.path.dirname(path) == str(folder.path))
            waiting += reversed(folder.children)
    if not counts:
        return []
    places = _relative([Path(place) for place, _ in counts.most_common()], root, most=4)
    return [f"Pictures without a label are not used: {counts.total():,} ({places})."]


def _relative(paths: list[Path], root: Folder, most: int = 8) -> str:
    return listing([str(path.relative_to(root.path)) for path in paths], most)


def _way_to_labels(root: Folder, options: ReadOptions) -> str:
    if options.label is None and (classes := classes_in_names(root)):
        return (
            f"The pictures' names start with {listing(classes)}. If those are the classes, add --label {BY_FILE_NAME}."
        )
    top = next((child.path for child in root.filled if split_in(child.name) == "train"), root.path)
    return (
        f"Give it one folder per class, such as {top / 'cat' / '1.jpg'}, or a CSV file with the columns 'file' "
        "and 'label'."
    )
