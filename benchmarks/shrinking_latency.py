"""Times ONNX models side by side, so that a drift in the machine's speed touches all of them alike."""

import statistics
import timeit
from collections.abc import Callable

import numpy as np
import onnxruntime


def _runner(model: bytes) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    [argument] = session.get_inputs()
    feed = {argument.name: np.random.default_rng(0).random((1, *argument.shape[1:]), dtype=np.float32)}
    return lambda: session.run(None, feed)


def latencies_ms(*models: bytes, runs: int = 30) -> list[float]:
    """Return each model's time for one picture on one thread: the least median of ten rounds, taken in turns."""
    runners = [_runner(model) for model in models]
    rounds = [[statistics.median(timeit.repeat(run, number=1, repeat=runs)) for run in runners] for _ in range(10)]
    return [1000 * min(medians) for medians in zip(*rounds, strict=True)]
