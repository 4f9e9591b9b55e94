"""The flags of the P-DARTS scripts, train_search.py and train_cifar.py, each declared once as in `flags`."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, TypedDict

from netcarve.flags import SEARCH_FLAGS, AnyPath, Flag, flags_of


@dataclass(frozen=True)
class PaperFlag(Flag):
    """A flag of the scripts. `option` is the option of the method or the space that it sets, if any."""

    option: str | None = None

    @property
    def spelling(self) -> str:
        return f"--{self.name}"


def _flag(default: Any, help: str, option: str | None = None) -> PaperFlag:
    return PaperFlag(None, help, default, option=option)


_NO_WORKERS = "Has no effect: batches are made whole, from memory."


class _SharedFlags(TypedDict, total=False):
    tmp_data_dir: Annotated[AnyPath, _flag("/tmp/cache/", "The folder that holds cifar-10-batches-py, or any DATA.")]
    cifar100: Annotated[bool, _flag(False, "Use CIFAR-100.")]
    save: Annotated[AnyPath, _flag("/tmp/checkpoints/", "What the run folder's name begins with.")]
    note: Annotated[str, _flag("try", "A word for the run folder's name.")]
    out: Annotated[AnyPath | None, _flag(None, "The run folder, in place of --save and --note.")]
    resume: Annotated[str | None, SEARCH_FLAGS["resume"]]
    overwrite: Annotated[bool, SEARCH_FLAGS["overwrite"]]
    device: Annotated[Any, SEARCH_FLAGS["device"]]
    devices: Annotated[int | None, SEARCH_FLAGS["devices"]]
    memory: Annotated[str | int | None, SEARCH_FLAGS["memory"]]
    progress: Annotated[bool, SEARCH_FLAGS["progress"]]
    precision: Annotated[str, _flag("fp32", "fp32, as the authors, or bf16.", "precision")]
    report_freq: Annotated[float, _flag(50, "Steps between lines of the log.", "report_every")]
    learning_rate: Annotated[float, _flag(0.025, "At the start of the cosine.", "rate")]
    momentum: Annotated[float, _flag(0.9, "Of SGD.", "momentum")]
    weight_decay: Annotated[float, _flag(3e-4, "Of SGD.", "weight_decay")]
    grad_clip: Annotated[float, _flag(5.0, "The largest norm of a gradient.", "clip")]
    cutout: Annotated[bool, _flag(False, "Blank a square in every picture.")]
    cutout_length: Annotated[int, _flag(16, "The side of that square.")]


class PaperSearchFlags(_SharedFlags, total=False):
    epochs: Annotated[int, _flag(25, "Of each stage.", "periods")]
    batch_size: Annotated[int, _flag(96, "Pictures to a step.", "batch_size")]
    init_channels: Annotated[int, _flag(16, "Of the first cell.", "channels")]
    layers: Annotated[int, _flag(5, "Cells in the first stage.", "layers")]
    add_layers: Annotated[list[int] | None, _flag(None, "Twice, for stages 2 and 3.  [default: 6, 12]", "add_layers")]
    add_width: Annotated[list[int] | None, _flag(None, "Twice, for stages 2 and 3.  [default: 0, 0]", "add_channels")]
    dropout_rate: Annotated[
        list[float] | None, _flag(None, "After skips; once for each stage.  [default: 0.1, 0.4, 0.7]", "skip_dropout")
    ]
    train_portion: Annotated[float, _flag(0.5, "The share of the pictures that trains the weights.", "train_portion")]
    learning_rate_min: Annotated[float, _flag(0.0, "At the end of the cosine.", "final_rate")]
    arch_learning_rate: Annotated[float, _flag(6e-4, "Of Adam.", "arch_rate")]
    arch_weight_decay: Annotated[float, _flag(1e-3, "Of Adam.", "arch_decay")]
    warmup_epochs: Annotated[
        int | None, _flag(None, "Epochs of weights alone.  [default: 10, or 40% of up to 10 epochs]", "warmup")
    ]
    max_skips: Annotated[int, _flag(2, "The most skips in the normal cell.", "max_skips")]
    drop_path_prob: Annotated[float, _flag(0.3, "Has no effect on a search, as in the script.")]
    workers: Annotated[int, _flag(2, _NO_WORKERS)]
    seed: Annotated[int, replace(SEARCH_FLAGS["seed"], default=2)]


class PaperTrainFlags(_SharedFlags, total=False):
    arch: Annotated[Any, _flag("PDARTS", "A published name, a genotype or its file, or a search's folder.")]
    epochs: Annotated[int, _flag(600, "Passes over all the training pictures.", "periods")]
    batch_size: Annotated[int, _flag(128, "Pictures to a step.", "batch_size")]
    init_channels: Annotated[int, _flag(36, "Of the first cell.", "channels")]
    layers: Annotated[int, _flag(20, "Cells.", "layers")]
    auxiliary: Annotated[bool, _flag(False, "Train with an auxiliary head.", "auxiliary")]
    auxiliary_weight: Annotated[float, _flag(0.4, "Of that head's loss.", "auxiliary_weight")]
    drop_path_prob: Annotated[float, _flag(0.3, "Drop-path, as it would be after the last epoch.", "drop_path")]
    workers: Annotated[int, _flag(4, _NO_WORKERS)]
    seed: Annotated[int, SEARCH_FLAGS["seed"]]


PAPER_SEARCH_FLAGS = flags_of(PaperSearchFlags)
PAPER_TRAIN_FLAGS = flags_of(PaperTrainFlags, first=["arch"])


def options_set_by(flags: dict[str, Flag]) -> dict[str, str]:
    """Return the name of the option that each flag sets, for those that set one."""
    return {name: flag.option for name, flag in flags.items() if isinstance(flag, PaperFlag) and flag.option}
