"""Times netcarve's blocks on this device. It needs only ONNX Runtime and NumPy.

    python measure.py [--threads N]

Leave the device otherwise idle. Then copy latency-table.json back, and give it to netcarve search --latency-table.
"""

import argparse
import functools
import json
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 1
RUNTIME = "onnxruntime"
_PASSES = 4
_BLOCK_SECONDS = 0.004
TimedCall = Callable[[], object]
Progress = Callable[[float], object]


def load_block(path: Path, threads: int) -> TimedCall:
    """Return a call that runs an ONNX file on one random input."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4  # only what is fatal
    session = onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])
    (entry,) = session.get_inputs()
    feed = {entry.name: np.random.default_rng(0).random((1, *entry.shape[1:]), np.float32)}
    return lambda: session.run(None, feed)


def median_ms(call: TimedCall, seconds: float) -> float:
    """Return the median time of at least three calls, after one that warms the caches."""
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times) < 3:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def time_all(loaders: Sequence[Callable[[], TimedCall]], progress: Progress) -> list[float]:
    """Return the least of several medians for each block.

    Other work only ever adds time, and comes in spells, so a block's measurements lie far apart.
    """
    least = [float("inf")] * len(loaders)
    for done in range(_PASSES * len(loaders)):
        index = done % len(loaders)
        least[index] = min(least[index], median_ms(loaders[index](), _BLOCK_SECONDS))
        progress((done + 1) / (_PASSES * len(loaders)))
    return least


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith(("model name", "Model"))]
    return f"{names[-1] if names else platform.processor()} ({platform.machine()})"


def table(rows: Sequence[dict[str, Any]], times: Sequence[float], runtime: str, threads: int) -> dict[str, Any]:
    timed = [{**row, "ms": round(ms, 6)} for row, ms in zip(rows, times)]
    return {"format": FORMAT, "machine": machine(), "runtime": runtime, "threads": threads, "rows": timed}


def measure_blocks(folder: Path, rows: list[Any], threads: int, progress: Progress) -> dict[str, Any]:
    """Time the ONNX file of each row, and return the latency table."""
    loaders = [functools.partial(load_block, folder / f"{index}.onnx", threads) for index in range(len(rows))]
    return table(rows, time_all(loaders, progress), RUNTIME, threads)


def show_progress(done: float) -> None:
    print(f"\r{done:4.0%}", end="", flush=True)


def main() -> None:
    here = Path(__file__).resolve().parent
    kit = json.loads((here / "blocks.json").read_text())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=kit["threads"], help="as many as the deployed model will use")
    parser.add_argument("--out", type=Path, default=Path("latency-table.json"))
    args = parser.parse_args()
    if args.threads < 1 or not args.out.parent.is_dir():
        parser.error("--threads must be at least 1, and --out must be in a folder that exists")

    args.out.write_text(json.dumps(measure_blocks(here / "blocks", kit["rows"], args.threads, show_progress)))
    print(f"\rWrote {args.out}. Give it to: netcarve search DATA --max-latency 5ms --latency-table {args.out.name}")


if __name__ == "__main__":
    main()
