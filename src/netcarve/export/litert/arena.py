"""A script that loads a .tflite file in LiteRT for Microcontrollers, and runs it on one input.

    python arena.py MODEL INPUT.npy

It prints JSON: the bytes of the least arena in which the model loads, and the output. That interpreter may crash in
too small an arena, and writes its complaints straight to the terminal, so netcarve does not load it itself.
"""

import bisect
import json
import os
import resource
import sys
from pathlib import Path

import numpy as np
from tflite_micro import runtime

ALIGNMENT = 16
LARGEST_ARENA = 2**29


def loads(content: bytes, arena_bytes: int) -> bool:
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    status = 1
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)
        status = 0
    finally:
        os._exit(status)


def main(model: str, example: str) -> None:
    content = Path(model).read_bytes()
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=LARGEST_ARENA)
    interpreter.set_input(np.load(example), 0)
    interpreter.invoke()
    sizes = range(0, LARGEST_ARENA + 1, ALIGNMENT)
    least = sizes[bisect.bisect_left(sizes, True, key=lambda size: loads(content, size))]
    print(json.dumps({"arena_bytes": least, "output": interpreter.get_output(0).ravel().tolist()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
