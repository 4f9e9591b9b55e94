"""Reads the pickles that CIFAR's Python version comes in, without running anything that they name.

Each of the few NumPy names that an array needs stands for an inert object here, and every other name is refused.
"""

import math
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from netcarve.data.names import as_text
from netcarve.errors import InputError

_NUMBERS = {f"{kind}{size}" for kind in "iuf" for size in (1, 2, 4, 8)} - {"f1"}


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        if code not in _NUMBERS:
            raise pickle.UnpicklingError(f"it holds an array of type {code!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(">" if state[1] == ">" else "<")


def _from_buffer(content: Any, dtype: _Dtype, shape: tuple[int, ...] = (), order: Any = "C") -> np.ndarray:
    content = content.encode("latin1") if isinstance(content, str) else content  # as Python 2 wrote bytes
    return np.frombuffer(content, dtype.dtype, math.prod(shape)).reshape(shape, order=order)


class _Array:
    def __init__(self, *_: Any) -> None:
        self.value = np.empty(0)

    def __setstate__(self, state: tuple) -> None:
        shape, dtype, is_fortran, content = state[-4:]
        self.value = _from_buffer(content, dtype, shape, "F" if is_fortran else "C")


_STAND_INS: dict[str, Any] = {
    "numpy ndarray": None,
    "numpy dtype": _Dtype,
    "numpy.core.multiarray _reconstruct": _Array,
    "numpy.core.multiarray scalar": lambda dtype, content: _from_buffer(content, dtype).item(),
    "numpy.core.numeric _frombuffer": _from_buffer,
    "_codecs encode": lambda text, _: text.encode("latin1"),
    "__builtin__ bytes": lambda: b"",
}


# The Python unpickler, because the C one sizes a table by a number that the file gives.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = f"{module.replace('._core.', '.core.')} {name}"
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is neither an array nor a plain value")
        # A fresh function, so that a pickle cannot set attributes on the stand-in itself.
        return None if _STAND_INS[key] is None else lambda *arguments: _STAND_INS[key](*arguments)


def read_dict(path: Path) -> dict[str, Any]:
    """Read a pickled dictionary of arrays and plain values."""
    try:
        with path.open("rb") as file:
            content = _Unpickler(file, encoding="latin1").load()
        return {as_text(key): value.value if isinstance(value, _Array) else value for key, value in content.items()}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # a damaged pickle can fail in any way
        reason = error if isinstance(error, pickle.UnpicklingError) else "it is cut short or damaged"
        raise InputError(f"{path} is not a file of CIFAR: {reason}. Fetch it again from its authors.") from error
