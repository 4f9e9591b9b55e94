"""Reads a folder of pictures, labelled by its folders, by its tables or by both.

One rule holds throughout: whatever looks like labels or data and is not used gets a warning.
"""

import os
from pathlib import Path

from netcarve.data import folders, leftovers, pictures, tables
from netcarve.data.cells import odd_label_warnings
from netcarve.data.choosing import label_by_given_tables, label_by_tables_or_folders
from netcarve.data.dataset import Source
from netcarve.data.decoding import decode
from netcarve.data.file_index import FileIndex
from netcarve.data.file_names import BY_FILE_NAME, label_by_names
from netcarve.data.folders import Folder
from netcarve.data.labelling import Labelling
from netcarve.data.masks import find_masks
from netcarve.data.names import plain_name, split_in
from netcarve.data.read_options import ReadOptions
from netcarve.errors import InputError

_LABEL_FOLDERS = ("labels", "annotations", "meta", "metadata", "csv", "splits", "lists")  # they lie beside the pictures


def read_pictures(path: Path, options: ReadOptions, may_leave: bool = True) -> Source:
    """Label and decode the pictures below a folder, or those that a table names.

    `may_leave` says whether a table may name pictures outside the folder.
    """
    with pictures.decoding():
        root = folders.scan(path) if path.is_dir() else _folder_of_table(path)
        masks = [] if options.keep_masks else find_masks(root.pictures)
    skipped = [file for file in root.pictures if options.skips_avif and file.lower().endswith(".avif")]
    if masks or skipped:
        root = root.without({*masks, *skipped})
    files = FileIndex(root.path, root.pictures, may_leave)
    if not path.is_dir():
        labelling = _by_given_table(path, files, options)
    elif plain_name(options.label or "") == BY_FILE_NAME:
        labelling = label_by_names(root)
    else:
        labelling = label_by_tables_or_folders(root, files, options)
    warnings = [*labelling.warnings, *leftovers.unread_annotations(root), *leftovers.hints_in_names(root, labelling)]
    if not any(labelling.items.values()):
        raise InputError(" ".join([f"No labelled pictures in {root.path}.", *warnings, _way_to_labels(root)]))

    if masks:
        example = os.path.relpath(masks[0], root.path)
        warnings.append(f"Left out {len(masks):,} masks, such as {example!r}. --keep-masks takes them for pictures.")
    warnings += leftovers.unused_pictures(root, labelling)
    if not options.reads_targets:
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
    if len(table.header) < 2:
        raise InputError(f"{path} lists pictures, but no labels. Give their folder, or {leftovers.CSV_ADVICE}.")
    return label_by_given_tables([table], files, options)


def _way_to_labels(root: Folder) -> str:
    top = next((child.path for child in root.filled if split_in(child.name) == "train"), root.path)
    return (
        f"Give it one folder per class, such as {top / 'cat' / '1.jpg'}, or a CSV file with the columns 'file' "
        "and 'label'."
    )
