"""Parquet files of pictures and labels, as Hugging Face stores them."""

import functools
import io
import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from netcarve.data import cache
from netcarve.data.columns import SPLIT_COLUMNS, label_of
from netcarve.data.dataset import Source
from netcarve.data.decoding import Item, decode
from netcarve.data.names import listing, split_in
from netcarve.data.read_options import ReadOptions
from netcarve.data.tables import LABEL_COLUMNS, plain_name
from netcarve.errors import InputError


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and path.stem != "metadata" and path.is_file()


class _Cells:
    """Reads the column of pictures a row group at a time, and keeps the last two."""

    def __init__(self) -> None:
        self._lock, self._read = threading.Lock(), functools.lru_cache(2)(self._row_group)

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
        if not (content := cell.get("bytes") if isinstance(cell, dict) else cell):
            raise OSError("the file holds no picture there")
        return io.BytesIO(content)


@dataclass(frozen=True, slots=True)
class _Cell(Item):
    cells: Any = None
    place: tuple = ()
    version: object = None

    def open(self) -> BinaryIO:
        return self.cells.open(*self.place)

    def stamp(self) -> object:
        return self.version


def _columns(path: Path, schema: Any) -> tuple[str, str, list[str]]:
    """Of the pictures and of the labels, and the names of the classes if it has them."""
    features: dict[str, Any] = {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    named = {key: [*map(str, f["names"])] for key, f in features.items() if isinstance(f, dict) and f.get("names")}
    images = [field.name for field in schema if "binary" in str(field.type) and "list" not in str(field.type)]
    images = [name for name in images if plain_name(name) in ("image", "img")] or images
    labels = [name for wanted in LABEL_COLUMNS for name in schema.names if plain_name(name) == wanted][:1] or list(
        named
    )
    if (
        len(images) != 1
        or len(labels) != 1
        or not {*labels} <= {*schema.names}
        or schema.field(labels[0]).type.num_fields
    ):
        raise InputError(
            f"{path} needs one column of pictures, 'image', and one of single classes, 'label', but has "
            f"{listing(schema.names)}. Rename or drop columns."
        )
    return images[0], labels[0], named.get(labels[0], [])


def _items(path: Path, cells: _Cells, group: str | None) -> tuple[list[tuple[str | None, Item | None]], list[str]]:
    """Each with its split, if a column gives one. The item is None for a row without a label."""
    from pyarrow import parquet

    file, version, rows = parquet.ParquetFile(path), cache.stamp(path), list[tuple[str | None, Item | None]]()
    image, label, names = _columns(path, file.schema_arrow)
    by_number = dict(enumerate(names))
    plain = {plain_name(name): name for name in file.schema_arrow.names}
    groups, splits = plain.get(plain_name(group or "")), next(filter(None, map(plain.get, SPLIT_COLUMNS)), None)
    has_path = f"{image}.path" in (file.schema.column(i).path for i in range(len(file.schema)))
    wanted = list(dict.fromkeys(filter(None, [label, groups, splits, f"{image}.path" * has_path])))
    for index in range(file.num_row_groups):
        for row, values in enumerate(file.read_row_group(index, wanted).to_pylist()):
            code, own = values[label], (values.get(image) or {}).get("path")
            text = by_number.get(code) if names and type(code) is int else label_of(code)
            name, place = f"{path}, row {len(rows)}" + f"/{own}" * bool(own), (path, image, index, row)
            item = None if text is None else _Cell(name, text, label_of(values.get(groups)), cells, place, version)
            rows.append((split_in(str(values.get(splits))), item))
    return rows, names


def read_parquet(root: Path, files: list[Path], wanted: ReadOptions) -> Source:
    try:
        from pyarrow import ArrowException
    except ImportError as error:
        raise InputError(f"Reading {files[0]} needs pyarrow. Install it with `pip install pyarrow`.") from error
    if len({path.parent.parent if split_in(path.parent.name) else path.parent for path in files}) > 1:
        raise InputError(f"{root} has Parquet files in several folders. Give the folder of one data set.")
    found: dict[str, list[Item]] = {}
    cells, classes, warnings = _Cells(), list[str](), list[str]()
    splits = {
        path: split_in(path.stem) or (split_in(path.parent.name) if path.parent != root else None) for path in files
    }
    if "train" in splits.values() and (others := [path.name for path in files if not splits[path]]):
        warnings.append(f"Parquet files of no known split are not used: {listing(others)}.")
        files = [path for path in files if splits[path]]
    for path in files:
        try:
            rows, names = _items(path, cells, wanted.group)
        except (ArrowException, OSError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"{path} is not a readable Parquet file ({reason}). Fetch it again.") from error
        for split, item in rows:
            found.setdefault(split or splits[path] or "train", []).extend(filter(None, [item]))
        classes += names
        if unlabelled := sum(item is None for _, item in rows):
            warnings.append(f"Rows of {path} without a label are skipped: {unlabelled}.")
    if not any(found.values()):
        raise InputError(f"{files[0]} has no labelled picture. Give the files of the training split too.")
    return decode("Parquet files", files[0], found, wanted, warnings, classes)
