"""A folder of pictures, labelled by its folders or by the tables in it."""

from collections.abc import Sequence
from pathlib import Path

from netcarve.data import columns, folders, pictures, tables
from netcarve.data.dataset import Source
from netcarve.data.decoding import Item, decode
from netcarve.data.names import listing, split_in
from netcarve.data.naming import Files
from netcarve.data.read_options import ReadOptions
from netcarve.errors import InputError

Found = dict[str, list[Item]]
_UNREAD = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".tar.gz", ".rar", ".7z")


def read_pictures(root: Path, wanted: ReadOptions, table: Path | None = None) -> Source:
    """With `table`, that alone gives the labels."""
    warnings: list[str] = []
    with pictures.decoding():
        paths = [table] if table else _tables_in(root, warnings)
        files = Files(root, folders.picture_files(root) if paths else [])
        parsed = [*filter(None, (tables.parse(path, files) for path in paths))]
        if table and not parsed:
            raise InputError(
                f"{table} names none of the {len(files.paths):,} pictures in {root}. Put it beside the pictures or "
                "their folders, with a column of file names and a column 'label'."
            )
        if not table:
            parsed = _that_label(root, parsed, files, bool(wanted.group), warnings)
        found = _by_tables(root, parsed, files, wanted, warnings) if parsed else folders.by_folders(root, warnings)
    if not any(found.values()):
        raise InputError(
            f"No labelled pictures in {root}. {' '.join([*warnings, ''])}Give it one folder per class, such as "
            f"{root / 'cat' / '1.jpg'}, or a CSV file with the columns 'file' and 'label'."
        )
    spellings: dict[str, list[str]] = {}
    for label in sorted({item.label for items in found.values() for item in items}):
        spellings.setdefault(label.casefold(), []).append(label)
    if alike := [label for labels in spellings.values() if len(labels) > 1 < len(labels[0]) for label in labels]:
        warnings.append(f"Labels that differ only in letter case count as different classes: {listing(alike)}.")
    layout = f"labels in {', '.join(found.path.name for found in parsed)}" if parsed else "class folders"
    return decode(layout, root, found, wanted, warnings)


def _tables_in(root: Path, warnings: list[str]) -> list[Path]:
    """At the top, or else in the folders just below."""

    def within(folder: Path) -> list[Path]:
        found = (path for path in folders.entries(folder) if path.suffix.lower() in tables.SUFFIXES)
        found = (path for path in found if path.suffix.lower() != ".jsonl" or path.stem == "metadata")
        return [path for path in found if "submission" not in path.name.lower() and path.is_file()]

    found = within(root) or [path for folder in folders.subfolders(root) for path in within(folder)]
    if not found and (unread := [p.name for p in folders.entries(root) if p.name.lower().endswith(_UNREAD)]):
        warnings.append(f"Not read: {listing(unread)}. Save a spreadsheet of labels as CSV, and unpack archives.")
    return found


def _split_of(table: tables.Table, root: Path) -> str | None:
    return split_in(table.path.stem) or (split_in(table.path.parent.name) if table.path.parent != root else None)


def _that_label(
    root: Path, parsed: list[tables.Table], files: Files, grouped: bool, warnings: list[str]
) -> list[tables.Table]:
    """A table that lies beside pictures may hold anything, such as captions or predictions."""
    used = parsed
    if train := next((table for table in parsed if _split_of(table, root) == "train"), None):
        labelled = train.column(tables.LABEL_COLUMNS) is not None
        used = [
            t for t in parsed if _split_of(t, root) and (not labelled or t.column(tables.LABEL_COLUMNS) is not None)
        ]
    if used and not grouped and _folders_are_classes(root, used, files, warnings):
        used = []
    if left := [table.path.name for table in parsed if table not in used]:
        warnings.append(f"Tables that are not used for labels: {listing(left)}. To use one, give it as the data.")
    return used


def _folders_are_classes(root: Path, parsed: Sequence[tables.Table], files: Files, warnings: list[str]) -> bool:
    """Unless the tables label most of the training pictures, and either split them or have labels of their own."""
    try:
        items = folders.by_folders(root, []).get("train", [])
    except InputError:
        return False
    classes, labels = {item.label for item in items}, dict[str, str | None]()
    if len(classes) < 2:
        return False
    for table in parsed:
        column = table.column(tables.LABEL_COLUMNS)
        if (
            column is None
            and len(table.header) == 2
            and 2 * len({row[1 - table.files] for _, row in table.rows}) <= len(table.rows)
        ):
            column = 1 - table.files
        for _, row in table.rows if column is not None else ():
            labels |= dict.fromkeys(files.named(row[table.files]), columns.label_of(row[column or 0]))
    if 2 * sum(item.name in labels for item in items) < len(items):
        return True
    if not set(labels.values()) <= {*classes, None}:
        warnings.append(f"The labels come from {parsed[0].path.name}, and not from the folders' names.")
        return False
    return not any(_split_of(table, root) or table.column(columns.SPLIT_COLUMNS) is not None for table in parsed)


def _by_tables(
    root: Path, parsed: Sequence[tables.Table], files: Files, wanted: ReadOptions, warnings: list[str]
) -> Found:
    found: Found = {}
    owners: dict[str, Path] = {}
    for table in parsed:
        split = _split_of(table, root)
        for name, items in columns.items_of(table, split, files, wanted.group, warnings).items():
            if (other := owners.setdefault(name, table.path)) != table.path:
                raise InputError(f"{other} and {table.path} both label {name} pictures. Give one of them as the data.")
            found[name] = items
    if len(parsed) == 1 and len(found) == 1:  # one table for all, whose pictures may lie in split folders
        (name, items), found = found.popitem(), {}
        for item in items:
            above = (part for part in Path(item.name).relative_to(root).parts[:-1] if part != item.label)
            found.setdefault(next(filter(None, map(split_in, above)), name), []).append(item)
        if "train" not in found or _split_of(parsed[0], root):
            found = {name: items}
    used = {item.name for items in found.values() for item in items}
    if unused := [path for path in files.paths if path not in used]:
        warnings.append(f"Pictures that no row labels are not used: {len(unused)}. {listing(unused, 3)}.")
    return found
