"""The functions that add to a run's folder: further exports, a check of the search, and the report."""

from pathlib import Path
from typing import Any

from netcarve.api.jobs import clock_start
from netcarve.api.run import Run, path_of
from netcarve.display import checks
from netcarve.display.progress import showing_progress
from netcarve.display.screens import printer
from netcarve.engine.processes import team
from netcarve.export import Target
from netcarve.flags import AnyPath, optional_device, require_not_empty
from netcarve.job.commands.export import export_files, targets_to_write
from netcarve.job.commands.pick import finish_point
from netcarve.job.commands.report import write_report
from netcarve.job.commands.verify import verify
from netcarve.job.folder import RunFolder
from netcarve.job.request import live_objects, make_budget
from netcarve.job.runner import Job


def export_run(
    run: AnyPath | Run,
    *,
    pick: int | str | None = None,
    int8: bool = False,
    data: Any = None,
    space: Any = None,
    time: str | float | None = None,
    epochs: int | None = None,
    device: Any = None,
    overwrite: bool = False,
    progress: bool = True,
    format: str | type[Target] | None = None,
    task: type | None = None,
    model: Any = None,
) -> Run:
    """Export a run's model in a further form, or finish and export another point of its front.

    Args:
        run: A `Run` or its folder.
        pick: The id of a point of `run.front` to finish, into the folder picks/ID.
        int8: Also write model.int8.onnx, calibrated on the run's data. With the format "litert", quantise that.
        data: The data's new place if it has moved, or the data again if it was a Python object.
        space: With `pick`: the run's space again, if that was a Python object.
        time: With `pick`: the wall time to train for. By default, what the winner had.
        epochs: With `pick`: epochs in place of `time`.
        device: With `pick`: where to train. By default, the run's device.
        overwrite: With `pick`: finish that point anew.
        progress: Show the progress and what was written.
        format: "onnx" (the default), "litert", "c", "web", "torch", FILE.py:CLASS, or a subclass of `Target`.
        task: With `pick` or `int8`: the run's task again, if that was a class.
        model: With `pick`: the run's model again, if that was a Python object.

    Returns:
        The run whose model was exported: with `pick`, that point's own.
    """
    targets = targets_to_write(format, int8)
    budget = make_budget(time, epochs)
    require_not_empty(data, "--data")
    parent = Run(path_of(run))
    shipped = parent
    if pick is not None:
        objects = live_objects(space=space, task=task, model=model)
        device = optional_device(device)
        with showing_progress(progress) as listener:
            job = Job(listener, started=clock_start.get())
            point = finish_point(job, parent, pick, overwrite, data=data, objects=objects, device=device, budget=budget)
        shipped = Run(point.path, point.result)
    if format or int8 or shipped.path == parent.path:  # a point that has just finished is exported already
        about = team().first(lambda: export_files(shipped, targets, data, task))
        printer(progress and team().leads)(checks.exported(about, shipped.path / "model", targets))
    return shipped


def verify_run(
    run: AnyPath | Run,
    *,
    time: str | float | None = None,
    epochs: int | None = None,
    networks: int | None = None,
    seed: int = 0,
    data: Any = None,
    space: Any = None,
    method: type | None = None,
    searcher: type | None = None,
    device: Any = "auto",
    progress: bool = True,
    task: type | None = None,
    model: Any = None,
) -> dict[str, Any]:
    """Check whether a search beat chance, by training its pick and random networks by one recipe.

    Args:
        run: A `Run` or its folder.
        time: The wall time for all the networks. By default five minutes.
        epochs: Epochs for each network, in place of `time`.
        networks: How many random networks to train. By default 8.
        seed: Decides those networks and their weights.
        data: The data's new place if it has moved, or the data again if it was a Python object.
        space: The run's space again, if that was a Python object.
        method: The run's method again, if that was a class.
        searcher: The run's searcher again, if that was a class.
        device: Where to train.
        progress: Show each network's accuracy, and the verdict.
        task: The run's task again, if that was a class.
        model: The run's model again, if that was a Python object.

    Returns:
        What verify.json holds, which is what `netcarve verify --json` prints.
    """
    show = printer(progress and team().leads)
    facts = team().first(
        lambda: verify(
            Run(path_of(run)),
            time=time,
            epochs=epochs,
            networks=networks,
            seed=seed,
            data=data,
            device=device,
            objects={"space": space, "method": method, "searcher": searcher, "task": task, "model": model},
            listener=lambda event: show(checks.trial(event)),
            started=clock_start.get(),
        )
    )
    show(checks.verified(facts))
    return facts


def report_run(run: AnyPath | Run) -> Path:
    """Write a run's report.html and return its path.

    Args:
        run: A `Run` or its folder. The run may still be going.
    """
    return write_report(RunFolder(path_of(run)))
