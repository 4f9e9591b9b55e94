"""The command line that repeats a run, from its stored request."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from netcarve import shell
from netcarve.flags import SEARCH_FLAGS
from netcarve.models.catalogue import NAMED
from netcarve.own_code import IN_PYTHON
from netcarve.paper_flags import PAPER_SEARCH_FLAGS, PAPER_TRAIN_FLAGS, options_set_by
from netcarve.report.record import Json, Record, as_argument

_MAY_BE_OBJECTS = ("data", "space", "method", "searcher", "task", "model")


class Repeat(NamedTuple):
    command: str
    remarks: list[str]


def repeat(record: Record) -> Repeat:
    """Return the command that asks for the same run, with remarks on what it cannot repeat."""
    request = record.settings["request"]
    if request.get("parent") is not None:
        words = ["netcarve", "export", as_argument(request["parent"]), "--pick", str(request["pick"])]
        return Repeat(shell.join(words), [])
    in_python = [what for what in _MAY_BE_OBJECTS if str(request.get(what)).startswith(IN_PYTHON)]
    request = request | {what: what.upper() for what in in_python}
    if request.get("updates"):
        flags = {name: request.get(name) for name in ("time", "epochs", "label", "device", "memory")}
        words = ["netcarve", "update", as_argument(request["updates"]), request["data"], *_flag_words(flags)]
        return Repeat(shell.join(words), list(_remarks(record, in_python)))
    verb = "search" if request["arch"] is None else "train"
    if request.get("paper"):
        words = ["netcarve", "pdarts", verb, *_paper_words(request)]
    else:
        words = ["netcarve", verb, request["data"], *_flag_words(request | _method_flags(request))]
        words += _option_words(request.get("options", {}))
    if verb == "train":
        words += ["--arch", _architecture(record)]
    return Repeat(shell.join(words), list(_remarks(record, in_python)))


def _words(spelling: str, value: Any) -> list[str]:
    if value is None or value is False:
        return []
    return [spelling] if value is True else [spelling, str(value)]


def _flag_words(values: Json) -> Iterator[str]:
    for name, flag in SEARCH_FLAGS.items():
        value = values.get(name)
        if flag.negation and value is False:
            yield flag.negation
        elif name != "options" and value not in (None, flag.default, flag.implied):
            yield from _words(flag.spelling, value if isinstance(value, bool) else flag.format(value))


def _method_flags(request: Json) -> Json:
    """Leave out a method and a space that netcarve chose: naming them would change what --pretrained auto does."""
    method = request.get("method", "carve")
    space = request.get("space", "elastic")
    if method == "auto":
        return {"method": None, "space": None, **{name: request[name] or "none" for name in ("pretrained", "teacher")}}
    if request.get("pretrained") is not None or request.get("model") is not None:
        named_space = space if space == "resnet" else None
        is_implied = method in ("carve", "train") or request.get("model") is not None or space == "resnet"
        return {"method": None if is_implied else method, "space": named_space}
    flags: Json = {}
    if method in ("carve", "train"):
        flags = {"method": None if method == "train" else method, "space": None if space == "elastic" else space}
    if space == "resnet":
        flags["pretrained"] = "none"
    return flags


def _option_words(options: Json) -> Iterator[str]:
    for name, value in options.items():
        text = ",".join(item if isinstance(item, str) else json.dumps(item) for item in _as_list(value))
        if isinstance(value, list) and len(value) < 2:
            text += ","  # the comma makes it a list
        yield from ("--set", f"{name}={text}")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _paper_words(request: Json) -> Iterator[str]:
    options = request["options"]
    flags = PAPER_SEARCH_FLAGS if request["arch"] is None else PAPER_TRAIN_FLAGS
    values = {
        "tmp_data_dir": request["data"],
        "cifar100": options["classes"] == 100,
        "seed": request["seed"],
        "cutout": bool(options["cutout"]),
        "cutout_length": options["cutout"] or None,
        **{name: options[option] for name, option in options_set_by(flags).items()},
    }
    for name, value in values.items():
        for item in _as_list(value):
            yield from _words(flags[name].spelling, item)
    yield from _flag_words({name: request.get(name) for name in ("device", "devices", "memory")})


def _architecture(record: Record) -> str:
    """Return what --arch should be: a name if the architecture has one, and else the run folder."""
    arch = record.settings["request"]["arch"]
    if isinstance(arch, str):
        return arch
    names = (name for name, values in NAMED.items() if json.loads(json.dumps(dict(values))) == arch)
    return next(names, as_argument(record.path))


def _remarks(record: Record, in_python: list[str]) -> Iterator[str]:
    request = record.settings["request"]
    for what in in_python:
        yield f"The {what} was given from Python. Put its file in place of {what.upper()}, or repeat that call."
    if request["arch"] is not None and not record.result and _architecture(record) == as_argument(record.path):
        yield "The run folder holds the architecture once the run has finished."
    if request["epochs"] is None:
        yield "This run went by the clock, so a repeat will differ a little. Runs with --epochs repeat bit for bit."
