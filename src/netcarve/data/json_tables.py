"""Turns JSON with one record for each picture into CSV, as Hugging Face, Label Studio and Edge Impulse write it."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from netcarve.errors import InputError, first_line

SUFFIXES = (".jsonl", ".json", ".labels")
_NOT_LABELS = ("predictions", "drafts")  # what Label Studio keeps beside a person's answer
_MOST_VALUES_IN_CELL = 200
_MOST_COLUMNS = 200
Keys = tuple[str, ...]  # the way from a record to one of its values


def as_csv(path: Path, text: str) -> str:
    """Return a column for every value in the records, however deep it lies. It is called by its last key."""
    try:
        rows = [_flattened(record) for record in _records(path, text)]
    except (ValueError, TypeError, RecursionError) as error:
        form = "one JSON object on each line" if path.suffix.lower() == ".jsonl" else "a JSON object for each picture"
        raise InputError(f"{path} must have {form} ({first_line(error)}).") from error
    columns = sorted(dict.fromkeys(keys for row in rows for keys in row), key=len)[:_MOST_COLUMNS]
    header: list[str] = []
    for keys in columns:
        header.append(".".join(keys) if keys[-1] in header else keys[-1])
    lines = io.StringIO()
    csv.writer(lines).writerows([header, *([row.get(keys, "") for keys in columns] for row in rows)])
    return lines.getvalue()


def _records(path: Path, text: str) -> list[dict[str, Any]]:
    if path.suffix.lower() == ".jsonl":
        return [dict(json.loads(line)) for line in text.split("\n") if line.strip()]
    content = json.loads(text)
    if isinstance(content, dict):
        lists = [value for value in content.values() if isinstance(value, list) and value and type(value[0]) is dict]
        if len(lists) > 1:
            raise ValueError("it has several lists, as COCO's files do")
        content = lists[0] if lists else [{"file": name, "label": label} for name, label in content.items()]
    return [dict(record) for record in content]


def _flattened(record: dict[str, Any]) -> dict[Keys, str]:
    """Return a record's cells. One with several different values holds them as a JSON list."""
    values: dict[Keys, dict[str, None]] = {}
    for keys, value in _leaves(record, ()):
        values.setdefault(keys, {})[str(value).replace("\0", "")] = None
    lists = {keys: list(distinct)[:_MOST_VALUES_IN_CELL] for keys, distinct in values.items()}
    return {keys: some[0] if len(some) == 1 else json.dumps(some, ensure_ascii=False) for keys, some in lists.items()}


def _leaves(value: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            if key not in _NOT_LABELS:
                yield from _leaves(inner, (*keys, str(key)))
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, keys)
    elif value is not None:
        yield keys, value
