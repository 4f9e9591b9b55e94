"""Ctrl-C while the program is still importing."""

import pytest
from support import fresh_python

INTERRUPTED_IMPORT = """
import runpy, signal, sys

class Interrupter:
    def find_spec(self, name, *_):
        if name == module:
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
module = sys.argv.pop(1)
sys.meta_path.insert(0, Interrupter())
runpy.run_module("netcarve", run_name="__main__")
"""


@pytest.mark.parametrize(
    "arguments",
    ["netcarve.cli.signals --help", "netcarve.errors --help", "typer --help", "torch doctor", "torch search demo"],
)
def test_ctrl_c_during_an_import_exits_quietly(arguments):
    done = fresh_python("-c", INTERRUPTED_IMPORT, *arguments.split())
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")


def test_nothing_is_imported_before_ctrl_c_is_handled():
    code = "import sys; before = set(sys.modules); import netcarve.cli; print(*sorted(set(sys.modules) - before))"
    assert fresh_python("-c", code).stdout.split() == ["netcarve", "netcarve.cli"]
