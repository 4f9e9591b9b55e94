"""Times netcarve's blocks on this device. It needs only ONNX Runtime and NumPy.

    python measure.py [--threads N]

Leave the device otherwise idle. Then copy latency-table.json back, and give it to netcarve search --latency-table.
"""

import argparse
import json
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 1
_PASSES, _BLOCK_SECONDS = 4, 0.004
Run = Callable[[], object]


def session_for(model: bytes, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def one_picture(model: bytes, threads: int) -> Run:
    session = session_for(model, threads)
    (entry,) = session.get_inputs()
    feed = {entry.name: np.random.default_rng(0).random((1, *entry.shape[1:]), np.float32)}
    return lambda: session.run(None, feed)


def median_ms(run: Run, seconds: float) -> float:
    """Of at least three runs, after one that warms the caches."""
    run()
    times, end = list[float](), time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 3:
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def time_all(makers: Sequence[Callable[[], Run]], progress: Callable[[float], object]) -> list[float]:
    """Other work only ever adds time, and comes in spells. So each takes the least of medians that lie far apart."""
    least = [float("inf")] * len(makers)
    for done in range(_PASSES * len(makers)):
        index = done % len(makers)
        least[index] = min(least[index], median_ms(makers[index](), _BLOCK_SECONDS))
        progress((done + 1) / (_PASSES * len(makers)))
    return least


def machine() -> str:
    facts = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    names = [line.partition(":")[2].strip() for line in facts if line.startswith(("model name", "Model"))]
    return f"{names[-1] if names else platform.processor()} ({platform.machine()})"


def table(rows: Sequence[dict[str, Any]], times: Sequence[float], runtime: str, threads: int) -> dict[str, Any]:
    timed = [{**row, "ms": round(ms, 6)} for row, ms in zip(rows, times)]
    return {"format": FORMAT, "machine": machine(), "runtime": runtime, "threads": threads, "rows": timed}


def measured(folder: Path, rows: list[Any], threads: int, progress: Callable[[float], object]) -> dict[str, Any]:
    def maker(index: int) -> Callable[[], Run]:
        return lambda: one_picture((folder / f"{index}.onnx").read_bytes(), threads)

    return table(rows, time_all([*map(maker, range(len(rows)))], progress), "onnxruntime", threads)


def main() -> None:
    here = Path(__file__).resolve().parent
    kit = json.loads((here / "blocks.json").read_text())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=kit["threads"], help="as many as the deployed model will use")
    parser.add_argument("--out", type=Path, default=Path("latency-table.json"))
    args = parser.parse_args()
    if args.threads < 1 or not args.out.parent.is_dir():
        parser.error("--threads must be at least 1, and --out must be in a folder that exists")

    found = measured(
        here / "blocks", kit["rows"], args.threads, lambda done: print(f"\r{done:4.0%}", end="", flush=True)
    )
    args.out.write_text(json.dumps(found))
    print(f"\rWrote {args.out}. Give it to: netcarve search DATA --max-latency 5ms --latency-table {args.out.name}")


if __name__ == "__main__":
    main()
