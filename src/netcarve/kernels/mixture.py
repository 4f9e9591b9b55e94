"""The weighted sum of many operations that a cell's node is, by the quickest way that the device has."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.kernels import layout
from netcarve.kernels.in_place import run_sparing_inputs
from netcarve.kernels.layers import Zero
from netcarve.kernels.library import suits
from netcarve.kernels.native_mixture import Chain, native_mixture
from netcarve.kernels.stacked_mixture import stacked_mixture
from netcarve.kernels.units import has_hooks, units_of
from netcarve.kernels.views import strict_views

Term = tuple[Tensor, nn.Module]


def plain_mixture(terms: Sequence[Term], weights: Sequence[Tensor] | Tensor, dropout: float = 0.0) -> Tensor:
    """Return the sum of each weight times its operation's output. `dropout` follows the identities.

    The inputs stay as they are, also under an operation that works in place.
    """
    outputs = (
        F.dropout(x, dropout) if dropout and type(layer) is nn.Identity else run_sparing_inputs(layer, x)
        for x, layer in terms
    )
    parts = [weight * output for weight, output in zip(weights, outputs)]
    return sum(parts[1:], parts[0])


def mixture(terms: Sequence[Term], weights: Tensor, dropout: float = 0.0) -> Tensor:
    """Compute `plain_mixture` of `(input, operation)` pairs. Only the random numbers that dropout draws differ."""
    live = [index for index, (_, layer) in enumerate(terms) if type(layer) is not Zero or has_hooks(layer)] or [0]
    with strict_views():
        chains = _chains(terms, live)
        fused = _fuse(chains, weights, dropout)
    if fused is not None and len(chains) == len(live):
        return fused
    done = set() if fused is None else {chain.term for chain in chains}
    rest = [index for index in live if index not in done]
    rows = weights.unbind()
    total = plain_mixture([terms[index] for index in rest], [rows[index] for index in rest], dropout)
    return total if fused is None else total + fused


def _chains(terms: Sequence[Term], live: list[int]) -> list[Chain]:
    """Return a chain for each live term that can be fused."""
    chains = []
    for index in live:
        x, operation = terms[index]
        units = units_of(operation, x.shape[1]) if isinstance(x, Tensor) and x.ndim == 4 else None
        if units is not None:
            chains.append(Chain(x, units, index))
    return chains


def _fuse(chains: Sequence[Chain], weights: Tensor, dropout: float) -> Tensor | None:
    """Return the weighted sum of the chains, or None to leave the work, and any error, to the plain layers."""
    shapes = {chain.shape for chain in chains}
    if len(shapes) != 1:
        return None
    batch, _, height, width = shapes.pop()
    if batch * height * width < 2:  # batch norm refuses to train on that
        return None
    if not chains[0].x.is_cpu:
        return None if layout.is_contiguous() else stacked_mixture(chains, weights, dropout)
    inputs = {id(chain.x): chain.x for chain in chains}.values()
    return native_mixture(chains, weights, dropout) if suits(inputs, weights) else None
