"""The commands. Each imports what it needs when it runs, so that --help does not wait for PyTorch."""

import csv
import json
import sys
from typing import Annotated, Any

import typer

from netcarve.cli import afterwards, pdarts
from netcarve.cli import options as o
from netcarve.cli.bench import bench
from netcarve.cli.running import show, started_job
from netcarve.display.text import csv_cell
from netcarve.errors import InputError
from netcarve.version import VERSION

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _start(
    out: str | None, resume: str | None, overwrite: bool, audit: bool, options: list[str] | None, **asked: Any
) -> None:
    with started_job(audit) as job:
        from netcarve.engine.processes import team
        from netcarve.job.request import make_request, parse_options

        request = team().own(lambda: make_request(**asked, options=parse_options(options or ())))
        job.start(request, out, resume, overwrite)


@app.callback(invoke_without_command=True)
def netcarve(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Find, train and export the best image network for your data and your latency or size limit.

    Try: netcarve search demo
    """
    if context.invoked_subcommand is None:
        print(f"netcarve {VERSION}" if version else context.get_help())


@app.command()
def search(
    data: o.Data,
    method: o.Method = None,
    space: o.Space = None,
    searcher: o.Searcher = None,
    options: o.Set = None,
    out: o.Out = None,
    time: o.Time = None,
    epochs: o.Epochs = None,
    max_macs: o.MaxMacs = None,
    max_params: o.MaxParams = None,
    max_latency: o.MaxLatency = None,
    runtime: o.LatencyRuntime = None,
    latency_threads: o.LatencyThreads = None,
    latency_table: o.LatencyTable = None,
    image_size: o.ImageSize = None,
    resize: o.Resize = "stretch",
    augment: o.Augment = "auto",
    group: o.Group = None,
    metric: o.Metric = "auto",
    pretrained: o.Pretrained = "auto",
    seed: o.Seed = 0,
    device: o.Device = "auto",
    devices: o.Devices = None,
    memory: o.Memory = None,
    resume: o.Resume = None,
    overwrite: o.Overwrite = False,
    tensorboard: o.TensorBoard = False,
    audit: o.Audit = False,
    task: str = "classes",
) -> None:
    """Find the best network within a limit, train it and export it."""
    _start(**locals())


@app.command()
def train(
    data: o.Data,
    arch: Annotated[
        str,
        typer.Option(
            metavar="FILE|NAME", help="A file, a run folder, a genotype, PDARTS, SPOS, capsnet... or 'default'."
        ),
    ],
    space: o.Space = None,
    options: o.Set = None,
    out: o.Out = None,
    time: o.Time = None,
    epochs: o.Epochs = None,
    max_macs: o.MaxMacs = None,
    max_params: o.MaxParams = None,
    max_latency: o.MaxLatency = None,
    runtime: o.LatencyRuntime = None,
    latency_threads: o.LatencyThreads = None,
    latency_table: o.LatencyTable = None,
    image_size: o.ImageSize = None,
    resize: o.Resize = "stretch",
    augment: o.Augment = "auto",
    group: o.Group = None,
    metric: o.Metric = "auto",
    pretrained: o.Pretrained = "auto",
    seed: o.Seed = 0,
    device: o.Device = "auto",
    devices: o.Devices = None,
    memory: o.Memory = None,
    resume: o.Resume = None,
    overwrite: o.Overwrite = False,
    tensorboard: o.TensorBoard = False,
    audit: o.Audit = False,
    task: str = "classes",
) -> None:
    """Train one given network and export it."""
    _start(**locals())


@app.command()
def resume(
    run: o.RunPath,
    data: o.Moved = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="By default, as the run began.")] = None,
    devices: o.Devices = None,
    memory: o.Memory = None,
    audit: o.Audit = False,
) -> None:
    """Carry on an interrupted run."""
    with started_job(audit) as job:
        from netcarve.job.folder import RunFolder

        job.resume(RunFolder(run), device, memory, data, count=devices)


@app.command()
def evaluate(
    run: o.RunPath,
    data: o.Data,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="train, validation, test or all. By default test, if any.")
    ] = None,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Measure a run's model on labelled data."""
    from netcarve.display import summaries
    from netcarve.display.loading import showing_loading
    from netcarve.job.commands import evaluate as usage
    from netcarve.job.run import Run

    with showing_loading() as progress:
        found = usage.evaluate(Run(run), data, split, device, progress)
    show((f"Warning: {warning}" for warning in found["warnings"]), sys.stderr)
    show([json.dumps(found)] if as_json else summaries.evaluation(found))


@app.command()
def predict(
    run: o.RunPath,
    files: Annotated[list[str], typer.Argument(metavar="FILES...", help="Pictures, or folders of them.")],
    device: o.Device = "auto",
    as_json: o.Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Name the class of each picture."""
    if as_json and as_csv:
        raise InputError("Give --json or --csv, not both.")
    from netcarve.job.commands import evaluate as usage
    from netcarve.job.run import Run

    answers = list(usage.predict(Run(run), files, device))
    rows, errors = ([row for row in answers if "error" not in row], [row["error"] for row in answers if "error" in row])
    if as_json:
        print(json.dumps(rows, indent=2))
    elif as_csv:
        cells = [(csv_cell(row["file"]), csv_cell(row["class"]), row["probability"]) for row in rows]
        csv.writer(sys.stdout, lineterminator="\n").writerows([("file", "class", "probability"), *cells])
    else:
        show(f"{row['file']}: {row['class']} ({row['probability']:.0%})" for row in rows)
    if errors:
        more = f"; and {len(errors) - 10} more" if len(errors) > 10 else ""
        raise InputError(f"{'; '.join(errors[:10])}{more}. Check the path, or convert to JPEG or PNG.")


@app.command()
def inspect(
    target: Annotated[str, typer.Argument(metavar="DATA|RUN|ARCH", help="Data, a run folder, or what --arch takes.")],
    group: o.Group = None,
    as_json: o.Json = False,
) -> None:
    """Show what netcarve sees in data, a run or an architecture."""
    from netcarve.display import summaries
    from netcarve.display.loading import showing_loading
    from netcarve.job.commands import inspect as inspection

    with showing_loading() as progress:
        facts = inspection.inspect(target, group, progress)
    show(json.dumps(facts, indent=2).splitlines() if as_json else summaries.inspected(facts, target))


@app.command()
def doctor(as_json: o.Json = False) -> None:
    """Check this machine's devices, driver and kernels."""
    from netcarve.display import summaries
    from netcarve.job.commands import inspect as inspection

    facts = inspection.examine_machine()
    show(json.dumps(facts, indent=2).splitlines() if as_json else summaries.machine(facts))


for command in (afterwards.export, afterwards.verify, afterwards.report, afterwards.profile, bench):
    app.command()(command)
app.add_typer(pdarts.app, name="pdarts")
