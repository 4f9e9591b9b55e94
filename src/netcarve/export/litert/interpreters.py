"""Runs a .tflite file in LiteRT, and in LiteRT for Microcontrollers."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from netcarve.errors import InputError, first_line
from netcarve.export.litert.quantising import Grid
from netcarve.files import write_bytes


def require_installed(for_micro: bool) -> None:
    extra = "micro" if for_micro else "litert"
    modules = ("ai_edge_litert", "tflite_micro") if for_micro else ("ai_edge_litert",)
    if missing := [module.replace("_", "-") for module in modules if not importlib.util.find_spec(module)]:
        where = " tflite-micro is built for Linux alone." if "tflite-micro" in missing else ""
        raise InputError(f"This needs the `{extra}` extra. Install it with `pip install {' '.join(missing)}`.{where}")


@contextmanager
def _without_banner() -> Iterator[None]:
    """LiteRT announces its CPU kernels on the process's own stderr, and has no setting against that."""
    original = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(original, 2)
        os.close(original)


class Interpreter:
    """A loaded file. Called with N x C x H x W floats in 0..1, it returns their scores, one picture at a time."""

    def __init__(self, content: bytes, threads: int) -> None:
        from ai_edge_litert import interpreter

        with _without_banner():
            self._interpreter = interpreter.Interpreter(model_content=content, num_threads=threads)
            self._interpreter.allocate_tensors()
        (self._input,) = self._interpreter.get_input_details()
        (self._output,) = self._interpreter.get_output_details()

    def as_inputs(self, pictures: Tensor) -> np.ndarray:
        x = pictures.permute(0, 2, 3, 1)[:, None]
        if self._input["dtype"] == np.int8:
            x = Grid(*self._input["quantization"]).integers(x)
        return x.contiguous().numpy()

    def invoke(self, x: np.ndarray) -> np.ndarray:
        self._interpreter.set_tensor(self._input["index"], x)
        self._interpreter.invoke()
        return self._interpreter.get_tensor(self._output["index"])

    def __call__(self, pictures: Tensor) -> Tensor:
        scores = torch.from_numpy(np.concatenate([self.invoke(x) for x in self.as_inputs(pictures)])).float()
        scale, zero_point = self._output["quantization"]
        return (scores - zero_point) * (scale or 1)


class MicroRun(NamedTuple):
    arena_bytes: int  # the least in which the model loads
    output: list[int]


def run_on_micro(content: bytes, x: np.ndarray) -> MicroRun:
    """Run a file on one input, in this machine's build of LiteRT for Microcontrollers."""
    with tempfile.TemporaryDirectory() as scratch:
        model, example = Path(scratch, "model.tflite"), Path(scratch, "input.npy")
        write_bytes(model, content)
        np.save(example, x)
        command = [sys.executable, Path(__file__).with_name("arena.py"), model, example]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")  # type: ignore[arg-type]
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [""]
        cause = lines[-1] if lines[0].startswith("Traceback") else lines[0]
        raise InputError(f"LiteRT for Microcontrollers cannot run the network ({first_line(cause)}). Choose another.")
    return MicroRun(**json.loads(done.stdout))
