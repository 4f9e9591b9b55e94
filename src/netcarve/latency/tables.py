"""Tables of measured blocks: this machine's, which is cached, and another device's, which a kit brings back."""

import functools
import importlib
import math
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
from netcarve.export.onnx_file import to_onnx
from netcarve.files import read_json, storing, write_bytes
from netcarve.latency import samples, timing
from netcarve.latency.measure import RUNTIMES, Deployment
from netcarve.space.blocks import Block, traced
from netcarve.storage.schemas import LATENCY_KIT, LATENCY_TABLE

_FEWEST_ROWS, _MOST_BYTES = 50, 20_000_000


class Row(NamedTuple):
    blocks: list[Block]
    whole: bool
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
    if len(rows) < _FEWEST_ROWS or not all(0 < row.ms < math.inf for row in rows):
        raise InputError(f"{path} has too few rows, or times that are not above zero. Measure it again.")
    deployment = Deployment(stored["runtime"], stored["threads"])
    has_blocks = all(row.blocks and min(min(block[1:5]) for block in row.blocks) > 0 for row in rows)
    if deployment.runtime not in RUNTIMES or deployment.threads < 1 or not has_blocks:
        raise InputError(f"{path} has been changed: its runtime, threads or blocks make no sense. Measure it again.")
    return Table(stored["machine"], deployment, rows)


def _described(sample: samples.Sample) -> dict[str, Any]:
    return {"blocks": traced(sample.network, sample.input_shape), "whole": sample.whole}


def own_folder(deployment: Deployment) -> AbstractContextManager[Path]:
    """In the cache, for all that a measurement on this machine depends on."""
    version = torch.__version__ if deployment.runtime == "torch" else importlib.import_module("onnxruntime").__version__
    machine = timing.machine(), torch.backends.cpu.get_cpu_capability(), host.cores()
    return cache.entry("latency", samples.VERSION, *machine, *deployment, version)


def own_table(deployment: Deployment, progress: Callable[[float], None], again: bool = False) -> tuple[Table, Path]:
    """And the file that keeps it."""
    with own_folder(deployment) as folder:
        path = folder / "latency-table.json"
        with suppress(InputError):
            if not again:
                return read_table(path), path
        for earlier in folder.glob("*.json"):
            earlier.unlink()
        storage.write(path, LATENCY_TABLE, _measured(deployment, progress))
        host.release_memory()
        return read_table(path), path


def _write_blocks(folder: Path, progress: Callable[[float], None]) -> list[dict[str, Any]]:
    rows = []
    with torch.random.fork_rng(devices=[]):
        for index, sample in enumerate(samples.samples()):
            with storing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"{index}.onnx").write_bytes(to_onnx(sample.network, sample.input_shape))
            rows.append(_described(sample))
            progress((index + 1) / samples.COUNT)
    return rows


def _measured(deployment: Deployment, progress: Callable[[float], None]) -> dict[str, Any]:
    """ONNX Runtime is measured just as a kit does it."""
    if deployment.runtime != "torch":
        with tempfile.TemporaryDirectory() as scratch:
            rows = _write_blocks(Path(scratch), lambda done: progress(done / 3))
            return timing.measured(Path(scratch), rows, deployment.threads, lambda done: progress((1 + 2 * done) / 3))
    with torch.random.fork_rng(devices=[]), deployment.applied():
        chosen = list(samples.samples())
        makers = [functools.partial(deployment.loaded, sample.network, sample.input_shape) for sample in chosen]
        return timing.table([*map(_described, chosen)], timing.time_all(makers, progress), *deployment)


def write_kit(folder: Path, threads: int, progress: Callable[[float], None]) -> None:
    """A folder whose measure.py makes the table of the device that it runs on."""
    is_kit = (folder / "blocks" / "0.onnx").exists()
    if folder.exists() and not is_kit and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} is in use already. Choose another --out.")
    kit = {"threads": threads, "rows": _write_blocks(folder / "blocks", progress)}
    write_bytes(folder / "measure.py", Path(timing.__file__).read_bytes())
    storage.write(folder / "blocks.json", LATENCY_KIT, kit)
