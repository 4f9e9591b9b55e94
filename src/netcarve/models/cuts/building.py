"""Builds the module of a cut. It holds only PyTorch's layers and functions, and none of the original's code."""

import keyword
import operator
import re
import types
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from netcarve.models.cuts.graph import LAYER_KINDS, PerPicture, Step
from netcarve.models.cuts.trace import Cut, Trace

Ranking = Mapping[str, np.ndarray]  # for each group's label, the places of its units from the most important on

_EMPTY_MODULE = fx.GraphModule({}, fx.Graph())
_ACTIVATIONS = {"relu": nn.ReLU, "relu6": nn.ReLU6, "silu": nn.SiLU, "hardswish": nn.Hardswish}
_BATCH_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d}
_SIGNS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_FUNCTIONAL = (
    "adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d elu gelu hardsigmoid hardswish hardtanh interpolate "
    "leaky_relu max_pool2d mish pad pixel_shuffle pixel_unshuffle relu6 scaled_dot_product_attention silu softplus"
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(F, name) for name in _FUNCTIONAL.split()},
    "constant_pad_nd": lambda x, sides, value=0: F.pad(x, sides, value=value),
    "einsum": torch.einsum,
    "functional layer_norm": lambda *arguments: F.layer_norm(*arguments[:5]),  # the sixth is about cuDNN
    "functional linear": F.linear,
    "getitem": operator.getitem,
    "linalg_vector_norm": torch.linalg.vector_norm,
    "rsub": lambda x, other: other - x,
    "slice": lambda x, dim, *bounds: x[(*[slice(None)] * dim, slice(*bounds))],
}


