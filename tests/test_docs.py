"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import importlib
import inspect
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image
from support import ROOT, shapes

from netcarve.cli.commands import app
from netcarve.data import known

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
SHIPPING = DOCS / "how-to" / "ship-a-model.md"
PUBLIC_MODULES = [
    "netcarve",
    "netcarve.compat.nni",
    "netcarve.compat.pdarts",
    "netcarve.engine",
    "netcarve.export",
    "netcarve.kernels",
    "netcarve.methods",
    "netcarve.models",
    "netcarve.schedules",
    "netcarve.space",
    "netcarve.tasks",
]


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def run_examples(page):
    Path("example.py").write_text("\n".join(examples(page)))
    runpy.run_path("example.py", run_name="__main__")


def section(page, name):
    """Return the text from the heading "## `name`" to the next heading of that level."""
    _, heading, rest = (DOCS / "reference" / page).read_text().partition(f"\n## `{name}`\n")
    assert heading, f"{page} has no section on {name}"
    return rest.partition("\n## ")[0]


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def links(page):
    """Yield the file and the anchor of each link within the repository."""
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield (page.parent / (target or page.name)).resolve(), anchor


def flags_by_command(command, name):
    if not hasattr(command, "commands"):
        return {name: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}}
    flags = {}
    for word, subcommand in command.commands.items():
        flags |= flags_by_command(subcommand, f"{name} {word}")
    return flags


FLAGS = flags_by_command(typer.main.get_command(app), "netcarve")


@pytest.fixture
def small_demo(tmp_path, monkeypatch):
    """Make the examples quick, by cutting the demo data down to a few hundred pictures."""
    with np.load(known.DEMO) as demo:
        arrays = {name: demo[name][:200] for name in demo.files}
    np.savez(tmp_path / "demo.npz", **arrays)
    monkeypatch.setattr(known, "DEMO", tmp_path / "demo.npz")


@pytest.mark.usefixtures("small_demo")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and page != SHIPPING], ids=page_id)
def test_a_pages_examples_run_as_one_script(page, capsys):
    run_examples(page)
    assert capsys.readouterr().out


def test_the_shipping_example_names_a_pictures_class(finished, capsys, monkeypatch):
    shutil.copytree(finished.path / "model", "model")
    images, labels = shapes(2, seed=5)
    Image.fromarray(images[1, ..., 0]).save("picture.png")
    monkeypatch.syspath_prepend(Path.cwd())
    try:
        run_examples(SHIPPING)
    finally:
        sys.modules.pop("model", None)
        sys.modules.pop("model.model", None)
    assert capsys.readouterr().out.strip() == str(labels[1])


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_to_a_page_and_a_heading(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_index_links_to_every_page():
    index = DOCS / "README.md"
    assert {page.resolve() for page in DOCS.rglob("*.md") if page != index} <= {target for target, _ in links(index)}


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_the_reference_has_every_public_name(module):
    documented = set(re.findall(r"`(\w+)[`(]", section("api.md", module)))
    assert set(importlib.import_module(module).__all__) <= documented


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_the_signatures_in_the_reference_are_real(module):
    for name, arguments in re.findall(r"^\| `(\w+)\((.*?)\)` \|", section("api.md", module), re.MULTILINE):
        documented = re.findall(r"(?:^|, )(\w+)", arguments)
        parameters = inspect.signature(getattr(importlib.import_module(module), name)).parameters
        assert documented == list(parameters)[: len(documented)], name


@pytest.mark.parametrize("command", FLAGS)
def test_the_reference_has_every_flag(command):
    text = section("commands.md", command)
    if command == "netcarve train":  # its section refers to the flags of search
        text += section("commands.md", "netcarve search")
    assert FLAGS[command] <= set(re.findall(r"--[\w-]+", text))


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_example_commands_use_real_flags(page):
    for line in re.findall(r"^    (netcarve [a-z][^#\n]*)", page.read_text(), re.MULTILINE):
        commands = [command for command in FLAGS if f"{line} ".startswith(f"{command} ")]
        assert commands, line
        assert set(re.findall(r"--[\w-]+", line)) <= FLAGS[commands[0]], line
