"""Writes a model as a .tflite file, through the schema that ai-edge-litert brings."""

from typing import Any

import flatbuffers
import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from netcarve.export.litert.operations import CONVOLUTIONS, POOLS, WITH_WEIGHTS, Model, Operation, Value
from netcarve.export.litert.quantising import Grid, QuantisedModel
from netcarve.storage.schemas import MODEL

_SCHEMA_VERSION = 3
_ALIGNMENT = 16  # of the weights, which kernels read in place
_LAST_SHORT_CODE = 127  # older runtimes read an operation's code from one byte
_TYPES = {torch.float32: "FLOAT32", torch.int8: "INT8", torch.int32: "INT32"}
# The version of an operation that first took int8, where that is not 1.
_INT8_VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 4}
_INT8_VERSIONS |= dict.fromkeys([*POOLS, "ADD", "SUB", "MUL", "MEAN", "REDUCE_MAX", "PAD", "PADV2", "TRANSPOSE"], 2)
_INT8_VERSIONS |= dict.fromkeys(["CONCATENATION", "STRIDED_SLICE", "LOGISTIC", "TANH", "SOFTMAX", "RELU", "RELU6"], 2)
_WEIGHT_AXES = {"CONV_2D": (0, 2, 3, 1), "DEPTHWISE_CONV_2D": (1, 2, 3, 0), "FULLY_CONNECTED": (0, 1)}


class _Builder(flatbuffers.Builder):
    """Aligns the weights, and stores each shape and each row of zero points once. A filter's zero takes 8 bytes."""

    def __init__(self) -> None:
        super().__init__()
        self._offsets: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        if x.dtype == np.uint8:
            self.Prep(_ALIGNMENT, x.nbytes)
        # Nothing is shared that depends on the weights, so that a file's size is known before its network trains.
        if x.dtype.kind != "i" or len(x) == 1:
            return super().CreateNumpyVector(x)
        key = x.dtype.str, x.tobytes()
        if key not in self._offsets:
            self._offsets[key] = super().CreateNumpyVector(x)
        return self._offsets[key]


def _integers(values: Any) -> np.ndarray:
    return np.array(values, np.int32)


def _table(name: str, **fields: Any) -> Any:
    table = getattr(schema, f"{name}T")()
    vars(table).update(fields)
    return table


def _quantisation(scales: Tensor, zero_point: int = 0, axis: int = 0) -> Any:
    zero_points = np.full(len(scales), zero_point, np.int64)
    return _table("QuantizationParameters", scale=scales.numpy(), zeroPoint=zero_points, quantizedDimension=axis)


def _options(operation: Operation) -> tuple[str, dict[str, Any]] | None:
    """Return the name of an operation's table of options, and its fields."""
    kind, options = operation.kind, operation.options
    fused = {"fusedActivationFunction": getattr(schema.ActivationFunctionType, operation.activation or "NONE")}
    if kind in (*CONVOLUTIONS, *POOLS):
        padding = schema.Padding.SAME if np.any(options["pads"]) else schema.Padding.VALID
        fields = fused | {"padding": padding, "strideH": options["stride"][0], "strideW": options["stride"][1]}
        if kind in POOLS:
            return "Pool2D", fields | {"filterHeight": options["kernel"][0], "filterWidth": options["kernel"][1]}
        fields |= {"dilationHFactor": options["dilation"][0], "dilationWFactor": options["dilation"][1]}
        if kind == "CONV_2D":
            return "Conv2D", fields
        multiplier = operation.output.shape[3] // operation.inputs[0].shape[3]
        return "DepthwiseConv2D", fields | {"depthMultiplier": multiplier}
    match kind:
        case "ADD" | "SUB" | "MUL" | "DIV" | "FULLY_CONNECTED":
            return kind.title().replace("_", ""), fused
        case "MEAN" | "SUM" | "REDUCE_MAX":
            return "Reducer", {"keepDims": True}
        case "CONCATENATION":
            return "Concatenation", {"axis": options["axis"]}
        case "STRIDED_SLICE":
            return "StridedSlice", {}
        case "BATCH_MATMUL":
            return "BatchMatMul", {}
        case "SOFTMAX":
            return "Softmax", {"beta": 1.0}
        case "LEAKY_RELU":
            return "LeakyRelu", {"alpha": options["slope"]}
        case "GELU":
            return "Gelu", {"approximate": options["approximate"] == "tanh"}
        case "RESIZE_BILINEAR":
            is_aligned = options["align_corners"]
            return "ResizeBilinear", {"alignCorners": is_aligned, "halfPixelCenters": not is_aligned}
        case "RESIZE_NEAREST_NEIGHBOR":
            return "ResizeNearestNeighbor", {}
    return None


def _parameters(operation: Operation) -> list[Any]:
    """Return the settings that an operation takes as further inputs, not as options."""
    match operation.kind:
        case "MEAN" | "SUM" | "REDUCE_MAX" | "TRANSPOSE":
            return [operation.options["axes"]]
        case "RESHAPE":
            return [operation.output.shape]
        case "PAD":
            return [operation.options["pads"]]
        case "STRIDED_SLICE":
            return list(zip(*operation.options["bounds"]))
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR":
            return [operation.output.shape[1:3]]
    return []


