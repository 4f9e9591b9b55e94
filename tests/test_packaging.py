"""A wheel built from a copy of the source works on its own, with a compiler or without."""

import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, fresh_python, python


@pytest.mark.parametrize("compiler", ["gcc", "false"])
def test_the_wheel_searches_the_demo(compiler):
    if sys.platform != "linux" or not shutil.which(compiler):
        pytest.skip(f"needs Linux and {compiler}")
    shutil.copytree(ROOT / "src", "source/src", ignore=shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    # The last -O counts. Installing netcarve has built the optimised kernels, which take far longer.
    Path("cc").write_text(f'#!/bin/sh\nexec {compiler} "$@" -O0\n')
    Path("cc").chmod(0o755)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    built = fresh_python("-c", build, cwd="source", env={"CC": str(Path("cc").absolute())})
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(Path().glob("netcarve-*-py3-none-*.whl"))) as wheel:
        assert {"netcarve/py.typed", "netcarve/data/demo.LICENSE"} <= set(wheel.namelist())
        wheel.extractall("site")
    demo = Path("site/netcarve/data/demo.npz")
    with np.load(demo) as arrays:
        few = {name: arrays[name][:200] for name in arrays.files}
    np.savez(demo, **few)
    arguments = ["search", "demo", "--epochs", 1, "--max-macs", "300k", "--device", "cpu"]
    done = python("-m", "netcarve", *arguments, env={"PYTHONPATH": "site"})
    assert done.returncode == 0 and "Found and trained" in done.stdout, done.stderr
    assert ("PyTorch kernels" in done.stdout) == (compiler == "false")
    assert ("not built" in python("-m", "netcarve", "doctor", env={"PYTHONPATH": "site"}).stdout) == (
        compiler == "false"
    )
