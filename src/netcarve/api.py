"""The job, as Python functions. They raise rather than exit, and leave PyTorch's settings as they were."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from netcarve.display import checks
from netcarve.display.progress import showing_progress
from netcarve.display.screens import Lines
from netcarve.engine.processes import team
from netcarve.job import exporting, verifying
from netcarve.job.commands.report import write_report
from netcarve.job.folder import RunFolder
from netcarve.job.request import live_objects, make_request
from netcarve.job.run import Run
from netcarve.job.runner import Job

Place = str | os.PathLike[str]


def search(
    data: Any,
    *,
    method: str | type | None = None,
    space: Any = None,
    searcher: str | type | None = None,
    options: Mapping[str, Any] | None = None,
    out: Place | None = None,
    time: str | float | None = None,
    epochs: int | None = None,
    max_macs: str | float | None = None,
    max_params: str | float | None = None,
    max_latency: str | float | None = None,
    runtime: str | None = None,
    latency_threads: int | None = None,
    latency_table: Place | None = None,
    image_size: str | int | tuple[int, int] | None = None,
    resize: str = "stretch",
    augment: str = "auto",
    group: str | None = None,
    metric: str = "auto",
    pretrained: Place | bool | None = "auto",
    seed: int = 0,
    device: Any = "auto",
    devices: int | None = None,
    memory: str | int | None = None,
    resume: str | None = None,
    overwrite: bool = False,
    tensorboard: bool = False,
    audit: bool = False,
    progress: bool = True,
    task: str | type = "classes",
) -> Run:
    """Find, train and export the best network for `data` within the limits.

    The arguments are the flags of `netcarve search`, and `options` is its --set. `space` may also be a module with
    choices in it or a factory of one, and `method` and `searcher` may be classes.
    `data` may also be (pictures, labels), a Dataset, or a dict from the splits' names to those.
    Amounts may be text ("10m", "15M", "4GB") or numbers
    (seconds, counts, bytes, and milliseconds for a latency). Bad input raises `netcarve.InputError`.
    """
    return _start(**locals(), arch=None)


def train(
    data: Any,
    arch: Place | Mapping[str, Any] | tuple,
    *,
    space: Any = None,
    options: Mapping[str, Any] | None = None,
    out: Place | None = None,
    time: str | float | None = None,
    epochs: int | None = None,
    max_macs: str | float | None = None,
    max_params: str | float | None = None,
    max_latency: str | float | None = None,
    runtime: str | None = None,
    latency_threads: int | None = None,
    latency_table: Place | None = None,
    image_size: str | int | tuple[int, int] | None = None,
    resize: str = "stretch",
    augment: str = "auto",
    group: str | None = None,
    metric: str = "auto",
    pretrained: Place | bool | None = "auto",
    seed: int = 0,
    device: Any = "auto",
    devices: int | None = None,
    memory: str | int | None = None,
    resume: str | None = None,
    overwrite: bool = False,
    tensorboard: bool = False,
    audit: bool = False,
    progress: bool = True,
    task: str | type = "classes",
) -> Run:
    """Train one network and export it.

    `arch` is an `Architecture`, its file, a run folder, a genotype, a published name such as "PDARTS", or
    "default" for a sound network scaled to the limits. The other arguments are those of `search`.
    """
    return _start(**locals())


def _start(out: Place | None, resume: str | None, overwrite: bool, audit: bool, progress: bool, **asked: Any) -> Run:
    with showing_progress(progress) as listener:
        return Job(listener, audit).start(team().own(lambda: make_request(**asked)), out, resume, overwrite)


def resume(
    run: Place,
    *,
    data: Any = None,
    space: Any = None,
    method: type | None = None,
    searcher: type | None = None,
    device: Any = None,
    devices: int | None = None,
    memory: str | int | None = None,
    audit: bool = False,
    progress: bool = True,
    task: type | None = None,
) -> Run:
    """Carry on an interrupted run. `data` is its data's new place, if that has moved.

    Data, a space, a method or a searcher that the run was given as a Python object must be given again.
    """
    with showing_progress(progress) as listener:
        return Job(listener, audit).resume(
            RunFolder(run),
            device and str(device),
            memory,
            data,
            live_objects(space=space, method=method, searcher=searcher, task=task),
            devices,
        )


def open_run(run: Place) -> Run:
    """A finished run, as `search` returned it."""
    return Run(run)


def _opened(run: Place | Run) -> Run:
    return Run(run.path if isinstance(run, Run) else run)


def export_run(
    run: Place | Run,
    *,
    pick: int | None = None,
    int8: bool = False,
    data: Any = None,
    space: Any = None,
    time: str | float | None = None,
    epochs: int | None = None,
    device: Any = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Run:
    """As `netcarve export`. It returns the run whose model was exported: with `pick`, that point's own.

    Data or a space that the run was given as a Python object must be given again.
    """
    shipped = given = _opened(run)
    if pick is not None:
        with showing_progress(progress) as listener:
            shipped = exporting.finish_point(
                Job(listener),
                given,
                pick,
                overwrite,
                data=data,
                space=space,
                device=device and str(device),
                time=time,
                epochs=epochs,
            )
    if int8 or shipped is given:
        team().first(lambda: exporting.export_forms(shipped, int8, data))
    return shipped


def verify_run(
    run: Place | Run,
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
) -> dict[str, Any]:
    """As `netcarve verify`. It returns what verify.json holds. Python objects of the run must be given again."""

    def show(lines: list[str]) -> None:
        for line in lines if progress else ():
            Lines().write(line)

    def work() -> dict[str, Any]:
        found = verifying.verify(
            _opened(run),
            time=time,
            epochs=epochs,
            networks=networks,
            seed=seed,
            data=data,
            device=device,
            objects={"space": space, "method": method, "searcher": searcher},
            listener=lambda event: show(checks.trial(event)),
        )
        show(checks.verified(found))
        return found

    return team().first(work)


def report_run(run: Place | Run) -> Path:
    """Write report.html, also for a run that is still going, and return its path."""
    (folder := RunFolder(run.path if isinstance(run, Run) else run)).require_started()
    return write_report(folder)
