"""Tables of measured blocks: this machine's, which is cached, and another device's, which a kit brings back."""

import functools
import importlib
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from netcarve import storage
from netcarve.data import cache
from netcarve.engine import host
from netcarve.errors import InputError
from netcarve.export.targets.onnx import to_onnx
from netcarve.files import read_json, storing, write_bytes
from netcarve.latency import samples, timing
from netcarve.latency.measure import RUNTIMES, Deployment, inference
from netcarve.space.blocks import CONVOLUTIONS, Block, traced
from netcarve.storage.schemas import LATENCY_KIT, LATENCY_TABLE

_FEWEST_ROWS = 50
_MOST_BYTES = 20_000_000
_MODULES = {"litert": "ai_edge_litert"}  # of the runtimes that are not named as theirs


class Row(NamedTuple):
    blocks: list[Block]
    whole: bool  # a whole network, not a single block
    ms: float


class Table(NamedTuple):
    machine: str
    deployment: Deployment
    rows: list[Row]


def read_table(path: Path) -> Table:
    advice = "Give the latency-table.json that measure.py writes on the device; netcarve profile makes that script."
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is not a latency table. {advice}")
    stored = read_json(path)
    if "machine" not in stored or "rows" not in stored:
        raise InputError(f"{path} holds no measurements. {advice}")
    stored = storage.checked(stored, LATENCY_TABLE, path)
    rows = [Row([Block(*block) for block in row["blocks"]], row["whole"], row["ms"]) for row in stored["rows"]]
    if len(rows) < _FEWEST_ROWS:
        raise InputError(f"{path} has too few rows. Measure it again.")
    deployment = Deployment(stored["runtime"], stored["threads"])
    convolutions = [block for row in rows for block in row.blocks if block.kind in CONVOLUTIONS]
    has_blocks = all(row.blocks for row in rows) and all(block.inputs for block in convolutions)
    if deployment.runtime not in RUNTIMES or not has_blocks:
        raise InputError(f"{path} has been changed: its runtime or blocks make no sense. Measure it again.")
    return Table(stored["machine"], deployment, rows)


def _describe(sample: samples.Sample) -> dict[str, Any]:
    return {"blocks": traced(sample.network, sample.input_shape), "whole": sample.whole}


def own_folder(deployment: Deployment) -> AbstractContextManager[Path]:
    """Open the cache's folder for this machine. Its key is all that a measurement depends on."""
    version = importlib.import_module(_MODULES.get(deployment.runtime, deployment.runtime)).__version__
    capability = torch.backends.cpu.get_cpu_capability()
    return cache.entry("latency", samples.VERSION, timing.machine(), capability, host.cores(), *deployment, version)


def own_table(deployment: Deployment, progress: Callable[[float], None], again: bool = False) -> tuple[Table, Path]:
    """Return this machine's table and its file. It is measured if there is none, or `again` is set."""
    with own_folder(deployment) as folder:
        path = folder / "latency-table.json"
        if not again:
            with suppress(InputError):
                return read_table(path), path
        for earlier in folder.glob("*.json"):
            earlier.unlink()
        storage.write(path, LATENCY_TABLE, _profile(deployment, progress))
        host.release_memory()
        return read_table(path), path


def _write_blocks(folder: Path, progress: Callable[[float], None]) -> list[dict[str, Any]]:
    rows = []
    with torch.random.fork_rng(devices=[]):
        for index, sample in enumerate(samples.samples()):
            with storing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"{index}.onnx").write_bytes(to_onnx(sample.network, sample.input_shape))
            rows.append(_describe(sample))
            progress((index + 1) / samples.COUNT)
    return rows


def _profile(deployment: Deployment, progress: Callable[[float], None]) -> dict[str, Any]:
    """Time all the samples. The runtime that a kit measures is timed by the kit's own code, so that the two agree."""
    if deployment.runtime == timing.RUNTIME:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            rows = _write_blocks(folder, lambda done: progress(done / 3))
            return timing.measure_blocks(folder, rows, deployment.threads, lambda done: progress((1 + 2 * done) / 3))
    with torch.random.fork_rng(devices=[]), inference(deployment.threads):
        rows, loaders = [], []
        for sample in samples.samples():
            with suppress(InputError):  # the runtime lacks one of its layers
                call = deployment.timed_call(sample.network, sample.input_shape)
                loaders.append(functools.partial(_identity, call))
                rows.append(_describe(sample))
        return timing.table(rows, timing.time_all(loaders, progress), deployment.runtime, deployment.threads)


def _identity(call: timing.TimedCall) -> timing.TimedCall:
    return call


def write_kit(folder: Path, threads: int, progress: Callable[[float], None]) -> None:
    """Write a folder whose measure.py makes the table of the device that it runs on."""
    is_kit = (folder / "blocks" / "0.onnx").exists()
    is_empty = folder.is_dir() and not any(folder.iterdir())
    if folder.exists() and not (is_kit or is_empty):
        raise InputError(f"{folder} is in use already. Choose another --out.")
    kit = {"threads": threads, "rows": _write_blocks(folder / "blocks", progress)}
    write_bytes(folder / "measure.py", Path(timing.__file__).read_bytes())
    storage.write(folder / "blocks.json", LATENCY_KIT, kit)
