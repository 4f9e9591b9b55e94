"""Writes a model in any format, once the result is known to give the scores that PyTorch does."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.errors import InputError, NetcarveError, short_cause
from netcarve.export.targets.base import Target
from netcarve.files import checksum, write_bytes
from netcarve.own_code import blamed


def write_checked(folder: Path, target: Target, network: nn.Module, examples: Tensor) -> dict[str, Any]:
    """Write the target's file and scripts into `folder`, and return the file's entry for model.json."""
    with blamed(f"Writing {target.file}"):
        content = target.write(network, examples.shape[1:])
    try:
        difference = _largest_difference(target, content, network, examples)
    except Exception as error:  # the errors of runtimes share no class
        runtime = target.runtime[0].upper() + target.runtime[1:]
        raise InputError(
            f"{runtime} cannot run the network ({short_cause(error)}). Deploy model.py instead."
        ) from error
    agrees = difference <= target.tolerance  # NaN does not
    if not (agrees or target.quantised):
        raise NetcarveError(
            f"As {target.title}, the network's scores differ from PyTorch's by {difference:.2g}, so no file was "
            "written. Deploy model.py instead."
        )
    write_bytes(folder / target.file, content)
    for script in target.scripts:
        write_bytes(folder / script.name, script.read_bytes())
    stored = {"file": target.file, "bytes": len(content), "sha256": checksum(content)}
    return stored | {"difference": float(f"{difference:.2g}")}


@torch.no_grad()
def _largest_difference(target: Target, content: bytes, network: nn.Module, examples: Tensor) -> float:
    """Compare at the batch sizes one and three. The difference is a share of the largest score."""
    model = target.load(content, 1)
    differences = []
    for batch in (examples[:1], examples[torch.arange(3) % len(examples)]):
        expected = network(batch)
        differences.append((model(batch) - expected).abs().max() / expected.abs().max().clamp(min=1))
    return float(torch.stack(differences).max())
