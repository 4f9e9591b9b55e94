"""Runs a command and measures it from outside, and prints the rows of a table of results."""

import os
import queue
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple


class Measured(NamedTuple):
    output: str
    seconds: float
    peak: int  # resident bytes


def measure(*arguments: object) -> Measured:
    """Run Python with these arguments. The caller must be small: a child's peak starts at its parent's size."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.monotonic()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux kibibytes
        return Measured(output.read(), seconds, usage.ru_maxrss * unit)


def on_each_core(commands: list[list]) -> None:
    """Run Python with each list of arguments, one at a time on each core."""
    cores = queue.SimpleQueue()
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def run(arguments: list) -> None:
        core = cores.get()
        try:
            subprocess.run(["taskset", "-c", str(core), sys.executable, *map(str, arguments)], check=True)
        finally:
            cores.put(core)

    with ThreadPoolExecutor(cores.qsize()) as pool:
        list(pool.map(run, commands))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
