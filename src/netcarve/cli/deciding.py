"""The commands that turn a model into decisions, carry it on to new data, and compare it with others."""

from typing import Annotated

from typer import Argument, Option

import netcarve
from netcarve.cli import options as o
from netcarve.cli.running import long_command
from netcarve.display.text import show_json

IF_INTERRUPTED = "Interrupted. Repeat the command to carry on after the last model that finished."


def calibrate(
    run: o.RunPath,
    recall: Annotated[list[str] | None, Option(metavar="CLASS=0.95", help="Catch this share of a class.")] = None,
    unknown: Annotated[
        str | None, Option(metavar="0.05", help="Reject unfamiliar pictures, and this share of familiar ones.")
    ] = None,
    confidence: Annotated[str, Option(metavar="0.95", help="How sure it must be of --recall.")] = "95%",
    held_out: Annotated[str | None, Option(metavar="DATA", help="Labelled pictures that the run has not had.")] = None,
    reset: Annotated[bool, Option("--reset", help="Drop the model's earlier rules.")] = False,
    data: o.MovedData = None,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Set a model's thresholds: for a class's recall, and for unknown pictures."""
    with long_command(IF_INTERRUPTED):
        facts = netcarve.calibrate(
            run,
            recall=recall,
            unknown=unknown,
            confidence=confidence,
            held_out=held_out,
            reset=reset,
            data=data,
            device=device,
            progress=not as_json,
        )
    if as_json:
        show_json(facts)


def update(
    run: o.RunPath,
    data: Annotated[str, Argument(metavar="DATA", help="All the pictures, old and new.")],
    out: Annotated[str | None, Option(metavar="DIR", help="The new run's folder. By default one in runs/.")] = None,
    time: Annotated[str | None, Option(metavar="2m", help="By default a quarter of the first run's.")] = None,
    epochs: o.Epochs = None,
    label: o.Label = None,
    device: Annotated[str | None, Option(metavar="NAME", help="By default, the run's.")] = None,
    memory: o.Memory = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a run that is in --out.")] = False,
) -> None:
    """Carry a finished run on to more pictures, corrected labels or new classes."""
    with long_command():
        netcarve.update(
            run, data, out=out, time=time, epochs=epochs, label=label, device=device, memory=memory, overwrite=overwrite
        )


def compare(
    runs: Annotated[list[str], Argument(metavar="RUN RUN...", help="Each later run is tested against the first.")],
    data: Annotated[str | None, Option(metavar="DATA", help="Labelled pictures. By default the last run's.")] = None,
    label: o.Label = None,
    class_depth: o.ClassDepth = None,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Compare runs on the pictures that none of them has had, and say whether a difference is noise."""
    facts = netcarve.compare(
        *runs, data=data, label=label, class_depth=class_depth, device=device, progress=not as_json
    )
    if as_json:
        show_json(facts)
