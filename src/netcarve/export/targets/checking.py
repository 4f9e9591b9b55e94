"""Writes a model in any format, once the result is known to give the scores that PyTorch does."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.errors import InputError, NetcarveError, short_cause
from netcarve.export.targets.base import Target
from netcarve.files import checksum, write_bytes
from netcarve.own_code import blamed


def write_checked(
    folder: Path, target: Target, network: nn.Module, examples: Tensor, quantised: bytes | None = None
) -> dict[str, Any]:
    """Write the target's file and its companions into `folder`, and return the file's entry for model.json.

    `quantised` is the file's content, if that exists already in int8.
    """
    with blamed(f"Writing {target.file}"):
        content = quantised or target.write(network, examples.shape[1:])
    try:
        difference = _largest_difference(target, content, network, examples)
    except Exception as error:  # the errors of runtimes share no class
        runtime = target.runtime[0].upper() + target.runtime[1:]
        raise InputError(
            f"{runtime} cannot run the network ({short_cause(error)}). Deploy model.py instead."
        ) from error
    agrees = difference <= target.tolerance  # NaN does not
    if not (agrees or target.quantised or quantised):
        raise NetcarveError(
            f"As {target.title}, the network's scores differ from PyTorch's by {difference:.2g}, so no file was "
            "written. Deploy model.py instead."
        )
    entry = {"file": target.file, "bytes": len(content), "sha256": checksum(content)}
    entry |= {"difference": float(f"{difference:.2g}"), **({"precision": "int8"} if quantised else {})}
    entry |= target.describe(content)
    write_files(folder, target, content, entry)
    return entry


def write_files(folder: Path, target: Target, content: bytes, entry: dict[str, Any]) -> None:
    for name, each in (target.companions(content, entry, folder) | {target.file: content}).items():
        write_bytes(folder / name, each)


@torch.no_grad()
def _largest_difference(target: Target, content: bytes, network: nn.Module, examples: Tensor) -> float:
    """Compare at the batch sizes one and three. The difference is a share of the largest score."""
    model = target.load(content, 1)
    differences = []
    for batch in (examples[:1], examples[torch.arange(3) % len(examples)]):
        expected = network(batch)
        differences.append((model(batch) - expected).abs().max() / expected.abs().max().clamp(min=1))
    return float(torch.stack(differences).max())
