"""Rounds the weights of an ONNX model's convolutions, and corrects their biases for it.

Rounding a filter shifts its mean output, and the shifts add up from layer to layer. Taking them off the biases is the
bias correction of Nagel et al., "Data-Free Quantization Through Weight Equalization and Bias Correction", 2019.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from netcarve.export.targets.onnx import as_feed, open_session

_LARGEST_INTEGER = 64  # that ONNX Runtime's quantiser gives a weight, with its option reduce_range


def with_rounded_weights(content: bytes, batches: Sequence[Tensor]) -> bytes:
    """Return the model with filters that the quantiser can store exactly, and the same mean outputs on `batches`.

    A convolution is left as it is if it shares its weights or its bias with another, or has no bias. The exporter
    has given one to each that a batch norm follows.
    """
    import onnx  # slow to import

    model = onnx.load_from_string(content)
    uses = Counter(name for node in model.graph.node for name in node.input)
    unshared = {tensor.name: tensor for tensor in model.graph.initializer if uses[tensor.name] == 1}
    bias_of = {
        node.input[1]: node.input[2]
        for node in model.graph.node
        if node.op_type == "Conv" and len(node.input) == 3 and all(name in unshared for name in node.input[1:])
    }
    if not bias_of:
        return content

    weights = {name: onnx.numpy_helper.to_array(unshared[name]) for name in bias_of}
    rounded = {name: _rounded(weight) for name, weight in weights.items()}
    shifts = _mean_outputs(content, {name: rounded[name] - weights[name] for name in weights}, batches)
    for weight_name, bias_name in bias_of.items():
        bias = onnx.numpy_helper.to_array(unshared[bias_name]) - shifts[weight_name]
        unshared[weight_name].CopyFrom(onnx.numpy_helper.from_array(rounded[weight_name], weight_name))
        unshared[bias_name].CopyFrom(onnx.numpy_helper.from_array(bias, bias_name))
    return model.SerializeToString()


def _rounded(weight: np.ndarray) -> np.ndarray:
    """Round each filter to whole multiples of a step of its own."""
    filters = weight.reshape(len(weight), -1)
    steps = np.abs(filters).max(axis=1, keepdims=True) / _LARGEST_INTEGER
    steps[steps == 0] = 1
    return (np.round(filters / steps) * steps).reshape(weight.shape)


def _mean_outputs(content: bytes, errors: dict[str, np.ndarray], batches: Sequence[Tensor]) -> dict[str, np.ndarray]:
    """Return the mean of each channel that some convolutions would give with their weights' errors as their weights.

    Each gets a twin in a copy of the model, so that its input, padding, strides and groups all count.

    Args:
        errors: By the name of the weights, as is the result.
    """
    import onnx

    model = onnx.load_from_string(content)
    graph = model.graph
    for node in [node for node in graph.node if node.op_type == "Conv" and node.input[1] in errors]:
        source, name, _ = node.input
        twin = onnx.helper.make_node("Conv", [source, f"{name}/error"], [f"{name}/shift"])
        twin.attribute.extend(node.attribute)
        graph.node.extend([twin, onnx.helper.make_node("GlobalAveragePool", twin.output, [f"{name}/mean"])])
        graph.initializer.append(onnx.numpy_helper.from_array(errors[name], f"{name}/error"))
        graph.output.append(onnx.helper.make_empty_tensor_value_info(f"{name}/mean"))

    session = open_session(model.SerializeToString(), torch.get_num_threads(), keep_memory=True)
    outputs = [f"{name}/mean" for name in errors]
    by_batch = [session.run(outputs, as_feed(x)) for x in batches]
    return {name: np.concatenate(means).mean(axis=0).ravel() for name, means in zip(errors, zip(*by_batch))}