class Builder:
    """Builds one cut, with copies of the weights that it keeps.

    Args:
        trace: The network at the cut's resolution.
        cut: A value for each of the trace's labels.
        ranking: Which units to keep. By default the first.

    Attributes:
        body: The module up to the head.
        layers: The module of each of the body's layers, by its name in the original.
    """

    def __init__(self, trace: Trace, cut: Cut, ranking: Ranking | None = None) -> None:
        self.trace = trace
        self.cut = cut
        self._is_kept = np.ones(trace.unit_count, bool)
        for label, group in trace.groups.items():
            units = group.units[ranking[label]] if ranking else group.units
            self._is_kept[units[cut[label] :]] = False
        self.layers: dict[str, nn.Module] = {}
        self._bypasses = trace.bypasses(cut)
        self._parts: dict[str, Any] = {}
        self._values: dict[Step, Any] = {}
        self._chains: dict[Step, nn.Sequential] = {}  # of which a step is the last layer

        *steps, self.head_step = trace.path(cut)
        self._users = Counter(self._source(source) for step in trace.path(cut) for source in step.inputs)
        graph = fx.Graph()
        self._tracer = fx.proxy.GraphAppendingTracer(graph)
        self._input = fx.Proxy(graph.placeholder("x"), self._tracer)
        for step in steps:
            self._values[step] = self._add(step)
        graph.output(self._argument(self.head_step.inputs[0]).node)
        self.body = fx.GraphModule(self._parts, graph, "Body")

    def kept(self, step: Step, dim: int) -> Tensor:
        """Return the indices that stay, along one dimension of a step's result."""
        axis = self.trace.axes.get(step)
        if axis is None or axis.dim != dim % len(step.shape):
            return torch.arange(step.shape[dim])
        return torch.from_numpy(np.flatnonzero(self._is_kept[axis.ids]))

    def kept_channels(self, layer: Step) -> tuple[Tensor, Tensor]:
        """Return the indices of the inputs and of the outputs that stay in a layer."""
        dim = -1 if layer.kind in ("linear", "layer_norm") else 1
        return self.kept(layer.inputs[0], dim), self.kept(layer, dim)

    def node_of(self, step: Step) -> fx.Node:
        """Return the node of the body's graph that gives a step's result."""
        return self._argument(step).node

    def _source(self, step: Step) -> Step:
        while step in self._bypasses:
            step = self._bypasses[step]
        return step

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Step):
            return self._values[self._source(value)]
        if isinstance(value, PerPicture):
            batch_size: Any = self._input.size(0)
            return batch_size if value.count == 1 else batch_size * value.count
        return self._input.device if isinstance(value, torch.device) else value

    def _add(self, step: Step) -> Any:
        if step.kind == "input":
            return self._input
        if step.kind == "constant":
            return self._add_constant(step)
        if step.kind in LAYER_KINDS:
            self.layers[step.name] = self._layer(step)
            return self._add_layer(step, self.layers[step.name])
        if step.kind in ("relu", "relu6") and self._source(step.inputs[0]).kind == step.kind:
            return self._argument(step.inputs[0])  # the block between the two was dropped
        if step.kind in _ACTIVATIONS and self._chain_before(step):
            return self._add_layer(step, _ACTIVATIONS[step.kind]())
        return self._add_operation(step)

    def _register(self, name: str, part: Any) -> str:
        identifier = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
        while identifier in self._parts or not _can_name_attribute(identifier):
            identifier = f"layer_{identifier}"
        self._parts[identifier] = part
        return identifier

    def _add_constant(self, step: Step) -> fx.Proxy:
        value = step.weights["value"].detach()
        if step in self.trace.axes:
            dim = self.trace.axes[step].dim
            value = value.index_select(dim, self.kept(step, dim))
        value = value.clone(memory_format=torch.contiguous_format)
        name = self._register(step.name, nn.Parameter(value) if step.is_learnt else value)
        return self._tracer.create_proxy("get_attr", name, (), {})

    def _chain_before(self, step: Step) -> nn.Sequential | None:
        """Return the row of layers that a norm or an activation can join. The kernels fuse such rows."""
        source = self._source(step.inputs[0])
        chain = self._chains.get(source)
        can_join = chain is not None and self._users[source] == 1 and not hasattr(chain, step.kind)
        return chain if can_join and step.kind not in ("conv", "linear") else None

    def _add_layer(self, step: Step, layer: nn.Module) -> fx.Proxy:
        x = self._argument(step.inputs[0])
        chain = self._chain_before(step)
        if chain:
            chain.add_module(step.kind, layer)
        else:
            chain = nn.Sequential(OrderedDict({step.kind: layer}))
            x = self._tracer.create_proxy("call_module", self._register(step.name, chain), (x,), {})
        self._chains[step] = chain
        return x

    def _layer(self, step: Step) -> nn.Module:
        inputs, outputs = self.kept_channels(step)
        weights = {key: tensor.detach()[outputs] for key, tensor in step.weights.items()}
        if step.reads_all_channels and len(inputs) < weights["weight"].shape[1]:
            weights["weight"] = weights["weight"].index_select(1, inputs)
        layer = _empty_layer(step, len(inputs), len(outputs))
        if step.kind == "batch_norm":
            weights["num_batches_tracked"] = torch.zeros((), dtype=torch.long)
        if "weight" in weights and getattr(layer, "bias", None) is not None:
            weights.setdefault("bias", torch.zeros(len(outputs)))
        layer.load_state_dict(weights, assign=True)
        return layer

    def _add_operation(self, step: Step) -> Any:
        if step.kind == "reshape":
            return self._argument(step.inputs[0]).reshape(self._sizes(step))
        if step.kind == "expand":
            return self._argument(step.inputs[0]).expand(self._sizes(step))
        if step.kind == "narrow":
            source, dim, start, _ = step.args
            kept_before = int((self.kept(source, dim) < start).sum())
            return torch.narrow(self._argument(source), dim, kept_before, self.trace.shape(step, self.cut)[dim])
        args, kwargs = tree_map(self._argument, (step.args, step.kwargs))
        return self._call(step, args, kwargs)

    def _sizes(self, step: Step) -> list[Any]:
        """Return the sizes that a reshape or an expand asks for. One that grows with the batch is left open."""
        sizes: list[Any] = list(self.trace.shape(step, self.cut))
        growing = [dim for dim, size in enumerate(step.args[1]) if isinstance(size, PerPicture)]
        for dim in growing:
            if step.kind == "reshape" and len(growing) == 1:
                sizes[dim] = -1
            else:
                sizes[dim] = self._argument(PerPicture(sizes[dim] * step.args[1][dim].count // step.shape[dim]))
        return sizes

    def _call(self, step: Step, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call an operator as people write it, so that it can be exported as source."""
        if step.kind in _SIGNS and len(args) == 2 and not kwargs:
            return _SIGNS[step.kind](*args)
        if step.kind == "slice":
            args[1] %= len(step.shape)
        if step.kind in _FUNCTIONS:
            return _FUNCTIONS[step.kind](*args, **kwargs)
        if isinstance(getattr(torch, step.kind, None), types.BuiltinFunctionType):
            return self._tracer.create_proxy("call_function", getattr(torch, step.kind), tuple(args), kwargs)
        if hasattr(Tensor, step.kind):
            return self._tracer.create_proxy("call_method", step.kind, tuple(args), kwargs)
        return self._tracer.create_proxy("call_function", step.operator, tuple(args), kwargs)


def _can_name_attribute(name: str) -> bool:
    return name[:1].isalpha() and not keyword.iskeyword(name) and not hasattr(_EMPTY_MODULE, name)


def _empty_layer(step: Step, inputs: int, outputs: int) -> nn.Module:
    """Return a layer of these sizes, whose tensors take no memory and draw no random numbers."""
    options: dict[str, Any] = step.kwargs | {"device": "meta"}
    has_weight = "weight" in step.weights
    has_bias = "bias" in step.weights
    if step.kind == "linear":
        return nn.Linear(inputs, outputs, has_bias, **options)
    if step.kind == "conv":
        _, group_width, height, width = step.weights["weight"].shape
        options["groups"] = 1 if step.reads_all_channels else inputs // group_width
        return nn.Conv2d(inputs, outputs, (height, width), bias=has_bias, **options)
    if step.kind == "batch_norm":
        return _BATCH_NORMS[len(step.shape)](outputs, affine=has_weight, **options)
    if step.kind == "layer_norm":
        return nn.LayerNorm(outputs, elementwise_affine=has_weight, **options)
    if step.kind == "group_norm":
        options["num_groups"] = max(1, options["num_groups"] * outputs // step.shape[1])
        return nn.GroupNorm(num_channels=outputs, affine=has_weight, **options)
    return nn.PReLU(outputs, **options)
