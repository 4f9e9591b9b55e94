"""Rewrites the recorded calls of a network as steps.

Whatever does not depend on the pictures becomes a constant. The many ways to reshape, transpose and split a tensor
become one each. An operator that is not named here stays as it was recorded.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from netcarve.models.cuts.graph import BATCH, LAYER_KINDS, PerPicture, Step, Untraceable, ancestors
from netcarve.models.cuts.recording import Call, Recording

_IDENTITIES = {"alias", "clone", "contiguous", "detach", "to", "_to_copy", "type_as"}
_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
_RESHAPES = {"view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_PERMUTES = {"permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "mT", "numpy_T"}
_SPLITS = {"chunk", "split", "split_with_sizes", "tensor_split"}
_ALIASES = {"concat": "cat", "concatenate": "cat", "bmm": "matmul", "_softmax": "softmax", "clip": "clamp"}
_UPSAMPLING = {"upsample_nearest2d": "nearest", "upsample_bilinear2d": "bilinear", "upsample_bicubic2d": "bicubic"}
_LAYER_TENSORS = ("weight", "bias", "running_mean", "running_var")


def to_steps(network: nn.Module, recording: Recording, larger: Recording) -> list[Step]:
    """Return the steps from the input to the output, in order.

    `recording` is of `BATCH` pictures and `larger` of one more. What differs between them is the batch size.
    """
    if [call.operator for call in recording.calls] != [call.operator for call in larger.calls]:
        raise Untraceable("what it computes depends on the batch")
    writer = _Writer(network, recording.input)
    for call, other in zip(recording.calls, larger.calls):
        writer.add(call, other)
    if id(recording.output) not in writer.step_of:
        raise Untraceable("its output does not come from the pictures by PyTorch's operations")
    needed = ancestors([writer.step_of[id(recording.output)]])
    return [step for step in writer.steps if step in needed]


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _with_batch_size(value: Any, larger: Any) -> Any:
    """Return an argument, or a `PerPicture` if it grew with the batch."""
    if not isinstance(value, int | float) or value == larger:
        return value
    if isinstance(value, float) or value * (BATCH + 1) != larger * BATCH:
        raise Untraceable("it computes with numbers that it takes from the batch")
    return PerPicture(value // BATCH)


class _Writer:
    def __init__(self, network: nn.Module, x: Tensor) -> None:
        self.steps = [Step("input", tuple(x.shape))]
        self.step_of = {id(x): self.steps[0]}  # of each tensor that depends on the pictures
        self.paths = {id(tensor): path for path, tensor in [*network.named_parameters(), *network.named_buffers()]}
        self.learnt = {id(parameter) for parameter in network.parameters()}
        self.slices: dict[int, tuple[Tensor, int, int]] = {}  # the tensor, dimension and start that a view is of
        self.uses: Counter[str] = Counter()

    def add(self, call: Call, larger: Call) -> None:
        sources = _tensors((call.args, call.kwargs))
        results = _tensors(call.result)
        grows = [y.shape for y in results] != [y.shape for y in _tensors(larger.result)]
        if not grows and not any(id(x) in self.step_of for x in sources):
            self._note_constants(sources, results)
            return
        if not results:
            raise Untraceable("it branches on the values in a tensor")
        args, kwargs = tree_map(_with_batch_size, (call.args, call.kwargs), (larger.args, larger.kwargs))
        call = call._replace(args=args, kwargs=kwargs)
        steps = self._split(call) if isinstance(call.result, list | tuple) else [self._convert(call, larger.result)]
        for y, step in zip(results, steps):
            self.step_of[id(y)] = step
        if call.is_in_place:
            self._write_through(call.result)

    def _note_constants(self, sources: list[Tensor], results: list[Tensor]) -> None:
        """Let what is computed from a parameter, such as a standardised filter, stand for that parameter."""
        for source in sources[::-1]:
            for y in results:
                if id(source) in self.paths:
                    self.paths[id(y)] = self.paths[id(source)]
                if id(source) in self.learnt:
                    self.learnt.add(id(y))

    def _append(self, step: Step) -> Step:
        self.steps.append(step)
        return step

    def _name(self, path: str) -> str:
        """Return a name of its own for each use of a layer or a constant."""
        self.uses[path] += 1
        return path if self.uses[path] == 1 else f"{path}#{self.uses[path]}"

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) in self.step_of:
            return self.step_of[id(value)]
        name = self._name(self.paths.get(id(value), "constant"))
        constant = Step("constant", tuple(value.shape), weights={"value": value}, name=name, dtype=value.dtype)
        constant.is_learnt = id(value) in self.learnt and value.is_floating_point()
        return self._append(constant)

    def _step(self, kind: str, y: Tensor, *args: Any, **kwargs: Any) -> Step:
        arguments, keywords = tree_map(self._argument, (list(args), kwargs))
        return self._append(Step(kind, tuple(y.shape), arguments, keywords, dtype=y.dtype))

    def _convert(self, call: Call, larger: Tensor) -> Step:
        name = _ALIASES.get(call.name, call.name)
        named = call.by_name()
        x = call.args[0]
        y = call.result
        if name in _DROPOUTS or (name in _IDENTITIES and x.dtype == y.dtype):
            return self._argument(x)
        if name == "copy" and named["src"].shape == y.shape:
            return self._argument(named["src"])
        if name in _RESHAPES or name in ("expand", "expand_as"):
            sizes = [_with_batch_size(size, other) for size, other in zip(y.shape, larger.shape)]
            return self._step("reshape" if name in _RESHAPES else "expand", y, x, sizes)
        if name in _PERMUTES:
            return self._step("permute", y, x, _permutation(call))
        if name in ("slice", "narrow") and named.get("step", 1) == 1:
            return self._slice(x, y, named["dim"] % x.ndim, named["start"] or 0)
        if name == "cat":
            return self._step("cat", y, [part for part in x if part.numel()], named["dim"] % y.ndim)
        if name in ("softmax", "log_softmax"):
            return self._step(name, y, x, named["dim"] % y.ndim)
        if name in _UPSAMPLING:
            corners = named.get("align_corners")
            return self._step(
                "interpolate", y, x, size=list(y.shape[2:]), mode=_UPSAMPLING[name], align_corners=corners
            )
        if name == "hardtanh" and (named["min_val"], named["max_val"]) == (0, 6):
            return self._step("relu6", y, x)
        if name == "prelu" and named["weight"].numel() == 1:
            return self._step("leaky_relu", y, x, float(named["weight"]))
        return self._layer(call, named) or self._as_recorded(name, call, y)

    def _as_recorded(self, name: str, call: Call, y: Tensor) -> Step:
        kind = f"functional {name}" if name in LAYER_KINDS or name == "adaptive_max_pool2d" else name
        step = self._step(kind, y, *call.args, **call.kwargs)
        step.operator = call.operator
        return step

    def _slice(self, x: Tensor, y: Tensor, dim: int, start: int) -> Step:
        if start < 0:
            start = max(0, start + x.shape[dim])
        self.slices[id(y)] = (x, dim, start)
        return self._narrow(self._argument(x), dim, start, y.shape[dim])

    def _narrow(self, source: Step, dim: int, start: int, length: int) -> Step:
        if length == source.shape[dim]:
            return source
        shape = (*source.shape[:dim], length, *source.shape[dim + 1 :])
        return self._append(Step("narrow", shape, [source, dim, start, length], dtype=source.dtype))

    def _write_through(self, view: Tensor) -> None:
        """Let a tensor see what was written into a slice of it, as by `x[:, :8] += y`."""
        if id(view) not in self.slices:
            return
        whole, dim, start = self.slices[id(view)]
        before = self._argument(whole)
        end = start + view.shape[dim]
        parts = [self._narrow(before, dim, 0, start), self.step_of[id(view)]]
        parts.append(self._narrow(before, dim, end, whole.shape[dim] - end))
        self.step_of[id(whole)] = self._step("cat", whole, [part for part in parts if part.shape[dim]], dim)
        self._write_through(whole)

    def _split(self, call: Call) -> list[Step]:
        """Return a step for each result of an operator that has several."""
        x = call.args[0]
        if call.name == "unbind":
            dim = call.by_name()["dim"] % x.ndim
            return [self._step("select", y, x, dim, index) for index, y in enumerate(call.result)]
        if call.name in _SPLITS:
            dim = call.by_name()["dim"] % x.ndim
            sizes = [y.shape[dim] for y in call.result]
            return [self._slice(x, y, dim, sum(sizes[:index])) for index, y in enumerate(call.result)]
        results = self._as_recorded(call.name, call, call.result[0])
        steps = [self._step("getitem", y, results, index) for index, y in enumerate(call.result)]
        if call.name == "adaptive_max_pool2d":  # its second result, the places of the maxima, is seldom used
            steps[0] = self._step(call.name, call.result[0], *call.args)
        return steps

    def _layer(self, call: Call, named: dict[str, Any]) -> Step | None:
        """Return the step of one of torch.nn's layers, if that is what the call amounts to."""
        options = _layer_options(call.name, named, call.result)
        weights = {key: named[key] for key in _LAYER_TENSORS if isinstance(named.get(key), Tensor)}
        if options is None or any(id(tensor) in self.step_of for tensor in weights.values()):
            return None
        kind = "conv" if call.name == "conv2d" else call.name
        step = self._step(kind, call.result, call.args[0], **options)
        step.weights = weights
        path = next((self.paths[id(tensor)] for tensor in weights.values() if id(tensor) in self.paths), kind)
        step.name = self._name(path.removesuffix(".running_mean").removesuffix("weight").rstrip("._") or kind)
        return step


def _permutation(call: Call) -> list[int]:
    """Return the order in which an operator puts its input's dimensions."""
    ranks = list(range(2, call.args[0].ndim + 2))
    numbered = torch.empty(ranks, device="meta")  # the size of each dimension tells which it is
    return [size - 2 for size in call.operator(numbered, *call.args[1:], **call.kwargs).shape]


def _layer_options(name: str, named: dict[str, Any], y: Tensor) -> dict[str, Any] | None:
    if name == "conv2d" and y.ndim == 4:
        geometry = {key: _pair(named[key]) for key in ("stride", "padding", "dilation")}
        return geometry | {"groups": named["groups"]}
    if name == "linear" and named["weight"].ndim == 2:
        return {}
    if name == "prelu":
        return {}
    if name == "batch_norm" and not named["training"] and y.ndim <= 4:
        return {"eps": named["eps"]}
    if name == "layer_norm" and len(named["normalized_shape"]) == 1:
        return {"eps": named["eps"]}
    if name == "group_norm":
        return {"num_groups": named["num_groups"], "eps": named["eps"]}
    return None


def _pair(value: Any) -> Any:
    if isinstance(value, str | int):
        return value
    return (value[0], value[-1])
