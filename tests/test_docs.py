"""The manual's examples run, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest
from PIL import Image
from support import ROOT, python, shapes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    Path("example.py").write_text("\n".join(blocks))
    done = python("example.py")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", ["capsnet.md", "darts.md", "engine.md", "searchers.md", "shipping.md", "spaces.md", "usage.md"]
)
def test_a_pages_examples_run_as_one_script(page):
    assert run_examples(page)


def test_the_shipping_example_names_a_pictures_class(finished):
    shutil.copytree(finished.path / "model", "model")
    images, labels = shapes(2, seed=5)
    Image.fromarray(images[1, ..., 0]).save("picture.png")
    assert run_examples("run-folder.md").strip() == str(labels[1])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (target or page.name)).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
