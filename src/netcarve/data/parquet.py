"""Reads Parquet files of pictures and labels, as Hugging Face stores them."""

import functools
import io
import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from netcarve.data import cache, targets
from netcarve.data.cells import label_of, labels_in
from netcarve.data.columns import SPLIT_COLUMNS, unknown_splits_warning
from netcarve.data.dataset import MULTILABEL, Source
from netcarve.data.decoding import decode
from netcarve.data.names import listing, plain_name, split_in, split_of_file
from netcarve.data.pictures import Item
from netcarve.data.read_options import ReadOptions
from netcarve.data.tables import LABEL_COLUMNS
from netcarve.data.target_columns import require_classes
from netcarve.errors import InputError, first_line


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and path.stem != "metadata" and path.is_file()


class _PictureReader:
    """Reads the column of pictures a row group at a time, and keeps the last two."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read = functools.lru_cache(2)(self._row_group)

    @staticmethod
    def _row_group(path: Path, column: str, index: int) -> Any:
        from pyarrow import ArrowException, parquet

        try:
            return parquet.ParquetFile(path).read_row_group(index, [column]).column(0)
        except ArrowException as error:
            raise OSError(str(error)) from error

    def open(self, path: Path, column: str, row_group: int, row: int) -> BinaryIO:
        with self._lock:
            cell = self._read(path, column, row_group)[row].as_py()
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        if not content:
            raise OSError("the file holds no picture there")
        return io.BytesIO(content)


@dataclass(frozen=True, slots=True)
class _ParquetItem(Item):
    reader: Any = None
    place: tuple = ()
    version: object = None

    def open(self) -> BinaryIO:
        return self.reader.open(*self.place)

    def stamp(self) -> object:
        return self.version


def _columns(path: Path, schema: Any, options: ReadOptions) -> tuple[str, str, list[str]]:
    """Return the column of the pictures, that of the labels, and the names of the classes if the file has them."""
    wanted = options.label
    features: dict[str, Any] = {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    # A list of classes is described by the "feature" of its items.
    features = {key: f.get("feature", f) for key, f in features.items() if isinstance(f, dict)}
    named = {key: list(map(str, f["names"])) for key, f in features.items() if isinstance(f, dict) and f.get("names")}
    images = [field.name for field in schema if "binary" in str(field.type) and "list" not in str(field.type)]
    images = [name for name in images if plain_name(name) in ("image", "img")] or images
    labels = [name for usual in LABEL_COLUMNS for name in schema.names if plain_name(name) == usual][:1] or list(named)
    if wanted is not None:
        labels = [name for name in schema.names if plain_name(name) == plain_name(wanted)]
        labels = labels or [name for number, name in enumerate(schema.names, 1) if str(number) == wanted]
    has_labels = len(labels) == 1 and labels[0] in schema.names
    holds_lists = has_labels and schema.field(labels[0]).type.num_fields
    if len(images) != 1 or not has_labels or (holds_lists and options.label_kind != MULTILABEL):
        raise InputError(
            f"{path} needs one column of pictures, 'image', and one of single classes, 'label', but has "
            f"{listing(schema.names)}. Choose the classes with --label, or rename columns. Lists of labels need "
            "--task multilabel."
        )
    return images[0], labels[0], named.get(labels[0], [])


class _Contents(NamedTuple):
    rows: list[tuple[str | None, Item | None]]  # each row's word for its split, and its item if it has a label
    classes: list[str]
    label_column: str


def _contents(path: Path, reader: _PictureReader, options: ReadOptions) -> _Contents:
    from pyarrow import parquet

    file = parquet.ParquetFile(path)
    version = cache.stamp(path)
    image_column, label_column, names = _columns(path, file.schema_arrow, options)
    by_number = dict(enumerate(names))
    plain = {plain_name(name): name for name in file.schema_arrow.names}
    group_column = plain.get(plain_name(options.group or ""))
    split_column = next((plain[name] for name in SPLIT_COLUMNS if name in plain), None)
    columns = list(dict.fromkeys(filter(None, [label_column, group_column, split_column])))
    if any(file.schema.column(index).path == f"{image_column}.path" for index in range(len(file.schema))):
        columns.append(f"{image_column}.path")
    cells = file.read([label_column]).column(0).to_pylist()
    labels = labels_in(["" if cell is None else str(cell) for cell in cells])
    if options.label_kind is None and not names:
        require_classes(labels, f"the column {label_column!r} of {path}")
    rows: list[tuple[str | None, Item | None]] = []
    for row_group in range(file.num_row_groups):
        for row, values in enumerate(file.read_row_group(row_group, columns).to_pylist()):
            code = values[label_column]
            label = by_number.get(code) if names and type(code) is int else ", ".join(labels[len(rows)]) or None
            if isinstance(code, list):
                label = targets.as_label(sorted(str(by_number.get(tag, tag)) for tag in code))
            name = f"{path}, row {len(rows)}"
            if file_name := (values.get(image_column) or {}).get("path"):
                name += f"/{file_name}"
            place = (path, image_column, row_group, row)
            group_key = label_of(values.get(group_column))
            item = None if label is None else _ParquetItem(name, label, group_key, reader, place, version)
            rows.append((label_of(values.get(split_column)), item))
    return _Contents(rows, names, label_column)


def read_parquet(root: Path, files: list[Path], options: ReadOptions) -> Source:
    try:
        from pyarrow import ArrowException
    except ImportError as error:
        raise InputError(f"Reading {files[0]} needs pyarrow. Install it with `pip install pyarrow`.") from error
    if options.class_depth is not None:
        raise InputError(f"--class-depth is for class folders, and {files[0]} is a Parquet file. Leave it out.")
    if len({path.parent.parent if split_in(path.parent.name) else path.parent for path in files}) > 1:
        raise InputError(f"{root} has Parquet files in several folders. Give the folder of one data set.")
    items: dict[str, list[Item]] = {}
    classes: list[str] = []
    warnings = []
    reader = _PictureReader()
    splits = {path: split_of_file(path, root) for path in files}
    others = [path.name for path in files if not splits[path]]
    if others and "train" in splits.values():
        warnings.append(f"Parquet files of no known split are not used: {listing(others)}.")
        files = [path for path in files if splits[path]]
    for path in files:
        try:
            rows, names, label_column = _contents(path, reader, options)
        except (ArrowException, OSError) as error:
            raise InputError(f"{path} is not a readable Parquet file ({first_line(error)}). Fetch it again.") from error
        words = {word: split_in(word) for word in {word for word, _ in rows if word}}
        if unknown := sorted(word for word, split in words.items() if not split and len(words) > 1):
            warnings.append(unknown_splits_warning(str(path), unknown))
        for word, item in rows:
            split_items = items.setdefault(words.get(word or "") or splits[path] or "train", [])
            if item:
                split_items.append(item)
        classes += names
        if unlabelled := sum(1 for _, item in rows if item is None):
            warnings.append(f"Rows of {path} without a label (empty, NA or null) are skipped: {unlabelled}.")
    if not any(items.values()):
        raise InputError(f"{files[0]} has no labelled picture. Give the files of the training split too.")
    source = decode("Parquet files", files[0], items, options, warnings, [] if options.reads_targets else classes)
    source.labels_from = f"the column {label_column!r} of the Parquet files"
    return source
