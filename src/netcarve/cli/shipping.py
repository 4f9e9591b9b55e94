"""The commands that ship a run's model and check its search."""

from typing import Annotated

from typer import Option

import netcarve
from netcarve.cli import options as o
from netcarve.cli.running import long_command
from netcarve.display.text import show, show_json
from netcarve.errors import InputError


def export(
    run: o.RunPath,
    pick: Annotated[str | None, Option(metavar="ID", help="Finish this point of the front, into RUN/picks/ID.")] = None,
    onnx: Annotated[bool, Option("--onnx", help="Write model.onnx and predict.py. This is the default.")] = False,
    int8: Annotated[bool, Option("--int8", help="Also write model.int8.onnx or, for litert, quantise it.")] = False,
    data: o.MovedData = None,
    time: Annotated[str | None, Option(metavar="10m", help="For --pick. By default, what the winner had.")] = None,
    epochs: o.Epochs = None,
    device: Annotated[str | None, Option(metavar="NAME", help="For --pick. By default, the run's.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Finish that point anew.")] = False,
    format: Annotated[
        str | None, Option(metavar="NAME", help="onnx (the default), litert, c, web, torch or FILE.py:CLASS.")
    ] = None,
) -> None:
    """Export a run's model, or another point of its front, for servers, phones, browsers or microcontrollers."""
    if pick is None and (time is not None or epochs is not None or overwrite):
        raise InputError(
            "--time, --epochs and --overwrite are for finishing another point. Add --pick, or leave them out."
        )
    if onnx and format not in (None, "onnx"):
        raise InputError("Give --onnx or --format, not both.")
    with long_command():
        netcarve.export_run(
            run,
            pick=pick,
            format="onnx" if onnx else format,
            int8=int8,
            data=data,
            time=time,
            epochs=epochs,
            device=device,
            overwrite=overwrite,
        )


def verify(
    run: o.RunPath,
    time: Annotated[str | None, Option(metavar="5m", help="Wall time for the whole command.")] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Epochs for each network, in place of --time.")] = None,
    networks: Annotated[int | None, Option(metavar="8", help="How many random networks to train.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Decides those networks and their weights.")] = 0,
    data: o.MovedData = None,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Check whether a search beat chance, by training its pick and random networks."""
    with long_command("Interrupted. Repeat the command to carry on after the last network that finished."):
        facts = netcarve.verify_run(
            run, time=time, epochs=epochs, networks=networks, seed=seed, data=data, device=device, progress=not as_json
        )
    if as_json:
        show_json(facts)


def report(run: o.RunPath) -> None:
    """Write a run's report.html, also while the run is going."""
    show([f"Wrote {netcarve.report_run(run)}"])


def profile(
    out: Annotated[str, Option(metavar="DIR", help="The kit's folder.")] = "latency-kit",
    here: Annotated[bool, Option("--here", help="Measure this machine anew, in place of writing a kit.")] = False,
    runtime: o.LatencyRuntime = None,
    latency_threads: o.LatencyThreads = None,
) -> None:
    """Write a kit that measures latency on another device, for --latency-table."""
    netcarve.profile(out, here=here, runtime=runtime, latency_threads=latency_threads)
