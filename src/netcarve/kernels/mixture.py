"""The weighted sum of many operations that a cell's node is, by the quickest way that the device has."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from netcarve.kernels.layers import Zero
from netcarve.kernels.library import suits
from netcarve.kernels.native_mixture import Chain, native_mixture
from netcarve.kernels.stacked_mixture import stacked_mixture
from netcarve.kernels.units import hooked, overwrites_input, units_of
from netcarve.kernels.views import strict_views

Term = tuple[Tensor, nn.Module]


def plain_mixture(terms: Sequence[Term], weights: Sequence[Tensor] | Tensor, dropout: float = 0.0) -> Tensor:
    """The sum of each weight times its operation's output. `dropout` follows the operations that are identities."""
    outputs = (F.dropout(x, dropout) if dropout and type(layer) is nn.Identity else layer(x) for x, layer in terms)
    parts = [weight * output for weight, output in zip(weights, outputs)]
    return sum(parts[1:], parts[0])


def mixture(terms: Sequence[Term], weights: Tensor, dropout: float = 0.0) -> Tensor:
    """The twin of `plain_mixture`, but for the random numbers that the dropout draws."""
    live = [index for index, (_, layer) in enumerate(terms) if type(layer) is not Zero or hooked(layer)] or [0]
    with strict_views():
        chains = [chain for index in live if (chain := chain_of(*terms[index], index))]
        unfused = set(live) - {chain.term for chain in chains}
        if any(overwrites_input(terms[index][1]) for index in unfused):  # the later terms see what it leaves
            chains = []
        if (fused := fuse(chains, weights, dropout)) is None:
            chains = []
    done = {chain.term for chain in chains}
    if fused is not None and len(done) == len(live):
        return fused
    rest, rows = [index for index in live if index not in done], weights.unbind()
    total = plain_mixture([terms[index] for index in rest], [rows[index] for index in rest], dropout)
    return total if fused is None else total + fused


def chain_of(x: Tensor, operation: nn.Module, term: int) -> Chain | None:
    units = units_of(operation, x.shape[1]) if isinstance(x, Tensor) and x.ndim == 4 else None
    return None if units is None else Chain(x, units, term)


def fuse(chains: Sequence[Chain], weights: Tensor, dropout: float) -> Tensor | None:
    """None leaves the work, and any error, to the plain layers."""
    if len(shapes := {chain.shape for chain in chains}) != 1:
        return None
    ((batch, _, height, width),) = shapes
    if batch * height * width < 2:  # batch norm refuses to train on that
        return None
    if not chains[0].x.is_cpu:
        return stacked_mixture(chains, weights, dropout)
    inputs = {id(chain.x): chain.x for chain in chains}.values()
    return native_mixture(chains, weights, dropout) if suits(*inputs, weights) else None
