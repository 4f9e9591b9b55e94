"""Rounds the weights of an ONNX model's convolutions, and corrects their biases for it.

Rounding a filter shifts its mean output, by each weight's error times the mean of that weight's input. The shifts add
up from layer to layer. Taking them off the biases is the bias correction of Nagel et al., "Data-Free Quantization
Through Weight Equalization and Bias Correction", 2019.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from netcarve.export.targets.onnx import INPUT, open_session

_LARGEST_INTEGER = 64  # that ONNX Runtime's quantiser gives a weight, with its option reduce_range


def with_rounded_weights(content: bytes, batches: Sequence[Tensor]) -> bytes:
    """Return the model with filters that the quantiser can store exactly, and the same mean outputs on `batches`.

    A convolution is left as it is if it has no bias, or shares its weights or its bias with another.
    """
    import onnx  # slow to import

    model = onnx.load_from_string(content)
    uses = Counter(name for node in model.graph.node for name in node.input)
    unshared = {tensor.name: tensor for tensor in model.graph.initializer if uses[tensor.name] == 1}
    convolutions = [
        node.input
        for node in model.graph.node
        if node.op_type == "Conv" and len(node.input) == 3 and all(name in unshared for name in node.input[1:])
    ]
    if not convolutions:
        return content

    means = _channel_means(content, sorted({source for source, _, _ in convolutions}), batches)
    for source, weight_name, bias_name in convolutions:
        weight = onnx.numpy_helper.to_array(unshared[weight_name])
        bias = onnx.numpy_helper.to_array(unshared[bias_name])
        rounded = _rounded(weight)
        corrected = bias - _mean_output(rounded - weight, means[source])
        unshared[weight_name].CopyFrom(onnx.numpy_helper.from_array(rounded, weight_name))
        unshared[bias_name].CopyFrom(onnx.numpy_helper.from_array(corrected, bias_name))
    return model.SerializeToString()


def _rounded(weight: np.ndarray) -> np.ndarray:
    """Round each filter to whole multiples of a step of its own."""
    filters = weight.reshape(len(weight), -1)
    steps = np.abs(filters).max(axis=1, keepdims=True) / _LARGEST_INTEGER
    steps[steps == 0] = 1
    return (np.round(filters / steps) * steps).reshape(weight.shape)


def _mean_output(weight: np.ndarray, input_means: np.ndarray) -> np.ndarray:
    """Return what each filter gives if every input channel is constant at its mean. Padding is ignored."""
    filters, channels_per_group = weight.shape[:2]
    by_group = input_means.reshape(-1, channels_per_group)
    by_filter = np.repeat(by_group, filters // len(by_group), axis=0)
    return (weight.reshape(filters, channels_per_group, -1).sum(axis=2) * by_filter).sum(axis=1)


def _channel_means(content: bytes, names: list[str], batches: Sequence[Tensor]) -> dict[str, np.ndarray]:
    """Run the model, and return the mean of each channel of the tensors that are named."""
    import onnx

    model = onnx.load_from_string(content)
    del model.graph.output[:]
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in names)
    session = open_session(model.SerializeToString(), threads=1, keep_memory=True)
    by_picture: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for x in batches:
        for name, maps in zip(names, session.run(names, {INPUT: np.ascontiguousarray(x.numpy())})):
            by_picture[name].append(maps.reshape(*maps.shape[:2], -1).mean(axis=2))
    return {name: np.concatenate(means).mean(axis=0) for name, means in by_picture.items()}
