"""Runs that share a folder's name, its picks, or data that has moved."""

from pathlib import Path

import pytest
from support import set_field

import netcarve
from netcarve import InputError
from netcarve.job import runner
from netcarve.job.folder import RunFolder


def before_planning(patch, finished, action):
    """Let something happen after a run has first looked at its folder, and stop the run once it has claimed one."""
    plan_and_save = runner._plan_and_save

    def replacement(*arguments):
        action()
        return plan_and_save(*arguments)

    patch.setattr(runner, "_plan_and_save", replacement)
    patch.setattr(runner.Job, "_carry_out", lambda self, folder, *_: netcarve.Run(folder.path, finished.result))


@pytest.mark.parametrize("pick", ["picks/2", "picks/2/picks/1"])
def test_overwrite_spares_a_pick_that_is_in_use(pick, run, shapes_npz, quick):
    with RunFolder(Path(run, pick)).locked():
        before = sorted(Path(run).rglob("*"))
        with pytest.raises(InputError, match=f"Another process is using run/{pick}. Replacing run would delete it"):
            netcarve.search(shapes_npz, out=run, overwrite=True, **quick)
        assert set(before) <= set(Path(run).rglob("*"))
    RunFolder(run).require_free(overwrite=True)


def test_a_pick_is_refused_if_its_run_is_replaced_while_it_plans(run, finished, monkeypatch):
    before_planning(monkeypatch, finished, lambda: set_field("run/result.json", ["front"], []))
    with pytest.raises(InputError, match="replaced meanwhile"):
        netcarve.export_run(run, pick=finished.front[0]["id"], epochs=1, progress=False)
    assert not Path("run/picks").exists()


def test_a_search_whose_name_is_taken_meanwhile_gets_the_next(finished, shapes_npz, quick, monkeypatch):
    before_planning(monkeypatch, finished, RunFolder("runs/shapes").create_numbered)
    assert netcarve.search(shapes_npz, **quick).path == Path("runs/shapes-2")
    assert Path("runs/shapes-2/settings.json").exists() and not any(Path("runs/shapes").iterdir())


@pytest.mark.parametrize("is_emptied", [False, True])
def test_the_message_for_moved_data_names_the_flag(is_emptied, run, finished):
    set_field("run/settings.json", ["request", "data"], str(Path("gone").absolute()))
    if is_emptied:
        Path("gone").mkdir()
    message = "gone. Give it again, with --data"
    for options in ({"int8": True}, {"pick": finished.front[0]["id"], "epochs": 1}):
        with pytest.raises(InputError, match=message):
            netcarve.export_run(run, progress=False, **options)
    with pytest.raises(InputError, match=message):
        netcarve.verify_run(run, progress=False)
    Path("run/result.json").unlink()
    with pytest.raises(InputError, match=message):
        netcarve.resume(run, progress=False)
