"""How like its training pictures a model finds a picture, by the features that its head reads."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.export.predict import similarity_to, unit_rows

MOST_PICTURES = 2000  # of the training pictures, whose features a picture's are compared with


@contextmanager
def watching_head(network: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that gets, for each batch, the input of the last linear layer that ran, if any did."""
    batches: list[Tensor] = []
    latest: list[Tensor] = []

    def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        latest[:] = [inputs[0].detach().float().flatten(1).cpu()]

    def conclude(*_: Any) -> None:
        batches.extend(latest)

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        hooks.enter_context(network.register_forward_hook(conclude))
        yield batches


def similarities(features: Sequence[Tensor], familiar: Sequence[Tensor]) -> Tensor:
    """Return `similarity_to` the familiar pictures, given both sides in batches."""
    known = unit_rows(torch.cat(list(familiar)).numpy())
    return torch.cat([torch.from_numpy(similarity_to(known, batch.numpy())).float() for batch in features])
