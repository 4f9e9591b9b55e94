"""The commands that ship a run's model and check its search."""

import json
from pathlib import Path
from typing import Annotated

import typer

from netcarve.cli import options as o
from netcarve.cli.running import STARTED, show, started_job
from netcarve.errors import InputError


def export(
    run: o.RunPath,
    pick: Annotated[
        str | None, typer.Option(metavar="ID", help="Finish this point of the front, into RUN/picks/ID.")
    ] = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Write model.onnx and predict.py. This is the default.")] = False,
    int8: Annotated[
        bool, typer.Option("--int8", help="Also write model.int8.onnx, calibrated on the run's data.")
    ] = False,
    data: o.Moved = None,
    time: Annotated[
        str | None, typer.Option(metavar="10m", help="For --pick. By default, what the winner had.")
    ] = None,
    epochs: o.Epochs = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="For --pick. By default, the run's.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Finish that point anew.")] = False,
) -> None:
    """Export a run's model, or another point of its front, as ONNX or int8."""
    if pick is None and (time or epochs is not None or overwrite):
        raise InputError(
            "--time, --epochs and --overwrite are for finishing another point. Add --pick, or leave them out."
        )
    with started_job(False) as job:
        from netcarve.display import checks
        from netcarve.job import exporting
        from netcarve.job.run import Run

        shipped = given = Run(run)
        if pick is not None:
            shipped = exporting.finish_point(
                job, given, pick, overwrite, data=data, space=None, device=device, time=time, epochs=epochs
            )
        if onnx or int8 or shipped is given:
            show(checks.exported(exporting.export_forms(shipped, int8, data), shipped.path / "model", int8))


def verify(
    run: o.RunPath,
    time: Annotated[str | None, typer.Option(metavar="5m", help="Wall time for the whole command.")] = None,
    epochs: Annotated[
        int | None, typer.Option(metavar="N", help="Epochs for each network, in place of --time.")
    ] = None,
    networks: Annotated[int | None, typer.Option(metavar="8", help="How many random networks to train.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides those networks and their weights.")] = 0,
    data: o.Moved = None,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Check whether a search beat chance, by training its pick and random networks."""
    try:
        from netcarve.display import checks
        from netcarve.job import verifying
        from netcarve.job.run import Run

        found = verifying.verify(
            Run(run),
            time=time,
            epochs=epochs,
            networks=networks,
            seed=seed,
            data=data,
            device=device,
            objects={},
            listener=lambda event: show(() if as_json else checks.trial(event)),
            started=STARTED,
        )
    except KeyboardInterrupt:
        typer.echo("Interrupted. Repeat the command to carry on after the last network that finished.", err=True)
        raise typer.Exit(130) from None
    show(json.dumps(found, indent=2).splitlines() if as_json else checks.verified(found))


def report(run: o.RunPath) -> None:
    """Write a run's report.html, also while the run is going."""
    from netcarve.job.commands.report import write_report
    from netcarve.job.folder import RunFolder

    (folder := RunFolder(run)).require_started()
    show([f"Wrote {write_report(folder)}"])


def profile(
    out: Annotated[str, typer.Option(metavar="DIR", help="The kit's folder.")] = "latency-kit",
    here: Annotated[bool, typer.Option("--here", help="Measure this machine anew, in place of writing a kit.")] = False,
    runtime: o.LatencyRuntime = None,
    latency_threads: o.LatencyThreads = None,
) -> None:
    """Write a kit that measures latency on another device, for --latency-table."""
    from netcarve.display.loading import showing_loading
    from netcarve.job.request import make_deployment
    from netcarve.latency import tables

    deployment = make_deployment(runtime, latency_threads, here)
    if deployment.runtime == "torch" and not here:
        raise InputError("A kit measures ONNX Runtime alone. For PyTorch, add --here, or leave --runtime out.")
    with showing_loading() as progress:
        if here:
            _, path = tables.own_table(deployment, lambda done: progress("timing blocks", done), again=True)
            lines = [f"Measured {deployment}. Runs on this machine now use {path}"]
        else:
            tables.write_kit(Path(out).expanduser(), deployment.threads, lambda done: progress("writing blocks", done))
            lines = [
                f"Wrote {out}. Copy it to the device, which needs only ONNX Runtime and NumPy, and run there:",
                "  python measure.py",
                "Bring latency-table.json back, and search with it:",
                "  netcarve search DATA --max-latency 5ms --latency-table latency-table.json",
            ]
    show(lines)