class _Writer:
    def __init__(self, quantised: QuantisedModel | None) -> None:
        self.quantised = quantised
        self.tensors: list[Any] = []
        self.buffers = [_table("Buffer")]  # the first is empty, for the tensors that are computed
        self.codes: dict[str, Any] = {}
        self._places: dict[Value, int] = {}

    def _add_tensor(self, shape: Any, dtype: torch.dtype, quantisation: Any, buffer: int = 0) -> int:
        tensor_type = getattr(schema.TensorType, _TYPES[dtype])
        fields = {"shape": _integers(shape), "type": tensor_type, "buffer": buffer, "quantization": quantisation}
        self.tensors.append(_table("Tensor", **fields))
        return len(self.tensors) - 1

    def _add_constant(self, tensor: Tensor, quantisation: Any = None) -> int:
        self.buffers.append(_table("Buffer", data=np.frombuffer(tensor.numpy().tobytes(), np.uint8)))
        return self._add_tensor(tensor.shape, tensor.dtype, quantisation, len(self.buffers) - 1)

    def _add_on_grid(self, shape: Any, tensor: Tensor | None, grid: Grid | None) -> int:
        quantisation = grid and _quantisation(torch.tensor([grid.scale]), grid.zero_point)
        if tensor is None:
            return self._add_tensor(shape, torch.int8 if grid else torch.float32, quantisation)
        return self._add_constant(grid.integers(tensor) if grid else tensor, quantisation)

    def _grid(self, value: Value) -> Grid | None:
        return self.quantised.grids[value] if self.quantised else None

    def place(self, value: Value) -> int:
        """Return a value's index among the file's tensors."""
        if value not in self._places:
            self._places[value] = self._add_on_grid(value.shape, value.constant, self._grid(value))
        return self._places[value]

    def _add_weights(self, operation: Operation) -> list[int]:
        axes = _WEIGHT_AXES[operation.kind]
        if not self.quantised:
            weight, bias = (torch.as_tensor(value.constant) for value in operation.inputs[1:])
            return [self._add_constant(weight.permute(axes)), self._add_constant(bias)]
        (weight, scales), (bias, bias_scales) = self.quantised.stored_weights(operation)
        return [
            self._add_constant(weight.permute(axes), _quantisation(scales, axis=axes.index(0))),
            self._add_constant(bias, _quantisation(bias_scales)),
        ]

    def _code(self, kind: str) -> int:
        number = getattr(schema.BuiltinOperator, kind)
        version = _INT8_VERSIONS.get(kind, 1) if self.quantised else 1
        fields = {"builtinCode": number, "deprecatedBuiltinCode": min(number, _LAST_SHORT_CODE), "version": version}
        self.codes.setdefault(kind, _table("OperatorCode", **fields))
        return list(self.codes).index(kind)

    def operator(self, operation: Operation) -> Any:
        kind = operation.kind
        if kind in WITH_WEIGHTS:
            inputs = [self.place(operation.inputs[0]), *self._add_weights(operation)]
        else:
            inputs = [self.place(value) for value in operation.inputs]
        inputs += [self._add_constant(torch.tensor(values, dtype=torch.int32)) for values in _parameters(operation)]
        if kind == "PAD" and operation.options["fill"] != 0:
            kind = "PADV2"
            fill = torch.tensor([float(operation.options["fill"])])
            inputs.append(self._add_on_grid((1,), fill, self._grid(operation.output)))
        outputs = [self.place(operation.output)]
        fields = {"opcodeIndex": self._code(kind), "inputs": _integers(inputs), "outputs": _integers(outputs)}
        if options := _options(operation):
            name = f"{options[0]}Options"
            fields["builtinOptionsType"] = getattr(schema.BuiltinOptions, name)
            fields["builtinOptions"] = _table(name, **options[1])
        return _table("Operator", **fields)


def to_bytes(model: Model, quantised: QuantisedModel | None = None) -> bytes:
    """Return the file of a folded model: in floats or, given its quantised form, in int8 from end to end."""
    writer = _Writer(quantised)
    first = writer.place(model.input)
    operators = [writer.operator(operation) for operation in model.operations]
    last = writer.place(model.output)
    writer.tensors[first].name, writer.tensors[last].name = "pictures", "scores"
    graph = _table("SubGraph", tensors=writer.tensors, operators=operators, inputs=[first], outputs=[last])
    parts = {"operatorCodes": list(writer.codes.values()), "subgraphs": [graph], "buffers": writer.buffers}
    builder = _Builder()
    root = _table("Model", version=_SCHEMA_VERSION, description=f"netcarve, format {MODEL.format}", **parts)
    builder.Finish(root.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def describe(content: bytes) -> dict[str, Any]:
    """Return a file's operations, and the shape, the type and any grid of its input and its output."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    names = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
    graph = model.subgraphs[0]

    def about(tensor: Any) -> dict[str, Any]:
        shape, grid = tensor.shape.tolist(), tensor.quantization
        if grid is None:
            return {"shape": shape, "type": "float32"}
        return {"shape": shape, "type": "int8", "scale": float(grid.scale[0]), "zero_point": int(grid.zeroPoint[0])}

    return {
        "operations": sorted(names[code.builtinCode] for code in model.operatorCodes),
        "input": about(graph.tensors[graph.inputs[0]]),
        "output": about(graph.tensors[graph.outputs[0]]),
    }
