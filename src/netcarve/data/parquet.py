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
from netcarve.data.dataset import Source, Wanted, listing, split_in
from netcarve.data.decoding import Item, decode
from netcarve.data.tables import LABEL_COLUMNS, plain_name
from netcarve.errors import InputError


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and path.is_file()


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


def _items(path: Path, cells: _Cells, group: str | None) -> tuple[list[Item | None], list[str]]:
    """None for a row without a label."""
    from pyarrow import parquet

    file, version, items = parquet.ParquetFile(path), cache.stamp(path), list[Item | None]()
    image, label, names = _columns(path, file.schema_arrow)
    has_path = f"{image}.path" in (file.schema.column(i).path for i in range(len(file.schema)))
    groups = [name for name in file.schema_arrow.names if group and plain_name(name) == plain_name(group)][:1]
    for index in range(file.num_row_groups):
        for row, values in enumerate(
            file.read_row_group(index, [label, *groups, *[f"{image}.path"] * has_path]).to_pylist()
        ):
            code, own = values[label], (values.get(image) or {}).get("path")
            if code is None or (names and type(code) is int and not 0 <= code < len(names)):
                items.append(None)
                continue
            name = f"{path}, row {len(items)}" + f"/{own}" * bool(own)
            key = str(values[groups[0]]) if groups and values[groups[0]] is not None else None
            text = names[code] if names and type(code) is int else str(code).strip()
            items.append(_Cell(name, text, key, cells, (path, image, index, row), version))
    return items, names


def read_parquet(root: Path, files: list[Path], wanted: Wanted) -> Source:
    try:
        from pyarrow import ArrowException
    except ImportError as error:
        raise InputError(f"Reading {files[0]} needs pyarrow. Install it with `pip install pyarrow`.") from error
    if len({path.parent.parent if split_in(path.parent.name) else path.parent for path in files}) > 1:
        raise InputError(f"{root} has Parquet files in several folders. Give the folder of one data set.")
    found: dict[str, list[Item]] = {}
    cells, classes, warnings = _Cells(), list[str](), list[str]()
    for path in files:
        try:
            items, names = _items(path, cells, wanted.group)
        except (ArrowException, OSError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"{path} is not a readable Parquet file ({reason}). Fetch it again.") from error
        split = split_in(path.stem) or (path.parent != root and split_in(path.parent.name)) or "train"
        found.setdefault(split, []).extend(filter(None, items))
        classes += names
        if unlabelled := sum(item is None for item in items):
            warnings.append(f"Rows of {path} without a label are skipped: {unlabelled}.")
    if not any(found.values()):
        raise InputError(f"{files[0]} has no labelled picture. Give the files of the training split too.")
    return decode("Parquet files", files[0], found, wanted, warnings, classes)
