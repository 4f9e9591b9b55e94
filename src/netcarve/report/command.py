"""The command line that repeats a run, from its stored request."""

import json
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from netcarve.models.catalogue import NAMED
from netcarve.own_code import IN_PYTHON
from netcarve.report.record import Json, Record, as_argument

Flag = tuple[str, Any]
_UNSAID = {"resize": "stretch", "seed": 0, "device": "auto", "runtime": "onnxruntime", "latency_threads": 1}
_AS_THEY_ARE = ("epochs", "runtime", "latency_threads", "latency_table", "resize", "group", "metric", "seed")
_PAPER = {  # the scripts' flags, and the options that they set
    **{name: name for name in ("batch_size", "layers", "momentum", "weight_decay", "precision")},
    "init_channels": "channels",
    "learning_rate": "rate",
    "grad_clip": "clip",
    "report_freq": "report_every",
}
_PAPER_SEARCH = {
    **{name: name for name in ("add_layers", "train_portion", "max_skips")},
    "add_width": "add_channels",
    "dropout_rate": "skip_dropout",
    "learning_rate_min": "final_rate",
    "arch_learning_rate": "arch_rate",
    "arch_weight_decay": "arch_decay",
    "warmup_epochs": "warmup",
}
_PAPER_TRAIN = {"auxiliary": "auxiliary", "auxiliary_weight": "auxiliary_weight", "drop_path_prob": "drop_path"}


class Repeat(NamedTuple):
    command: str
    remarks: list[str]


def repeat(record: Record) -> Repeat:
    request = record.settings["request"]
    if request.get("parent") is not None:
        words = ["netcarve", "export", as_argument(request["parent"]), "--pick", str(request["pick"])]
        return Repeat(shlex.join(words), [])
    verb = "search" if request["arch"] is None else "train"
    if request.get("paper"):
        words, flags = ["pdarts", verb], [*_paper(request)]
    else:
        words, flags = [verb, _shown(request["data"], "data")], [*_parts(request), *_limits(request)]
    flags += [("arch", _architecture(record))] if verb == "train" else []
    flags += [(name, _said(request, name)) for name in ("device", "devices")]
    flags += [("memory", _amount(request["memory"], "B")), ("tensorboard", request.get("tensorboard"))]
    return Repeat(shlex.join(["netcarve", *words, *_spelt(flags)]), [*_remarks(record)])


def _spelt(flags: list[Flag]) -> Iterator[str]:
    for name, value in flags:
        if value is not None and value is not False:
            yield f"--{name}"
            if value is not True:
                yield str(value)


def _said(request: Json, name: str) -> Any:
    return None if request.get(name) == _UNSAID.get(name) else request.get(name)


def _shown(reference: Any, what: str) -> Any:
    return what.upper() if str(reference).startswith(IN_PYTHON) else reference


def _amount(count: int | None, unit: str = "") -> str | None:
    """Exact, unlike the three digits of `format_count`."""
    if count is None:
        return None
    size, prefix = next(pair for pair in ((10**9, "G"), (10**6, "M"), (1000, "k"), (1, "")) if count % pair[0] == 0)
    return f"{count // size}{prefix}{unit}"


def _parts(request: Json) -> Iterator[Flag]:
    """Naming a method or a space would keep the data from deciding on pretrained weights."""
    method, space, weights = request.get("method", "carve"), request.get("space", "elastic"), request.get("pretrained")
    if weights is None:
        if method not in ("carve", "train"):
            yield from ((what, _shown(request[what], what)) for what in ("method", "space"))
        elif space != "elastic":
            yield "space", _shown(space, "space")
        yield "searcher", _shown(request.get("searcher"), "searcher")
        if method == "carve" or space == "resnet":
            yield "pretrained", "none"
    elif weights != "auto":
        yield "pretrained", weights
    for name, value in request.get("options", {}).items():
        parts = [part if isinstance(part, str) else json.dumps(part) for part in _listed(value)]
        yield "set", f"{name}={','.join(parts)}" + "," * (isinstance(value, list) and len(value) < 2)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _limits(request: Json) -> Iterator[Flag]:
    yield "time", request["time"] and f"{request['time']:.12g}s"
    yield "max-macs", _amount(request["max_macs"])
    yield "max-params", _amount(request["max_params"])
    yield "max-latency", request.get("max_latency") and f"{request['max_latency']:.12g}ms"
    yield "image-size", request["image_size"] and "x".join(map(str, request["image_size"]))
    yield "augment", None if request["augment"] is None else ",".join(request["augment"]) or "none"
    yield from ((name.replace("_", "-"), _said(request, name)) for name in _AS_THEY_ARE)


def _paper(request: Json) -> Iterator[Flag]:
    options = request["options"]
    yield from (("tmp_data_dir", request["data"]), ("cifar100", options["classes"] == 100))
    yield from (("epochs", request["epochs"]), ("seed", request["seed"]))
    yield from (("cutout", bool(options["cutout"])), ("cutout_length", options["cutout"] or None))
    for flag, option in (_PAPER | (_PAPER_SEARCH if request["arch"] is None else _PAPER_TRAIN)).items():
        yield from ((flag, value) for value in _listed(options[option]))


def _architecture(record: Record) -> str:
    given = record.settings["request"]["arch"]
    if isinstance(given, str):
        return given
    names = (name for name, values in NAMED.items() if json.loads(json.dumps(dict(values))) == given)
    return next(names, as_argument(record.path))


def _remarks(record: Record) -> Iterator[str]:
    request = record.settings["request"]
    for what in ("data", "space", "method", "searcher"):
        if str(request.get(what)).startswith(IN_PYTHON):
            yield f"The {what} was given from Python. Put its file in place of {what.upper()}, or repeat that call."
    if request["arch"] is not None and not record.result and _architecture(record) == as_argument(record.path):
        yield "The run folder holds the architecture once the run has finished."
    if request["epochs"] is None:
        yield "This run went by the clock, so a repeat will differ a little. Runs with --epochs repeat bit for bit."
