"""The functions that start a run or carry one on."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from netcarve.api.run import Run, open_run, path_of
from netcarve.display.progress import showing_progress
from netcarve.engine.processes import team
from netcarve.flags import (
    SEARCH_FLAGS,
    TRAIN_FLAGS,
    AnyPath,
    SearchFlags,
    TrainFlags,
    optional_device,
    takes,
    with_defaults,
)
from netcarve.job.folder import RunFolder
from netcarve.job.request import Request, live_objects, make_budget, make_request
from netcarve.job.runner import Job
from netcarve.job.updating import require_other_folder, update_request

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The `time.monotonic()` from which a time budget counts. The command line sets it, so that --time covers the imports.
clock_start: ContextVar[float | None] = ContextVar("clock_start", default=None)


@takes(SEARCH_FLAGS)
def search(data: Any, **flags: "Unpack[SearchFlags]") -> Run:
    """Find the best network for `data` within the limits, train it, export it, and return the finished run.

    The keywords are the flags of `netcarve search`, and `options` is a dict in place of its --set. `space` may also be
    a module with choices in it or a factory of one, `model` a trained module or its factory, and
    `method`, `searcher` and `task` may be classes. An amount is
    text ("10m", "15M", "4GB") or a number (seconds, a count, bytes, or milliseconds for a latency).

    Bad input raises `netcarve.InputError`. An interruption saves the run and raises `KeyboardInterrupt`.

    Args:
        data: A path, a name such as "demo", (pictures, labels), a Dataset, or a dict from "train", "validation" and
            "test" to either of the last two.
    """
    return _start(data, None, with_defaults(flags, SEARCH_FLAGS))


@takes(TRAIN_FLAGS)
def train(data: Any, arch: AnyPath | Mapping[str, Any] | tuple, **flags: "Unpack[TrainFlags]") -> Run:
    """Train one given network, export it, and return the finished run. The keywords are as in `search`.

    Args:
        data: Anything that `search` takes.
        arch: An `Architecture`, its file, a run folder, a genotype, a published name such as "PDARTS", or "default"
            for a sound network scaled to the limits.
    """
    return _start(data, arch, with_defaults(flags, TRAIN_FLAGS))


def _start(data: Any, arch: Any, flags: dict[str, Any]) -> Run:
    job_flags = {name: flags[name] for name in ("out", "resume", "overwrite", "progress", "audit")}
    return start_job(lambda: make_request(data, arch, **flags), **job_flags)


def start_job(
    request: Callable[[], Request],
    out: AnyPath | None,
    resume: str | None,
    overwrite: bool,
    progress: bool,
    audit: bool = False,
) -> Run:
    """Carry out the request that `request()` makes. If that fails in one process, it fails in all."""
    with showing_progress(progress) as listener:
        job = Job(listener, audit, clock_start.get())
        finished = job.start(team().own(request), out, resume, overwrite)
    return Run(finished.path, finished.result)


def update(
    run: AnyPath | Run,
    data: Any,
    *,
    out: AnyPath | None = None,
    time: str | float | None = None,
    epochs: int | None = None,
    label: str | int | None = None,
    device: Any = None,
    memory: str | int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    space: Any = None,
    task: type | None = None,
    model: Any = None,
) -> Run:
    """Train a finished run's model on, with more pictures, corrected labels or new classes, and return the new run.

    The network and its limits stay. Old classes keep their indices, and old test pictures stay out of training.

    Args:
        run: A `Run` or its folder. It is not changed.
        data: All the pictures, old and new, as anything that `search` takes.
        out: The new run's folder. By default a new one in runs/.
        time: Wall time for the whole command. By default a quarter of the first run's.
        epochs: Epochs in place of `time`.
        label: The table's column of labels, if that is not the run's.
        device: Where to train. By default, as the run did.
        memory: The most memory to use. By default, the run's own limit.
        overwrite: Replace a run that is in `out`.
        progress: Show the progress and the summary.
        space: The run's space again, if that was a Python object.
        task: The run's task again, if that was a class.
        model: The run's model again, if that was a Python object.
    """

    def request() -> Request:
        earlier = open_run(run)
        given = {"label": label, "device": device, "memory": memory}
        flags = {name: SEARCH_FLAGS[name].stored(value) for name, value in given.items() if value is not None}
        objects = live_objects(space=space, task=task, model=model)
        asked = update_request(earlier, data, make_budget(time, epochs), objects, **flags)
        require_other_folder(earlier, asked, out, overwrite)
        return asked

    return start_job(request, out, None, overwrite, progress)


def resume(
    run: AnyPath | Run,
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
    model: Any = None,
) -> Run:
    """Carry on an interrupted run, and return it when it has finished.

    Args:
        run: The run folder.
        data: The data's new place if it has moved, or the data again if it was a Python object.
        space: The run's space again, if that was a Python object.
        method: The run's method again, if that was a class.
        searcher: The run's searcher again, if that was a class.
        device: Where to train. By default, where the run began.
        devices: How many processes to start. By default, as many as the run began with.
        memory: The most memory to use. By default, the run's own limit.
        audit: List a few steps' operations, device copies and waits.
        progress: Show the progress and the summary.
        task: The run's task again, if that was a class.
        model: The run's model again, if that was a Python object.
    """
    objects = live_objects(space=space, method=method, searcher=searcher, task=task, model=model)
    with showing_progress(progress) as listener:
        job = Job(listener, audit, clock_start.get())
        finished = job.resume(RunFolder(path_of(run)), optional_device(device), memory, data, objects, devices)
    return Run(finished.path, finished.result)
