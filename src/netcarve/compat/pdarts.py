"""P-DARTS with the flags, protocol and log of its authors' scripts, train_search.py and train_cifar.py."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from netcarve.api import Run
from netcarve.api.jobs import start_job
from netcarve.errors import InputError
from netcarve.flags import AnyPath, Flag, takes, with_defaults
from netcarve.job.folder import SuggestedPath
from netcarve.job.request import Request, make_request
from netcarve.methods.darts.pdarts import PDarts
from netcarve.paper_flags import (
    PAPER_SEARCH_FLAGS,
    PAPER_TRAIN_FLAGS,
    PaperSearchFlags,
    PaperTrainFlags,
    options_set_by,
)
from netcarve.units import counted

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["search", "train"]

_STAGES = 3
_FOLDERS = {10: ("cifar-10-batches-py", "cifar-10-batches-bin"), 100: ("cifar-100-python", "cifar-100-binary")}


@takes(PAPER_SEARCH_FLAGS)
def search(**flags: "Unpack[PaperSearchFlags]") -> Run:
    """Search for a cell, as train_search.py does, and return a run that has a genotype but no model.

    Args:
    """
    args = SimpleNamespace(**with_defaults(flags, PAPER_SEARCH_FLAGS))
    return start_job(
        lambda: _search_request(args), _run_folder(args, "search"), args.resume, args.overwrite, args.progress
    )


@takes(PAPER_TRAIN_FLAGS)
def train(**flags: "Unpack[PaperTrainFlags]") -> Run:
    """Train a genotype's network, as train_cifar.py does, export it, and return the run.

    Args:
    """
    args = SimpleNamespace(**with_defaults(flags, PAPER_TRAIN_FLAGS))
    return start_job(
        lambda: _train_request(args), _run_folder(args, "eval"), args.resume, args.overwrite, args.progress
    )


def _search_request(args: SimpleNamespace) -> Request:
    published = PDarts.defaults
    departures = []
    warmup = args.warmup_epochs
    if warmup is None:
        usual = published["warmup"]
        warmup = usual if args.epochs > usual else args.epochs * usual // published["periods"]
    if warmup != published["warmup"]:
        departures.append(f"the weights alone train for {warmup} epochs of each stage, not {published['warmup']}")
    if not args.dropout_rate:
        departures.append("without --dropout_rate their script has no skip dropout; this run has that of their README")
    elif len(args.dropout_rate) != _STAGES:
        raise InputError(
            f"--dropout_rate is given {len(args.dropout_rate)} times. Give it once for each of three stages."
        )
    _require(0 < args.train_portion < 1, "--train_portion must lie between 0 and 1")
    options = {
        "share": 1,
        "portion": 1,
        "warmup": warmup,
        "arch_clip": args.grad_clip,
        "add_layers": _stage_offsets(args.add_layers, "--add_layers", published["add_layers"]),
        "add_channels": _stage_offsets(args.add_width, "--add_width", published["add_channels"]),
        "skip_dropout": args.dropout_rate or published["skip_dropout"],
    }
    return _request(args, _options(args, PAPER_SEARCH_FLAGS, departures) | options, method="pdarts")


def _train_request(args: SimpleNamespace) -> Request:
    _require(0 <= args.drop_path_prob < 1, "--drop_path_prob must be from 0 to below 1")
    _require(args.arch not in ("default", None), "--arch must be a genotype, such as PDARTS")
    options = _options(args, PAPER_TRAIN_FLAGS, departures=[]) | {"train_portion": 1}
    return _request(args, options, arch=args.arch, space="darts")


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise InputError(f"{rule}.")


def _stage_offsets(offsets: Sequence[int] | None, flag: str, default: Sequence[int]) -> Sequence[int]:
    """Return an offset for each stage. The first may be left out, and is then 0."""
    if not offsets:
        return default
    if len(offsets) not in (_STAGES - 1, _STAGES):
        times = counted(len(offsets), "time")
        raise InputError(f"{flag} is given {times}. Give it twice, for stages 2 and 3, as in {flag} 6 {flag} 12.")
    return [0, *offsets][-_STAGES:]


def _options(args: SimpleNamespace, flags: dict[str, Flag], departures: list[str]) -> dict[str, Any]:
    """Return the options that the flags set. `departures` says where the run differs from the paper's."""
    _require(args.batch_size >= 2, "--batch_size must be at least 2, for batch norm")
    _require(args.report_freq >= 1, "--report_freq must be at least 1")
    _require(args.precision in ("fp32", "bf16"), "--precision must be fp32 or bf16")
    if args.precision != "fp32":
        departures = [*departures, f"it trains in {args.precision}, not fp32"]
    return {option: getattr(args, name) for name, option in options_set_by(flags).items()} | {
        "report_every": int(min(args.report_freq, 1e9)),
        "cutout": args.cutout_length if args.cutout else 0,
        "classes": 100 if args.cifar100 else 10,
        "departures": departures,
    }


def _request(args: SimpleNamespace, options: dict[str, Any], **flags: Any) -> Request:
    flags |= {name: getattr(args, name) for name in ("epochs", "seed", "device", "devices", "memory")}
    return make_request(_find_data(args.tmp_data_dir, options["classes"]), paper=True, options=options, **flags)


def _find_data(folder: AnyPath, classes: int) -> AnyPath:
    root = Path(os.path.expanduser(folder))
    for name in _FOLDERS[classes]:
        if os.path.isdir(root / name):
            return root / name
    still_packed = os.path.isdir(root) and all(name.startswith("cifar") for name in os.listdir(root))
    if folder != "demo" and (still_packed or not os.path.exists(root)):
        raise InputError(
            f"There is no {_FOLDERS[classes][0]} in {folder}. Unpack cifar-{classes}-python.tar.gz there, from "
            "https://www.cs.toronto.edu/~kriz/cifar.html, or give its place with --tmp_data_dir."
        )
    return folder


def _run_folder(args: SimpleNamespace, prefix: str) -> AnyPath:
    """Join --save to a new name with nothing between, as the scripts do, unless --save is a folder."""
    if args.out is not None:
        return args.out
    if args.resume:
        raise InputError(
            "--resume auto needs --out, since each run under --save has a new name. Or use `netcarve resume`."
        )
    name = f"{prefix}-{args.note}-{time.strftime('%Y%m%d-%H%M%S')}"
    is_folder = os.path.isdir(os.path.expanduser(args.save))
    return SuggestedPath(os.path.join(args.save, name) if is_folder else f"{args.save}{name}")
