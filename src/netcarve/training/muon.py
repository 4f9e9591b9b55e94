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

from netcarve.kernels import layout
from netcarve.kernels.orthogonalising import orthogonalise_in_place
from netcarve.space.layers import Elastic, Region

MOMENTUM, ITERATIONS = 0.8, 4
QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan's Newton-Schulz coefficients
# Each kind of parameter's rate, as a multiple of the schedule's.
FILTERS = 3.0
NORMS = 0.6
OTHERS = 0.15
_MOST_PADDED = 2_000_000  # values in a stack of filters of several shapes
_NORM_LAYERS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Return about U V' for each matrix U S V' of a stack, by Newton-Schulz iteration."""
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


def _orthogonalise_filters(filters: Sequence[Tensor]) -> list[Tensor]:
    """Orthogonalise filters, perhaps in place. They go together, since most are too small to keep the cores busy."""
    rest = orthogonalise_in_place(filters, QUINTIC, ITERATIONS) if filters[0].is_cpu else range(len(filters))
    by_shape: dict[torch.Size, list[int]] = {}
    for index in rest:
        by_shape.setdefault(filters[index].shape, []).append(index)
    results = dict(enumerate(filters))
    if filters[0].is_cpu:
        for shape, indices in by_shape.items():
            stack = torch.stack([filters[index] for index in indices]).flatten(2)
            results |= zip(indices, orthogonalise(stack).reshape(-1, *shape))
    else:
        for indices in _joined_groups(by_shape):
            results |= zip(indices, _orthogonalise_padded([filters[index] for index in indices]))
    return [results[index] for index in range(len(filters))]


def _joined_groups(by_shape: dict[torch.Size, list[int]]) -> list[list[int]]:
    """Join the groups of small filters, as long as they fit one stack. On a card, launches cost more than padding."""
    groups: list[list[int]] = [[]]
    columns = 0
    for shape in sorted(by_shape, key=_sides):
        rows, own_columns = _sides(shape)
        columns = max(columns, own_columns)
        if groups[-1] and (len(groups[-1]) + len(by_shape[shape])) * rows * columns > _MOST_PADDED:
            groups.append([])
            columns = own_columns
        groups[-1] += by_shape[shape]
    return groups


def _sides(shape: torch.Size) -> list[int]:
    """Return the shorter and the longer side of a filter as a matrix."""
    return sorted([shape[0], shape[1:].numel()])


def _orthogonalise_padded(filters: list[Tensor]) -> list[Tensor]:
    """Orthogonalise filters of several shapes in one stack. Rows and columns of zeros change nothing."""
    rows, columns = map(max, zip(*(_sides(tensor.shape) for tensor in filters)))

    def places_in(stack: Tensor) -> list[Tensor]:
        places = []
        for matrix, tensor in zip(stack, filters):
            outputs, inputs = len(tensor), tensor.shape[1:].numel()
            upright = matrix if outputs <= inputs else matrix.T
            places.append(upright[:outputs, :inputs].unflatten(1, tensor.shape[1:]))
        return places

    stack = filters[0].new_zeros(len(filters), rows, columns)
    torch._foreach_copy_(places_in(stack), filters)
    return places_in(orthogonalise(stack))


class Muon(torch.optim.Optimizer):
    """Optimizes all of a model's parameters. Of a supernet's filter, it updates only what the active path used."""

    # As PyTorch's fused optimizers do, it changes nothing while its attribute `found_inf` holds a 1.
    _step_supports_amp_scaling = True

    def __init__(self, model: nn.Module) -> None:
        by_scale: dict[float, list[nn.Parameter]] = {FILTERS: [], NORMS: [], OTHERS: []}
        pace = getattr(model, "recipe_pace", None)
        normalised = pace or any(isinstance(module, _NORM_LAYERS) for module in model.modules())
        modules = {p: module for module in model.modules() for p in module.parameters(recurse=False)}
        for parameter, module in modules.items():
            # A filter may keep its norm only if something else can set the scale, and if that norm is not zero.
            if normalised and parameter.ndim == 4 and parameter.any():
                by_scale[FILTERS].append(parameter)
            else:
                by_scale[NORMS if isinstance(module, _NORM_LAYERS) else OTHERS].append(parameter)
        groups = [
            {"params": parameters, "lr_scale": scale * (pace or 1), "fused": scale != FILTERS}
            for scale, parameters in by_scale.items()
        ]
        super().__init__(groups, {"lr": 0.0})
        self._owners = {m.full.weight: m for m in model.modules() if isinstance(m, Elastic)}
        self._used: dict[Tensor, Region] = {}

    def note_path(self) -> None:
        """Make the next update cover the active path too, for a step that adds up several paths."""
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
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if parameters:
                update = self._adam if group["fused"] else self._muon
                update(parameters, group["lr"], getattr(self, "found_inf", None))
        self._used.clear()

    def _state(self, parameters: Iterable[Tensor], key: str) -> list[Tensor]:
        for parameter in parameters:
            if key not in self.state[parameter]:
                self.state[parameter][key] = parameter.new_zeros(()) if key == "step" else torch.zeros_like(parameter)
        return [self.state[parameter][key] for parameter in parameters]

    def _adam(self, parameters: list[Any], rate: float, skip: Tensor | None) -> None:
        means, squares, steps = (self._state(parameters, key) for key in ("mean", "square", "step"))
        adam(
            params=parameters,
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=means,
            exp_avg_sqs=squares,
            max_exp_avg_sqs=[],
            state_steps=steps,
            fused=True,
            found_inf=skip,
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

    def _muon(self, parameters: list[Any], rate: float, skip: Tensor | None) -> None:
        regions = [self._region(parameter) for parameter in parameters]
        weights = _views(parameters, regions)
        gradients = _views([parameter.grad for parameter in parameters], regions)
        momenta = _views(self._state(parameters, "momentum"), regions)
        step: Any = rate
        if skip is None:
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        else:  # a branch on it would wait for the device, so a skipped update is one of size zero
            is_skipped = skip > 0
            for gradient in gradients:
                gradient.masked_fill_(is_skipped, 0)
            changes = torch._foreach_sub(gradients, momenta)
            torch._foreach_mul_(changes, 1 - skip)
            torch._foreach_add_(momenta, changes, alpha=1 - MOMENTUM)
            step = rate * (1 - skip)
        ahead = torch._foreach_lerp(gradients, momenta, MOMENTUM)  # Nesterov
        updates = _orthogonalise_filters(ahead)
        norms = _norms(weights)
        torch._foreach_mul_(updates, (step * norms / _norms(updates)).unbind())
        torch._foreach_sub_(weights, updates)
        torch._foreach_mul_(weights, (norms / _norms(weights)).unbind())


def _views(filters: list[Tensor], regions: list[Region]) -> list[Tensor]:
    """Return a region of each filter, with its axes in the order of its memory."""
    axes = (0, 1, 2, 3) if layout.is_contiguous() else (0, 2, 3, 1)
    return [tensor[region].permute(axes) for tensor, region in zip(filters, regions)]


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors)) + 1e-20
