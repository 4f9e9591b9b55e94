"""Write down a release's public interface, for tests/release. Run it with that release's source and manual:

    PYTHONPATH=CHECKOUT/src python scripts/record_release_surface.py CHECKOUT

It needs the runs that record_release_runs.py has made.
"""

import enum
import importlib
import inspect
import json
import os
import re
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "release"))

import release_support as support

from netcarve.methods import Searcher, SinglePath

PUBLIC = ("", ".engine", ".schedules", ".space", ".models", ".methods", ".compat.nni")
# The manual says that these may change. Their names are kept all the same, but not their parameters.
NAMES_ONLY = (".kernels", ".methods.searchers")
# The manual names these only by how they are used.
MORE = (
    "netcarve.engine:Events.__call__",
    "netcarve.engine:Events.__or__",
    "netcarve.space:Architecture.__or__",
    "netcarve.space:ValueChoice.__add__",
    "netcarve.space:ValueChoice.__floordiv__",
    "netcarve.space:ValueChoice.__mul__",
)
# The manual has these words in another sense than as members.
HOMONYMS = {"among", "forward", "keep", "skip_dropout", "trainer"}


def words_in_code(page):
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", page, re.DOTALL))))


def documented_members(name, cls, pages):
    """Return the members that a page names beside their class. NNI's classes have NNI's methods to keep."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith("netcarve")]
    members = {member for base in bases for member in vars(base) if not member.startswith("_")}
    members |= set(getattr(cls, "__members__", ()))
    members -= HOMONYMS
    if ".nni" in name:
        hooks = ("on_", "sample_", "train", "validate", "export", "reset", "status", "build", "update", "run", "search")
        return sorted(member for member in members if member.startswith(hooks))
    return sorted(member for member in members if any({cls.__name__, member} <= words for words in pages))


def signature(thing):
    is_class = inspect.isclass(thing) and not issubclass(thing, (Exception, enum.Enum))
    return support.parameters(thing) if is_class or inspect.isfunction(thing) or inspect.ismethod(thing) else None


def exported(suffixes):
    modules = [importlib.import_module(f"netcarve{suffix}") for suffix in suffixes]
    return [f"{module.__name__}:{name}" for module in modules for name in module.__all__]


def nni_names(manual):
    """Return the names in the manual's table of NNI's modules."""
    table = (manual / "nni.md").read_text().split("| Module | Has |")[1].split("\n\n")[0]
    rows = [[re.findall(r"`(\w+)`", cell) for cell in line.split("|")[1:3]] for line in table.splitlines()[2:]]
    return [
        f"netcarve.compat.nni.{module}:{name}"
        for modules, names in rows
        for module in modules
        for name in names
        if hasattr(importlib.import_module(f"netcarve.compat.nni.{module}"), name)
    ]


def python_names(manual):
    pages = [words_in_code(page.read_text()) for page in manual.rglob("*.md")]
    names = dict.fromkeys([*exported(NAMES_ONLY), *nni_names(manual)])
    for name in [*exported(PUBLIC), *MORE]:
        thing = support.resolve(name)
        # Operators take no keywords, and those two classes are tested by subclasses, in user_code.py.
        if name.endswith(("or__", "add__", "div__", "mul__")) or thing in (Searcher, SinglePath):
            names[name] = None
            continue
        names[name] = signature(thing)
        if inspect.isclass(thing):
            for member in documented_members(name, thing, pages):
                names[f"{name}.{member}"] = signature(getattr(thing, member))
    return names


def main(checkout):
    surface = {"python": python_names(Path(checkout, "docs")), "commands": support.commands()}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        support.prepare_json_commands(Path.cwd())
        surface["json"] = {command: sorted(support.json_keys(command)) for command in support.JSON_COMMANDS}
        os.chdir(support.HERE)
    sections = []
    for section, entries in surface.items():
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        sections.append(f'"{section}": {{\n{lines}\n}}')
    (support.RELEASE / "surface.json").write_text("{" + ",\n".join(sections) + "}\n")


if __name__ == "__main__":
    main(sys.argv[1])
