"""A run's events as TensorBoard scalars."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from netcarve.errors import InputError
from netcarve.files import storing

_MEMORY = {"memory": "resident", "peak_memory": "peak", "device_memory": "device_peak"}


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError(
            '--tensorboard needs the `tensorboard` extra. Install it with `pip install ".[tensorboard]"`, '
            "or leave the flag out."
        )


class Board:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __call__(self, record: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        pass
