"""What a stored graph may call. Only pure tensor operations are here, since a graph is data from anywhere."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F


class Function(NamedTuple):
    call: Callable[..., Any]
    template: str  # in source, with {0} for the first argument, {rest} for the others and {all} for all


_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "matmul": "@", "pow": "**"}
_OPERATORS |= {"mod": "%", "gt": ">", "ge": ">=", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
# The names that torch and Tensor both have, then those of torch, Tensor and torch.nn.functional alone.
_OF_BOTH = (
    "abs add amax amin argmax bmm chunk clamp clone cos cumsum div erf exp flatten flip log log_softmax matmul max "
    "maximum mean min minimum movedim mul narrow neg norm permute pow relu repeat_interleave reshape roll rsqrt select "
    "sigmoid sin softmax split sqrt square squeeze std sub sum tanh transpose unbind unflatten unsqueeze var where"
)
_OF_TORCH = "addcmul cat concat einsum ones_like stack zeros_like"
_OF_TENSOR = "contiguous detach dim expand expand_as float new_ones new_zeros repeat reshape_as size type_as"
_FUNCTIONAL = (
    "adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d batch_norm channel_shuffle conv1d conv2d dropout dropout2d "
    "elu gelu group_norm hardsigmoid hardswish hardtanh interpolate layer_norm leaky_relu linear log_softmax "
    "max_pool2d mish normalize pad pixel_shuffle pixel_unshuffle relu relu6 scaled_dot_product_attention sigmoid silu "
    "softmax softplus tanh unfold"
)


def _method(name: str) -> Callable[..., Any]:
    return lambda tensor, *arguments, **options: getattr(tensor, name)(*arguments, **options)


FUNCTIONS: dict[str, Function] = {
    **{name: Function(getattr(operator, name), f"{{0}} {sign} {{rest}}") for name, sign in _OPERATORS.items()},
    "neg": Function(operator.neg, "-{0}"),
    "getitem": Function(operator.getitem, "{0}[{rest}]"),
    "torch.linalg.vector_norm": Function(torch.linalg.vector_norm, "torch.linalg.vector_norm({all})"),
    "shape": Function(lambda tensor: tensor.shape, "{0}.shape"),
    **{f"torch.{n}": Function(getattr(torch, n), f"torch.{n}({{all}})") for n in f"{_OF_BOTH} {_OF_TORCH}".split()},
    **{f"F.{n}": Function(getattr(F, n), f"F.{n}({{all}})") for n in _FUNCTIONAL.split()},
    **{f"Tensor.{n}": Function(_method(n), f"{{0}}.{n}({{rest}})") for n in f"{_OF_BOTH} {_OF_TENSOR}".split()},
}
