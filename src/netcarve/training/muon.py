"""The recipe's optimizer: Muon for convolution filters, and fused Adam for the rest.

Muon (Jordan et al., 2024) steps along the momentum with its singular values brought near one. Here a
filter also keeps its norm. Batch norm makes the norm irrelevant, so the rate becomes an angle, one
value suits every layer, and there is no weight decay to tune.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from netcarve.space.layers import Elastic, Region

MOMENTUM, ITERATIONS = 0.8, 4
QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan's Newton-Schulz coefficients
# Each kind of parameter's rate, as a multiple of the schedule's.
FILTERS, NORMS, OTHERS = 3.0, 0.6, 0.15
_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)


def orthogonalise(matrices: Tensor) -> Tensor:
    """About U V' for each U S V' of a stack."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = QUINTIC
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-20)
    # This form has the fewest launches, is safe in a card's reduced precision, and is the cheaper when near square.
    if not x.is_cpu or x.shape[2] < 1.5 * x.shape[1]:
        for _ in range(ITERATIONS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x
    # Filters are wide, so iterate on the small Gram matrix and apply the product of the steps once.
    gram, product = x @ x.mT, None
    for remaining in reversed(range(ITERATIONS)):
        step = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        step.diagonal(0, 1, 2).add_(a)
        product = step if product is None else step @ product
        if remaining:
            gram = step @ gram @ step
    return product @ x


def _orthogonalised(filters: Sequence[Tensor]) -> list[Tensor]:
    """Filters of one shape go together, since a deep network has many that are too small to keep the cores busy."""
    places: dict[torch.Size, list[int]] = {}
    for place, tensor in enumerate(filters):
        places.setdefault(tensor.shape, []).append(place)
    results: dict[int, Tensor] = {}
    for shape, alike in places.items():
        stack = torch.stack([filters[place] for place in alike]).flatten(2)
        results |= zip(alike, orthogonalise(stack).reshape(-1, *shape))
    return [results[place] for place in range(len(filters))]


class Muon(torch.optim.Optimizer):
    """In a supernet, only the part of a filter that the active path used is updated."""

    def __init__(self, model: nn.Module) -> None:
        kinds: dict[float, list[nn.Parameter]] = {FILTERS: [], NORMS: [], OTHERS: []}
        pace = getattr(model, "recipe_pace", None)
        normalised = pace or any(isinstance(module, _NORMS) for module in model.modules())
        for parameter, module in {p: m for m in model.modules() for p in m.parameters(recurse=False)}.items():
            # A filter may keep its norm only if something else can set the scale, and if that norm is not zero.
            turns = normalised and parameter.ndim == 4 and bool(parameter.any())
            kinds[FILTERS if turns else NORMS if isinstance(module, _NORMS) else OTHERS].append(parameter)
        groups = [
            {"params": kinds[scale], "lr_scale": scale * (pace or 1), "fused": scale != FILTERS} for scale in kinds
        ]
        super().__init__(groups, {"lr": 0.0})
        self._owners = {m.full.weight: m for m in model.modules() if isinstance(m, Elastic)}
        self._used: dict[Tensor, Region] = {}

    def note_path(self) -> None:
        """For a step that adds up several paths: the update covers the active one too."""
        for parameter in self._owners:
            if parameter.grad is not None and parameter.ndim == 4:
                new = self._owners[parameter].form()[1]["weight"]
                pairs = zip(new, self._used.get(parameter, new))
                self._used[parameter] = tuple(
                    slice(min(a.start or 0, b.start or 0), max(a.stop, b.stop)) for a, b in pairs
                )

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            moving = [parameter for parameter in group["params"] if parameter.grad is not None]
            if moving:
                (self._adam if group["fused"] else self._muon)(moving, group["lr"])
        self._used.clear()

    def _state(self, parameters: Iterable[Tensor], key: str) -> list[Tensor]:
        for parameter in parameters:
            if key not in self.state[parameter]:
                self.state[parameter][key] = parameter.new_zeros(()) if key == "step" else torch.zeros_like(parameter)
        return [self.state[parameter][key] for parameter in parameters]

    def _adam(self, moving: list[Any], rate: float) -> None:
        means, squares, steps = (self._state(moving, key) for key in ("mean", "square", "step"))
        adam(
            *(moving, [parameter.grad for parameter in moving], means, squares, [], steps),
            fused=True,
            amsgrad=False,
            maximize=False,
            weight_decay=0.0,
            eps=1e-8,
            lr=rate,
            beta1=0.9,
            beta2=0.99,
        )

    def _region(self, parameter: Tensor) -> Region:
        if parameter not in self._owners:
            return ()
        return self._used.get(parameter) or self._owners[parameter].form()[1]["weight"]

    def _muon(self, moving: list[Any], rate: float) -> None:
        regions = [self._region(parameter) for parameter in moving]
        weights, gradients, momenta = (
            [tensor[region].permute(0, 2, 3, 1) for tensor, region in zip(tensors, regions)]  # as in memory
            for tensors in (moving, [parameter.grad for parameter in moving], self._state(moving, "momentum"))
        )
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        ahead = torch._foreach_lerp(gradients, momenta, MOMENTUM)  # Nesterov
        updates = _orthogonalised(ahead)
        norms = _norms(weights)
        torch._foreach_mul_(updates, (rate * norms / _norms(updates)).unbind())
        torch._foreach_sub_(weights, updates)
        torch._foreach_mul_(weights, (norms / _norms(weights)).unbind())


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors)) + 1e-20
