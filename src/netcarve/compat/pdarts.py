"""From the flags of the P-DARTS scripts, train_search.py and train_cifar.py, to a request."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace as Flags
from typing import Any

from netcarve.errors import InputError
from netcarve.job.request import Request, make_request
from netcarve.methods.darts.pdarts import PDarts

_STAGES = 3
_FOLDERS = {10: ("cifar-10-batches-py", "cifar-10-batches-bin"), 100: ("cifar-100-python", "cifar-100-binary")}


def search_request(flags: Flags) -> Request:
    departures, published = [], PDarts.defaults
    warmup = flags.warmup_epochs
    if warmup is None:
        usual = published["warmup"]
        warmup = usual if flags.epochs > usual else flags.epochs * usual // published["periods"]
    if warmup != published["warmup"]:
        departures.append(f"the weights alone train for {warmup} epochs of each stage, not {published['warmup']}")
    if not flags.dropout_rate:
        departures.append("without --dropout_rate their script has no skip dropout; this run has that of their README")
    elif len(flags.dropout_rate) != _STAGES:
        raise InputError(
            f"--dropout_rate is given {len(flags.dropout_rate)} times. Give it once for each of three stages."
        )
    _require(0 < flags.train_portion < 1, "--train_portion must lie between 0 and 1")
    options = {
        "share": 1,
        "portion": 1,
        "train_portion": flags.train_portion,
        "warmup": warmup,
        "max_skips": flags.max_skips,
        "final_rate": flags.learning_rate_min,
        "arch_rate": flags.arch_learning_rate,
        "arch_decay": flags.arch_weight_decay,
        "arch_clip": flags.grad_clip,
        "add_layers": _offsets(flags.add_layers, "--add_layers", published["add_layers"]),
        "add_channels": _offsets(flags.add_width, "--add_width", published["add_channels"]),
        "skip_dropout": flags.dropout_rate or published["skip_dropout"],
    }
    return _request(flags, options, departures, method="pdarts")


def train_request(flags: Flags) -> Request:
    _require(0 <= flags.drop_path_prob < 1, "--drop_path_prob must be from 0 to below 1")
    options = {
        "auxiliary": flags.auxiliary,
        "auxiliary_weight": flags.auxiliary_weight,
        "drop_path": flags.drop_path_prob,
    }
    return _request(flags, options | {"train_portion": 1}, [], arch=flags.arch, space="darts")


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise InputError(f"{rule}.")


def _offsets(given: Sequence[int] | None, flag: str, default: Sequence[int]) -> Sequence[int]:
    if given and len(given) not in (_STAGES - 1, _STAGES):
        raise InputError(
            f"{flag} is given {len(given)} time{'s' * (len(given) > 1)}. Give it twice, for stages 2 and 3, as in "
            f"{flag} 6 {flag} 12."
        )
    return [0, *given][-_STAGES:] if given else default


def _request(flags: Flags, options: dict[str, Any], departures: list[str], **what: Any) -> Request:
    _require(flags.batch_size >= 2, "--batch_size must be at least 2, for batch norm")
    _require(flags.report_freq >= 1, "--report_freq must be at least 1")
    _require(flags.precision in ("fp32", "bf16"), "--precision must be fp32 or bf16")
    _require(flags.arch != "default" if "arch" in what else True, "--arch must be a genotype, such as PDARTS")
    classes = 100 if flags.cifar100 else 10
    if flags.precision != "fp32":
        departures.append(f"it trains in {flags.precision}, not fp32")
    options |= {
        "periods": flags.epochs,
        "batch_size": flags.batch_size,
        "report_every": int(min(flags.report_freq, 1e9)),
        "rate": flags.learning_rate,
        "momentum": flags.momentum,
        "weight_decay": flags.weight_decay,
        "clip": flags.grad_clip,
        "cutout": flags.cutout_length * flags.cutout,
        "precision": flags.precision,
        "channels": flags.init_channels,
        "layers": flags.layers,
        "classes": classes,
        "departures": departures,
    }
    machine = {"seed": flags.seed, "device": flags.device, "devices": flags.devices, "memory": flags.memory}
    return make_request(
        _data(flags.tmp_data_dir, classes), options=options, epochs=flags.epochs, paper=True, **machine, **what
    )


def _data(folder: str, classes: int) -> str:
    root = Path(folder).expanduser()
    if inside := next((root / name for name in _FOLDERS[classes] if os.path.isdir(root / name)), None):
        return str(inside)
    packed = os.path.isdir(root) and all(name.startswith("cifar") for name in os.listdir(root))
    if folder != "demo" and (packed or not os.path.exists(root)):
        raise InputError(
            f"There is no {_FOLDERS[classes][0]} in {folder}. Unpack cifar-{classes}-python.tar.gz there, from "
            "https://www.cs.toronto.edu/~kriz/cifar.html, or give its place with --tmp_data_dir."
        )
    return folder


def run_folder(flags: Flags, kind: str) -> str:
    """The scripts join --save to the folder's name with nothing between. A folder that exists is entered."""
    if flags.out is not None:
        return flags.out
    if flags.resume:
        raise InputError(
            "--resume auto needs --out, since each run under --save has a new name. Or use `netcarve resume`."
        )
    name = f"{kind}-{flags.note}-{time.strftime('%Y%m%d-%H%M%S')}"
    return os.path.join(flags.save, name) if os.path.isdir(os.path.expanduser(flags.save)) else flags.save + name
