"""Reads a folder of pictures, labelled by its folders or by the tables in it."""

from collections.abc import Sequence
from pathlib import Path

from netcarve.data import columns, folders, pictures, tables
from netcarve.data.dataset import Source
from netcarve.data.decoding import decode
from netcarve.data.file_index import FileIndex
from netcarve.data.names import listing, split_in, split_of_file
from netcarve.data.pictures import Item
from netcarve.data.read_options import ReadOptions
from netcarve.data.tables import LABEL_COLUMNS, Table
from netcarve.errors import InputError

Items = dict[str, list[Item]]  # by split
_UNREAD = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".tar.gz", ".rar", ".7z")


def read_pictures(root: Path, options: ReadOptions, table: Path | None = None) -> Source:
    """Label and decode the pictures below `root`. If there is a `table`, that alone gives the labels."""
    warnings: list[str] = []
    with pictures.decoding():
        paths = [table] if table else _tables_in(root, warnings)
        files = FileIndex(root, folders.picture_files(root) if paths else [])
        parsed = list(filter(None, (tables.parse(path, files) for path in paths)))
        if table and not parsed:
            raise InputError(
                f"{table} names none of the {len(files.paths):,} pictures in {root}. Put it beside the pictures or "
                "their folders, with a column of file names and a column 'label'."
            )
        if not table:
            parsed = _tables_with_labels(root, parsed, files, bool(options.group), warnings)
        if parsed:
            splits = _from_tables(root, parsed, files, options.group, warnings)
        else:
            splits = folders.label_by_folders(root, warnings)
    if not any(splits.values()):
        raise InputError(
            f"No labelled pictures in {root}. {' '.join([*warnings, ''])}Give it one folder per class, such as "
            f"{root / 'cat' / '1.jpg'}, or a CSV file with the columns 'file' and 'label'."
        )
    spellings: dict[str, list[str]] = {}
    for label in sorted({item.label for items in splits.values() for item in items}):
        spellings.setdefault(label.casefold(), []).append(label)
    # Single letters, such as A and a, are meant to differ.
    if alike := [label for labels in spellings.values() if len(labels) > 1 and len(labels[0]) > 1 for label in labels]:
        warnings.append(f"Labels that differ only in letter case count as different classes: {listing(alike)}.")
    layout = f"labels in {', '.join(each.path.name for each in parsed)}" if parsed else "class folders"
    return decode(layout, root, splits, options, warnings)


def _is_table(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".jsonl" and path.stem != "metadata":
        return False
    return suffix in tables.SUFFIXES and "submission" not in path.name.lower() and path.is_file()


def _tables_in(root: Path, warnings: list[str]) -> list[Path]:
    """Return the tables at the top, or else those in the folders just below."""
    entries = folders.non_pictures(root)
    paths = list(filter(_is_table, entries))
    if not paths:
        paths = [path for child in folders.subfolders(root) for path in folders.non_pictures(child) if _is_table(path)]
    unread = [path.name for path in entries if path.name.lower().endswith(_UNREAD)]
    if unread and not paths:
        warnings.append(f"Not read: {listing(unread)}. Save a spreadsheet of labels as CSV, and unpack archives.")
    return paths


def _tables_with_labels(
    root: Path, parsed: list[Table], files: FileIndex, is_grouped: bool, warnings: list[str]
) -> list[Table]:
    """Return the tables that give the labels. One beside pictures may hold anything, such as captions."""
    used = parsed
    if train := next((table for table in parsed if split_of_file(table.path, root) == "train"), None):
        used = [table for table in parsed if split_of_file(table.path, root)]
        if train.column(LABEL_COLUMNS) is not None:
            used = [table for table in used if table.column(LABEL_COLUMNS) is not None]
    if used and not is_grouped and _folders_are_classes(root, used, files, warnings):
        used = []
    if unused := [table.path.name for table in parsed if table not in used]:
        warnings.append(f"Tables that are not used for labels: {listing(unused)}. To use one, give it as the data.")
    return used


def _label_column(table: Table) -> int | None:
    """Return a column with a usual name for labels, or else the second of two columns if its values repeat."""
    column = table.column(LABEL_COLUMNS)
    if column is None and len(table.header) == 2:
        other = 1 - table.file_column
        if len({row[other] for _, row in table.rows}) <= len(table.rows) / 2:
            return other
    return column


def _folders_are_classes(root: Path, parsed: Sequence[Table], files: FileIndex, warnings: list[str]) -> bool:
    """Prefer class folders, unless the tables label most training pictures and add splits or labels of their own."""
    try:
        items = folders.label_by_folders(root, []).get("train", [])
    except InputError:
        return False
    classes = {item.label for item in items}
    if len(classes) < 2:
        return False
    labels: dict[str, str | None] = {}
    for table in parsed:
        column = _label_column(table)
        if column is not None:
            for _, row in table.rows:
                labels |= dict.fromkeys(files.find(row[table.file_column]), columns.label_of(row[column]))
    if sum(1 for item in items if item.name in labels) < len(items) / 2:
        return True
    if not set(labels.values()) <= {*classes, None}:
        warnings.append(f"The labels come from {parsed[0].path.name}, and not from the folders' names.")
        return False
    return not any(split_of_file(t.path, root) or t.column(columns.SPLIT_COLUMNS) is not None for t in parsed)


def _from_tables(root: Path, parsed: list[Table], files: FileIndex, group: str | None, warnings: list[str]) -> Items:
    splits: Items = {}
    origins: dict[str, Path] = {}
    for table in parsed:
        for name, items in columns.items_of(table, split_of_file(table.path, root), files, group, warnings).items():
            other = origins.setdefault(name, table.path)
            if other != table.path:
                raise InputError(f"{other} and {table.path} both label {name} pictures. Give one of them as the data.")
            splits[name] = items
    if len(parsed) == len(splits) == 1 and not split_of_file(parsed[0].path, root):
        # One table for all, whose pictures may lie in split folders.
        [(name, items)] = splits.items()
        by_folder: Items = {}
        for item in items:
            parents = (part for part in Path(item.name).relative_to(root).parts[:-1] if part != item.label)
            split = next(filter(None, map(split_in, parents)), name)
            by_folder.setdefault(split, []).append(item)
        if "train" in by_folder:
            splits = by_folder
    used = {item.name for items in splits.values() for item in items}
    if unused := [path for path in files.paths if path not in used]:
        warnings.append(f"Pictures that no row labels are not used: {len(unused)}. {listing(unused, 3)}.")
    return splits
