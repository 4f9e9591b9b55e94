"""netcarve doctor --check. Most of its checks change the whole process, so they run in one of their own."""

import json
import sys
from pathlib import Path

import pytest
import torch
from support import python
from typer.testing import CliRunner

from netcarve.cli.commands import app
from netcarve.job.commands.check import memory, searches, steps
from netcarve.kernels import chain


def test_the_quick_check_passes_here_and_writes_its_report():
    done = python("-m", "netcarve", "doctor", "--check", "--quick", "--device", "cpu")
    assert done.returncode == 0 and "passed the quick checks" in done.stdout, done.stdout + done.stderr
    report = json.loads(Path("netcarve-check.json").read_text())
    statuses = {row["name"].partition(":")[0]: row["status"] for row in report["checks"]}
    recovery = "passed" if sys.platform == "linux" else "noted"
    proved = dict.fromkeys(["gradients", "optimizers", "search", "exact resume", "waits", "memory plan"], "passed")
    assert statuses == proved | {"speed": "noted", "out of memory": recovery}
    assert report["passed"] and report["format"] == 1 and report["versions"]["torch"] == torch.__version__


@pytest.mark.parametrize("native", ["portable"], indirect=True)
def test_a_wrong_kernel_and_a_crashing_check_are_reported(native, monkeypatch):
    backward = chain._Chain.backward
    monkeypatch.setattr(chain._Chain, "backward", lambda ctx, dy, dmoments: backward(ctx, 1.2 * dy, dmoments))
    monkeypatch.setattr(searches, "checks", lambda bench: [("crash", lambda: 1 / 0)])
    for module in (memory, steps):
        monkeypatch.setattr(module, "checks", lambda bench: [])
    result = CliRunner().invoke(app, ["doctor", "--check", "--quick", "--device", "cpu", "--out", "report.json"])
    rows = {row["name"]: row for row in json.loads(Path("report.json").read_text())["checks"]}
    assert result.exit_code == 1 and "Attach report.json" in result.output
    assert rows["gradients: elastic"]["status"] == rows["crash"]["status"] == "failed"
    assert "ZeroDivisionError" in rows["crash"]["figures"]["traceback"]
