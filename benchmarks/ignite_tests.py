"""Runs Ignite's own tests of its engine, events and state against netcarve's.

    pip install pytorch-ignite==0.5.5
    git clone --branch v0.5.5 https://github.com/pytorch/ignite CLONE
    python benchmarks/ignite_tests.py CLONE

A test does not count if it, or a helper that it calls, uses a private name or matches the words of a message.
Tests that need several processes are left out.
"""

import argparse
import ast
import collections
import functools
import os
import sys
from pathlib import Path

import ignite.engine
import pytest

import netcarve.engine

FILES = ("test_engine", "test_engine_state_dict", "test_custom_events", "test_event_handlers", "test_memory_leaks")
NAMES = ("Engine", "Events", "State", "EventEnum", "EventsList", "CallableEventWithFilter")


def is_private(node):
    is_underscored = isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__")
    return is_underscored and not node.attr.startswith("_test")


@functools.cache
def definitions(path):
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    return {node.name: node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def counts(path, name):
    """Return whether a test, with the helpers that it names, keeps to public names and ignores wording."""
    helpers = {key: node for key, node in definitions(path).items() if key.startswith(("_test_", "RecordedEngine"))}
    waiting, seen = [definitions(path)[name]], set()
    while waiting:
        for node in ast.walk(waiting.pop()):
            if is_private(node) or (isinstance(node, ast.keyword) and node.arg == "match"):
                return False
            used = getattr(node, "id", None) or getattr(node, "attr", None)
            if used in helpers and used not in seen:
                seen.add(used)
                waiting.append(helpers[used])
    return True


class Tally:
    def __init__(self):
        self.outcomes = collections.defaultdict(list)

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if counts(item.path, item.originalname)]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or report.failed:
            self.outcomes[report.outcome].append(report.nodeid.partition("::")[2])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clone", type=Path)
    args, for_pytest = parser.parse_known_args()
    for module in (ignite.engine, ignite.engine.events):
        for name in NAMES:
            setattr(module, name, getattr(netcarve.engine, name))
    os.chdir(args.clone)
    sys.path.insert(0, ".")
    tally = Tally()
    paths = [f"tests/ignite/engine/{name}.py" for name in FILES]
    pytest.main([*paths, "-q", "--tb=no", "-m", "not distributed and not multinode_distributed", *for_pytest], [tally])
    passed, failed = len(tally.outcomes["passed"]), len(tally.outcomes["failed"])
    print(f"{passed} of {passed + failed} pass ({passed / (passed + failed):.0%}).")


if __name__ == "__main__":
    main()
