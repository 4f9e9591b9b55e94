"""The source files that are written beside a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


def read(name: str) -> bytes:
    return Path(__file__).with_name(name).read_bytes()


def render(name: str, values: Mapping[str, Any]) -> bytes:
    """Fill in a Jinja template. Nothing is escaped, so users' text must come as literals of the file's language."""
    import jinja2  # slow to import

    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    return jinja2.Template(read(name).decode(), undefined=jinja2.StrictUndefined, **options).render(values).encode()
