"""A folder of pictures, labelled by its folders or by the tables in it."""

from collections.abc import Sequence
from pathlib import Path

from netcarve.data import folders, pictures, tables
from netcarve.data.dataset import Source, Wanted, listing, split_in
from netcarve.data.decoding import Item, decode
from netcarve.errors import InputError

Found = dict[str, list[Item]]


def read_pictures(root: Path, wanted: Wanted, table: Path | None = None) -> Source:
    """With `table`, that alone gives the labels."""
    warnings: list[str] = []
    with pictures.decoding():
        paths = [table] if table else _tables_in(root)
        files = tables.Files(folders.picture_files(root) if paths else [])
        parsed = [*filter(None, (tables.parse(path, files) for path in paths))]
        if table and not parsed:
            raise InputError(
                f"{table} names none of the {len(files.paths):,} pictures in {root}. Put it beside the pictures or "
                "their folders, with a column of file names and a column 'label'."
            )
        if parsed and not table and not wanted.group and _folders_are_classes(root, parsed, files):
            names = listing([found.path.name for found in parsed])
            warnings.append(f"The folders name the classes, and {names} is not used. To use it, give it as the data.")
            parsed = []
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


def _tables_in(root: Path) -> list[Path]:
    """At the top, or else in the folders just below."""

    def within(folder: Path) -> list[Path]:
        found = (path for path in folders.entries(folder) if path.suffix.lower() in tables.SUFFIXES)
        return [path for path in found if "submission" not in path.name.lower() and path.is_file()]

    return within(root) or [path for folder in folders.subfolders(root) for path in within(folder)]


def _folders_are_classes(root: Path, parsed: Sequence[tables.Table], files: tables.Files) -> bool:
    """A table beside class folders may hold anything, such as predictions. It labels only if it has other labels."""
    try:
        classes = {item.label for item in folders.by_folders(root, []).get("train", [])}
    except InputError:
        return False
    if len(classes) < 2 or all(map(split_in, classes)):
        return False
    for table in parsed:
        column = table.column(tables.LABEL_COLUMNS)
        if table.column(["split", "set", "subset"]) is not None or split_in(table.path.stem):
            return False
        if column is None and len(table.header) == 2 and len(table.rows) >= len(files.paths) / 2:
            column = 1 - table.files
        if column is not None and not {row[column] for _, row in table.rows} <= {*classes, ""}:
            return False
    return True


def _by_tables(
    root: Path, parsed: Sequence[tables.Table], files: tables.Files, wanted: Wanted, warnings: list[str]
) -> Found:
    found: Found = {}
    owners: dict[str, Path] = {}
    for table in parsed:
        split = split_in(table.path.stem) or (split_in(table.path.parent.name) if table.path.parent != root else None)
        for name, items in tables.items_of(table, split, files, wanted.group, warnings).items():
            if (other := owners.setdefault(name, table.path)) != table.path:
                raise InputError(f"{other} and {table.path} both label {name} pictures. Give one of them as the data.")
            found[name] = items
    if len(parsed) == 1 and len(found) == 1:  # one table for all, whose pictures may lie in split folders
        (name, items), found = found.popitem(), {}
        for item in items:
            folder = Path(item.name).relative_to(root).parts[:-1]
            own = None if split_in(parsed[0].path.stem) or item.label in folder[:1] else split_in("".join(folder[:1]))
            found.setdefault(own or name, []).append(item)
    used = {item.name for items in found.values() for item in items}
    if unused := [path for path in files.paths if path not in used]:
        warnings.append(f"Pictures that no row labels are not used: {len(unused)}. {listing(unused, 3)}.")
    return found
