"""Where the time of a whole search goes, from the start of Python to the report.

    python benchmarks/where_time_goes.py DATA --time 2m [any other flag of `netcarve search`]

It looks at the main thread's stack fifty times a second. Each moment counts for the first row that fits it.
"""

import collections
import runpy
import sys
import tempfile
import threading
import time

from measuring import print_row

# Each part's name, whether it counts as training or scoring, and pieces of "file:function" that mark it on a stack.
PARTS = [
    ("Importing", False, ["importlib._bootstrap"]),
    ("Quantising", False, ["targets/int8.py", "targets/rounding.py"]),
    ("Exporting, timing and testing the model; the report", False, ["job/delivery.py"]),
    ("Loading the data", False, ["job/loading.py", "job/splitting.py", "job/sheets.py"]),
    ("Checks of the machine", False, ["job/proving.py", "training/precision.py", "job/latency_checks.py", "latency/"]),
    ("Saving checkpoints", False, ["supervisor.py:save", "engine/checkpoints.py"]),
    (
        "Tracing and building networks; planning",
        False,
        ["cuts/trace", "cuts/building", "cuts/original", "pretrained/hub", "training/profiler"],
    ),
    ("The teacher's pass", True, ["auto/lessons.py"]),
    (
        "Scoring: probes, candidates, validation",
        True,
        ["auto/survey.py", "auto/probes.py", "training/evaluation.py", "early_stop.py"],
    ),
    ("Training: making batches", True, ["data/batches.py"]),
    ("Training: the optimizer", True, ["engine/trainer.py:_update"]),
    ("Training: frozen stages", True, ["cuts/stages.py:forward"]),
    ("Training: forward and backward", True, ["training/trainer.py:train"]),
    ("Other", False, [""]),
]


def part_of(frame):
    stack = []
    while frame:
        stack.append(f"{frame.f_code.co_filename}:{frame.f_code.co_name}")
        frame = frame.f_back
    text = "\n".join(stack).replace("\\", "/")
    return next(name for name, _, marks in PARTS if any(mark in text for mark in marks))


def sample(seconds, is_over):
    last = time.perf_counter()
    while not is_over.wait(0.02):
        part = part_of(sys._current_frames()[threading.main_thread().ident])
        now = time.perf_counter()
        seconds[part] += now - last
        last = now


def main():
    seconds, is_over = collections.Counter(), threading.Event()
    sampler = threading.Thread(target=sample, args=(seconds, is_over))
    sampler.start()
    with tempfile.TemporaryDirectory() as scratch:
        sys.argv = ["netcarve", "search", "--out", f"{scratch}/run", *sys.argv[1:]]  # a later --out counts
        try:
            runpy.run_module("netcarve", run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise
        finally:
            is_over.set()
            sampler.join()
    for name, _, _ in PARTS:
        print_row(name, f"{seconds[name] / seconds.total():.1%}")
    useful = sum(seconds[name] for name, is_useful, _ in PARTS if is_useful)
    print_row("Training and scoring", f"{useful / seconds.total():.1%} of {seconds.total():.0f} s")


if __name__ == "__main__":
    main()
