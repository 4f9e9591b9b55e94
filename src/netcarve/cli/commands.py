"""The commands. Each parses its flags, calls the Python API and prints. `netcarve` imports PyTorch on first use."""

import json
import os
import sys
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option, Typer

import netcarve
from netcarve.cli import deciding, pdarts, shipping
from netcarve.cli import options as o
from netcarve.cli.bench import bench
from netcarve.cli.running import long_command
from netcarve.display import answers
from netcarve.display.text import show, show_json, warning_lines
from netcarve.errors import InputError, NetcarveError, UnreadablePictures
from netcarve.flags import SEARCH_FLAGS, TRAIN_FLAGS
from netcarve.safe_text import printable

app = Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


@app.callback(invoke_without_command=True)
def root(context: Context, version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Find, train and export the best image network for your data and your latency or size limit.

    Try: netcarve search demo
    """
    if context.invoked_subcommand is None:
        print(f"netcarve {netcarve.__version__}" if version else context.get_help())


@app.command()
@o.takes_options(SEARCH_FLAGS)
def search(data: o.Data, **flags: Any) -> None:
    """Find the best network within a limit, train it and export it."""
    flags["options"] = o.parse_options(flags["options"])
    with long_command():
        netcarve.search(data, **flags)


@app.command()
@o.takes_options(TRAIN_FLAGS)
def train(
    data: o.Data,
    arch: Annotated[
        str,
        Option(metavar="FILE|NAME", help="A file, a run folder, a genotype, PDARTS, SPOS, capsnet... or 'default'."),
    ],
    **flags: Any,
) -> None:
    """Train one given network and export it."""
    flags["options"] = o.parse_options(flags["options"])
    with long_command():
        netcarve.train(data, arch, **flags)


@app.command()
def resume(
    run: o.RunPath,
    data: o.MovedData = None,
    device: Annotated[str | None, Option(metavar="NAME", help="By default, as the run began.")] = None,
    devices: o.Devices = None,
    memory: o.Memory = None,
    audit: o.Audit = False,
) -> None:
    """Carry on an interrupted run."""
    with long_command():
        netcarve.resume(run, data=data, device=device, devices=devices, memory=memory, audit=audit)


@app.command()
def evaluate(
    run: o.RunPath,
    data: o.Data,
    split: Annotated[
        str | None, Option(metavar="NAME", help="train, validation, test or all. By default test, if any.")
    ] = None,
    label: o.Label = None,
    class_depth: o.ClassDepth = None,
    keep_masks: o.KeepMasks = False,
    near_duplicates: o.NearDuplicates = None,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Measure a run's model on labelled data."""
    facts = netcarve.evaluate(
        run,
        data,
        split=split,
        device=device,
        label=label,
        class_depth=class_depth,
        keep_masks=keep_masks,
        near_duplicates=near_duplicates,
    )
    show(warning_lines(facts["warnings"]), sys.stderr)
    show([json.dumps(facts)] if as_json else answers.evaluation(facts))


@app.command()
def predict(
    run: o.RunPath,
    files: Annotated[list[str], Argument(metavar="FILES...", help="Pictures, or folders of them.")],
    device: o.Device = "auto",
    as_json: o.Json = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    top: Annotated[int | None, Option(metavar="K", help="Give the K likeliest classes.")] = None,
    explain: Annotated[str | None, Option(metavar="DIR", help="Draw there where the model looks.")] = None,
) -> None:
    """Give each picture its class, its tags or its numbers."""
    if as_json and as_csv:
        raise InputError("Give --json or --csv, not both.")
    show_rows = answers.show_csv if as_csv else answers.show_predictions
    if as_json:
        show_rows = show_json
    try:
        show_rows(netcarve.predict(run, files, device=device, top=top, explain=explain, progress=True))
    except UnreadablePictures as error:
        show_rows(error.rows)
        raise


@app.command()
def inspect(
    target: Annotated[str, Argument(metavar="DATA|RUN|ARCH", help="Data, a run folder, or what --arch takes.")],
    group: o.Group = None,
    label: o.Label = None,
    class_depth: o.ClassDepth = None,
    keep_masks: o.KeepMasks = False,
    pixel_range: o.PixelRange = None,
    near_duplicates: o.NearDuplicates = None,
    split_seed: o.SplitSeed = None,
    model: Annotated[str | None, Option(metavar="NAME", help="With DATA: show what can be cut from it.")] = None,
    weights: o.Weights = None,
    image_size: o.ImageSize = None,
    task: Annotated[str | None, Option(metavar="NAME", help="With DATA: classes, multilabel or regression.")] = None,
    suspects: Annotated[bool, Option("--suspects", help="With RUN: list the labels that are likely wrong.")] = False,
    data: o.MovedData = None,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Show what netcarve sees in data, a trained network, a run or an architecture."""
    from netcarve.display import decisions, summaries  # they import PyTorch

    if suspects:
        with long_command(deciding.IF_INTERRUPTED):
            facts = netcarve.inspect(target, suspects=True, data=data, device=device)
        show(json.dumps(facts, indent=2).splitlines() if as_json else decisions.suspects(facts))
        return
    facts = netcarve.inspect(
        target,
        group=group,
        model=model,
        weights=weights,
        image_size=image_size,
        label=label,
        class_depth=class_depth,
        keep_masks=keep_masks,
        pixel_range=pixel_range,
        near_duplicates=near_duplicates,
        split_seed=split_seed,
        task=task,
        data=data,
    )
    if as_json:
        show_json(facts)
    else:
        show(summaries.inspection(facts, target))


@app.command()
def doctor(
    check: Annotated[bool, Option("--check", help="Prove a device, and write a report. It takes minutes.")] = False,
    device: o.Device = "auto",
    out: Annotated[str, Option(metavar="FILE", help="The report of --check.")] = "netcarve-check.json",
    quick: Annotated[bool, Option("--quick", help="With --check: only one or two checks of each kind.")] = False,
    as_json: o.Json = False,
) -> None:
    """Check this machine's devices, driver and kernels."""
    facts = netcarve.doctor(check=check, device=device, out=out, quick=quick, progress=not as_json)
    if as_json:
        show_json(facts)
    else:
        show(answers.check_summary(facts, out) if check else answers.machine(facts))
    if check and not facts["passed"]:
        raise Exit(1)


app.command()(deciding.calibrate)
app.command()(deciding.update)
app.command()(deciding.compare)
for command in (shipping.export, shipping.verify, shipping.report, shipping.profile, bench):
    app.command()(command)
app.add_typer(pdarts.app, name="pdarts")


def run_command() -> None:
    """Run the command that `sys.argv` names. An error that is meant for the user is one line and exit code 2."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="netcarve")
    except NetcarveError as error:
        print(f"netcarve: {printable(error)}", file=sys.stderr)
        sys.exit(2)
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # the reader has gone; keep Python from complaining as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
