"""A subclass of Space, outside the catalogue and in it."""

import runpy
from dataclasses import replace

import pytest
from support import ROOT, count_by_hooks

import netcarve
from netcarve import InputError
from netcarve.limits import Limits
from netcarve.models import Space, hooks
from netcarve.models.catalogue import SPACES, space_called
from netcarve.models.macro import MacroSpace
from netcarve.models.own import OwnSpace, space_class
from netcarve.models.space import Shapes

EXAMPLE = ROOT / "examples" / "new_space.py"
PyramidSpace = runpy.run_path(str(EXAMPLE))["PyramidSpace"]
SHAPES = Shapes((1, 12, 12), 3)
BRIEF = {"epochs": 2, "device": "cpu", "progress": False}


def test_a_class_in_a_file_is_searched_and_another_pick_is_trained(shapes_npz):
    options = {"channels": 4, "evaluations": 8}
    run = netcarve.search(shapes_npz, space=f"{EXAMPLE}:PyramidSpace", options=options, max_macs="30k", **BRIEF)
    assert count_by_hooks(run.model, (1, 12, 12)) == (run.params, run.macs) and run.macs <= 30_000
    assert run.architecture["level1.width"] in (4, 8)
    assert netcarve.open_run(run.path).architecture == run.architecture
    point = next(point for point in run.front if not point["picked"])
    other = netcarve.export_run(run.path, pick=point["id"], epochs=1, progress=False)
    assert other.architecture == point["architecture"]


def test_one_line_of_the_catalogue_builds_a_space_in(shapes_npz, monkeypatch):
    monkeypatch.setitem(SPACES, "pyramid", PyramidSpace)
    architecture = PyramidSpace(SHAPES, Limits()).baseline()
    run = netcarve.train(shapes_npz, architecture, **BRIEF)  # its labels tell the space
    assert run.architecture == architecture
    assert space_called("pyramid").info.describe(run.architecture)[0][1] in (run.path / "report.html").read_text()


def test_a_subclass_of_a_built_in_space_is_not_taken_for_it_and_checks_what_it_adopts():
    class Mine(MacroSpace):
        info = replace(MacroSpace.info, scores="lengths")

    space = space_class(Mine)(SHAPES, Limits())
    assert space_called(space.info.name) is OwnSpace and space.info.scores == "lengths"
    assert hooks.start_alike(space, space.supernet(channels=2)) == 0.4
    with pytest.raises(InputError, match="layer_1"):
        space.adopt({"layer_1": "k9"})


def test_a_fault_in_the_class_is_one_clear_error():
    class Faulty(Space):
        def supernet(self, **options):
            return 1 / 0

    with pytest.raises(InputError, match=r"test_space_subclasses.py, line \d+: ZeroDivisionError"):
        space_class(Faulty)(SHAPES, Limits()).baseline()
    with pytest.raises(InputError, match=r"must define supernet\(\)"):
        space_class(Space)(SHAPES, Limits()).baseline()


def test_the_baseline_descends_to_a_limit_that_no_sample_meets():
    least = {f"level{n}.{key}": value for n in (1, 2, 3) for key, value in (("width", 8 * 2**n), ("kernel", 3))}
    macs = PyramidSpace(SHAPES, Limits()).cost(least).macs
    assert PyramidSpace(SHAPES, Limits(macs)).baseline() == least
    with pytest.raises(InputError, match="The least has"):
        PyramidSpace(SHAPES, Limits(macs - 1)).baseline()


def test_the_hooks_have_defaults():
    space = PyramidSpace(SHAPES, Limits())
    supernet = hooks.path_supernet(space)
    hooks.require_mixable(space, supernet)
    assert hooks.start_alike(space, supernet) == 1
    assert hooks.keeps_labels(space, {"channels": 4}) and hooks.lighter_options(space) == {}
    assert hooks.heaviest_choices(space) is hooks.heaviest_choices(space)
    assert hooks.heaviest_architecture(space)["level1.width"] == 32
