"""netcarve export: more of what a finished run has to ship."""

from typing import Any

import torch

from netcarve import storage
from netcarve.engine import processes, single_process
from netcarve.job import resources, shipping
from netcarve.job.commands.report import write_report
from netcarve.job.folder import RunFolder
from netcarve.job.reopening import own_data
from netcarve.job.request import live_objects
from netcarve.job.run import Run
from netcarve.job.runner import Job
from netcarve.job.settings import Settings
from netcarve.storage.schemas import MODEL

_SECONDS = 0.3  # of a measurement of latency


def finish_point(job: Job, run: Run, pick: Any, overwrite: bool = False, **given: Any) -> Run:
    """A run of its own, in the folder picks/ID. Repeating the call carries it on."""
    folder = RunFolder(run.path)
    point = shipping.point_of(run.result, pick, folder)
    if point["picked"] and run.result["trained"] and not (given["time"] or given["epochs"]):
        return run
    own = RunFolder(folder.picks / str(int(point["id"])))
    if processes.team().first(lambda: own.started) and not (overwrite or given["time"] or given["epochs"]):
        finished = job.resume(own, given["device"], None, given["data"], live_objects(space=given["space"]))
    else:
        finished = job.start(
            shipping.request_for(point, folder, **given), own.path, None if overwrite else "auto", overwrite
        )
    processes.team().first(lambda: write_report(folder))
    return finished


def export_forms(run: Run, int8: bool, data: Any = None) -> dict[str, Any]:
    """Writes model.onnx and perhaps its int8 form. Gives what model.json then holds."""
    model, folder = run.model, RunFolder(run.path)
    settings, runtime = Settings.load(folder.settings), resources.choose_runtime("cpu", True)
    threads = settings.request.deployment.threads
    with folder.locked(), single_process(), runtime.applied():
        pictures = own_data(folder, settings, data, runtime) if int8 else None
        examples = torch.rand(2, *settings.data.input_shape, generator=torch.Generator().manual_seed(0))
        shipping.ship_onnx(folder, model, examples, threads, _SECONDS)
        if pictures:
            shipping.ship_int8(folder, model, pictures, threads)
        write_report(folder)
    return storage.read(folder.model / "model.json", MODEL)
