"""Reads a file of weights without running any code, and compares its tensors with a network's."""

import os
import pickle
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from netcarve.errors import InputError, short_cause

Tensors = dict[str, Tensor]
_CHECKPOINT_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net")
_HOW_TO_SAVE = 'Save only the weights, with torch.save(model.state_dict(), "weights.pt").'
_KEYS_SHOWN = 3


def read_weights(name: str) -> Tensors:
    """Return the tensors of a safetensors file, of a saved state dict, or of a checkpoint that holds one."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        path /= "model.safetensors"
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give --weights a .safetensors file or a saved state dict.")
    try:
        saved = _load(path)
    except Exception as error:  # a damaged file can fail anywhere in the unpickler
        raise InputError(f"{path} {_why_unreadable(error)}. {_HOW_TO_SAVE}") from error
    tensors = _state_dict_in(saved)
    if not tensors:
        keys = ", ".join(map(repr, _CHECKPOINT_KEYS))
        raise InputError(f"{path} holds no state dict, at its top or under any of {keys}. {_HOW_TO_SAVE}")
    return tensors


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(9)
    # The format begins with eight bytes of length, and then a JSON object.
    if start[8:] == b"{" or path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(path, map_location="cpu", weights_only=True)


def _why_unreadable(error: Exception) -> str:
    pickled = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and pickled:
        return f"holds a pickled {pickled[1]}. Pickled objects are never loaded, because they can run code"
    if "TorchScript" in str(error):
        return "is a TorchScript program, which is never loaded"
    if isinstance(error, safetensors.SafetensorError | OSError):
        return f"cannot be read ({short_cause(error)})"
    return "is damaged, or is neither a safetensors file nor a saved state dict"


def _state_dict_in(saved: Any) -> Tensors:
    if not isinstance(saved, Mapping):
        return {}
    for key in _CHECKPOINT_KEYS:
        if tensors := _state_dict_in(saved.get(key)):
            return tensors
    return {str(key): value for key, value in saved.items() if isinstance(value, Tensor)}


def without_prefix(tensors: Tensors, expected: Collection[str]) -> Tensors:
    """Remove what wrappers such as DataParallel put before every key, as far as that finds more `expected` keys."""
    # torch.compile leaves its mark inside a key if only a part of the network was compiled.
    tensors = {key.replace("_orig_mod.", ""): tensor for key, tensor in tensors.items()}
    variants = [tensors]
    while len({key.partition(".")[0] for key in tensors}) == 1 and all("." in key for key in tensors):
        tensors = {key.partition(".")[2]: tensor for key, tensor in tensors.items()}
        variants.append(tensors)
    return max(variants, key=lambda variant: len(variant.keys() & expected))


@dataclass(frozen=True)
class Mismatch:
    """How a file's tensors differ from a network's. Its length is the number of keys that differ."""

    missing: list[str]
    unexpected: list[str]
    shapes: dict[str, tuple[torch.Size, torch.Size]]  # in the file, and in the network

    def __len__(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.shapes)

    def __str__(self) -> str:
        reshaped = [
            f"{key} ({list(saved)} in the file, {list(wanted)} in the network)"
            for key, (saved, wanted) in self.shapes.items()
        ]
        kinds = {"Missing": self.missing, "Unexpected": self.unexpected, "Of another shape": reshaped}
        return " ".join(f"{kind}: {_first_few(keys)}." for kind, keys in kinds.items() if keys)

    def saved_outputs(self, outputs: int) -> int | None:
        """Return the size of the file's head, if it differs from that of a network with so many outputs."""
        for saved, wanted in reversed(self.shapes.values()):
            if len(saved) == len(wanted) > 0 and wanted[0] == outputs and saved[1:] == wanted[1:]:
                return saved[0]
        return None


def _first_few(keys: list[str]) -> str:
    shown = ", ".join(keys[:_KEYS_SHOWN])
    return f"{shown} and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else shown


def compare(tensors: Tensors, module: nn.Module) -> Mismatch:
    """Compare a file's tensors with a module's. A batch norm's count of batches may be left out."""
    wanted = {key: value for key, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    shared = [key for key in wanted if key in tensors]
    # A tensor that two layers share is stored under only one of its names in a safetensors file.
    found = {id(wanted[key]) for key in shared}
    return Mismatch(
        missing=[key for key in wanted if id(wanted[key]) not in found and not key.endswith("num_batches_tracked")],
        unexpected=[key for key in tensors if key not in wanted],
        shapes={
            key: (tensors[key].shape, wanted[key].shape) for key in shared if tensors[key].shape != wanted[key].shape
        },
    )


def mismatch_error(weights: object, source: str, mismatch: Mismatch) -> InputError:
    return InputError(
        f"The weights {weights} do not fit {source}. {mismatch} Give the weights that were saved from this network."
    )
