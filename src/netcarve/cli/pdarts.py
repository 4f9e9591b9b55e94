"""`netcarve pdarts search` and `train`, with the flags and defaults of the authors' scripts."""

from types import SimpleNamespace
from typing import Annotated, Any

import typer

from netcarve.cli import options as o
from netcarve.cli.running import started_job

app = typer.Typer(
    help="P-DARTS with its authors' flags, protocol and log.", no_args_is_help=True, rich_markup_mode=None
)


def _flag(name: str, help: str) -> Any:
    return typer.Option(f"--{name}", help=help)


DataDir = Annotated[str, _flag("tmp_data_dir", "The folder that holds cifar-10-batches-py, or any DATA.")]
Hundred = Annotated[bool, _flag("cifar100", "Use CIFAR-100.")]
Save = Annotated[str, _flag("save", "What the run folder's name begins with.")]
Note = Annotated[str, _flag("note", "A word for the run folder's name.")]
Batch = Annotated[int, _flag("batch_size", "Pictures to a step.")]
Rate = Annotated[float, _flag("learning_rate", "At the start of the cosine.")]
Momentum = Annotated[float, _flag("momentum", "Of SGD.")]
Decay = Annotated[float, _flag("weight_decay", "Of SGD.")]
Clip = Annotated[float, _flag("grad_clip", "The largest norm of a gradient.")]
Report = Annotated[float, _flag("report_freq", "Steps between lines of the log.")]
Channels = Annotated[int, _flag("init_channels", "Of the first cell.")]
Cutout = Annotated[bool, _flag("cutout", "Blank a square in every picture.")]
CutoutLength = Annotated[int, _flag("cutout_length", "The side of that square.")]
Workers = Annotated[int, _flag("workers", "Has no effect: batches are made whole, from memory.")]
Precision = Annotated[str, _flag("precision", "fp32, as the authors, or bf16.")]
Out = Annotated[str | None, _flag("out", "The run folder, in place of --save and --note.")]


def _run(kind: str, given: dict[str, Any]) -> None:
    flags = SimpleNamespace(**given)
    with started_job(False) as job:
        from netcarve.compat import pdarts
        from netcarve.engine.processes import team

        request = team().own(lambda: (pdarts.search_request if kind == "search" else pdarts.train_request)(flags))
        job.start(request, pdarts.run_folder(flags, kind), flags.resume, flags.overwrite)


@app.command()
def search(
    tmp_data_dir: DataDir = "/tmp/cache/",
    cifar100: Hundred = False,
    save: Save = "/tmp/checkpoints/",
    note: Note = "try",
    epochs: Annotated[int, _flag("epochs", "Of each stage.")] = 25,
    batch_size: Batch = 96,
    layers: Annotated[int, _flag("layers", "Cells in the first stage.")] = 5,
    init_channels: Channels = 16,
    add_layers: Annotated[list[int] | None, _flag("add_layers", "Twice, for stages 2 and 3.  [default: 6, 12]")] = None,
    add_width: Annotated[list[int] | None, _flag("add_width", "Twice, for stages 2 and 3.  [default: 0, 0]")] = None,
    dropout_rate: Annotated[
        list[float] | None, _flag("dropout_rate", "After skips; once for each stage.  [default: 0.1, 0.4, 0.7]")
    ] = None,
    train_portion: Annotated[float, _flag("train_portion", "The share of the pictures that trains the weights.")] = 0.5,
    learning_rate: Rate = 0.025,
    learning_rate_min: Annotated[float, _flag("learning_rate_min", "At the end of the cosine.")] = 0.0,
    momentum: Momentum = 0.9,
    weight_decay: Decay = 3e-4,
    arch_learning_rate: Annotated[float, _flag("arch_learning_rate", "Of Adam.")] = 6e-4,
    arch_weight_decay: Annotated[float, _flag("arch_weight_decay", "Of Adam.")] = 1e-3,
    grad_clip: Clip = 5.0,
    cutout: Cutout = False,
    cutout_length: CutoutLength = 16,
    drop_path_prob: Annotated[float, _flag("drop_path_prob", "Has no effect on a search, as in the script.")] = 0.3,
    report_freq: Report = 50,
    workers: Workers = 2,
    seed: o.Seed = 2,
    warmup_epochs: Annotated[
        int | None, _flag("warmup_epochs", "Epochs of weights alone.  [default: 10, or 40% of up to 10 epochs]")
    ] = None,
    max_skips: Annotated[int, _flag("max_skips", "The most skips in the normal cell.")] = 2,
    precision: Precision = "fp32",
    device: o.Device = "auto",
    devices: o.Devices = None,
    memory: o.Memory = None,
    out: Out = None,
    resume: o.Resume = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Search for a cell, as train_search.py does. It ends with the genotype."""
    _run("search", locals())


@app.command()
def train(
    arch: Annotated[str, _flag("arch", "A published name, a genotype or its file, or a search's folder.")] = "PDARTS",
    tmp_data_dir: DataDir = "/tmp/cache/",
    cifar100: Hundred = False,
    save: Save = "/tmp/checkpoints/",
    note: Note = "try",
    epochs: Annotated[int, _flag("epochs", "Passes over all the training pictures.")] = 600,
    batch_size: Batch = 128,
    layers: Annotated[int, _flag("layers", "Cells.")] = 20,
    init_channels: Channels = 36,
    auxiliary: Annotated[bool, _flag("auxiliary", "Train with an auxiliary head.")] = False,
    auxiliary_weight: Annotated[float, _flag("auxiliary_weight", "Of that head's loss.")] = 0.4,
    drop_path_prob: Annotated[float, _flag("drop_path_prob", "Drop-path, as it would be after the last epoch.")] = 0.3,
    learning_rate: Rate = 0.025,
    momentum: Momentum = 0.9,
    weight_decay: Decay = 3e-4,
    grad_clip: Clip = 5.0,
    cutout: Cutout = False,
    cutout_length: CutoutLength = 16,
    report_freq: Report = 50,
    workers: Workers = 4,
    seed: o.Seed = 0,
    precision: Precision = "fp32",
    device: o.Device = "auto",
    devices: o.Devices = None,
    memory: o.Memory = None,
    out: Out = None,
    resume: o.Resume = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Train a genotype's network, as train_cifar.py does, and export it."""
    _run("eval", locals())
