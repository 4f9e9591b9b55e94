"""What the user asked for, checked before any work is done."""

import json
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from netcarve.data.augmentation import parse_kinds
from netcarve.data.names import listing
from netcarve.data.read_options import RESIZES
from netcarve.data.sources import locate
from netcarve.errors import InputError
from netcarve.job.tensorboard_log import require_tensorboard
from netcarve.latency.measure import RUNTIMES, Deployment
from netcarve.latency.tables import read_table
from netcarve.methods.catalogue import DEFAULT, METHODS, TRANSFER
from netcarve.methods.searchers import SEARCHERS
from netcarve.models.catalogue import SPACES, read_architecture, space_called, space_of
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.own import OwnSpace
from netcarve.models.resnet import weights
from netcarve.models.resnet.space import ResNetSpace
from netcarve.own_code import is_reference, load, reference_to
from netcarve.space import Architecture
from netcarve.tasks.catalogue import DEFAULT_TASK, TASKS
from netcarve.units import parse_bytes, parse_count, parse_milliseconds, parse_seconds, parse_size

METRICS = ("accuracy", "balanced")


@dataclass(frozen=True)
class Request:
    """Plain JSON values throughout. None leaves a choice to netcarve."""

    data: str
    arch: str | dict[str, Any] | None  # None for a search
    time: float | None
    epochs: int | None
    max_macs: int | None
    max_params: int | None
    image_size: list[int] | None
    augment: list[str] | None
    seed: int
    device: str
    memory: int | None
    method: str
    space: str
    searcher: str | None
    options: dict[str, Any]
    paper: bool = False  # follow the P-DARTS paper's protocol, not netcarve's
    devices: int | None = None  # processes to start on this machine
    resize: str = RESIZES[0]
    group: str | None = None
    metric: str | None = None
    pretrained: str | None = None  # where the weights are, or "auto" if the data is to decide
    max_latency: float | None = None  # milliseconds
    runtime: str = RUNTIMES[0]
    latency_threads: int = 1
    latency_table: str | None = None  # of another device
    tensorboard: bool = False
    task: str = DEFAULT_TASK
    parent: str | None = None  # the run on whose front `arch` is the point `pick`
    pick: int | None = None
    objects: dict[str, Any] = field(default_factory=dict)  # those given from Python, which alone are not stored

    @property
    def deployment(self) -> Deployment:
        """As far as this machine can time it."""
        return Deployment(self.runtime, min(self.latency_threads, os.cpu_count() or 1))

    def part(self, what: str, known: Mapping[str, Any], base: type) -> Any:
        """The class of the method or the searcher."""
        if (name := getattr(self, what)) in known:
            return known[name]
        if not (isinstance(own := self.own(what), type) and issubclass(own, base)):
            package = "tasks" if what == "task" else "methods"
            raise InputError(f"The {what} {name} must be a class that derives from netcarve.{package}.{base.__name__}.")
        return own

    def own(self, what: str) -> Any:
        """The user's own space, method or searcher."""
        return self.objects[what] if what in self.objects else load(getattr(self, what), what)


def live_objects(**given: Any) -> dict[str, Any]:
    return {what: thing for what, thing in given.items() if not isinstance(thing, str | os.PathLike | None)}


def make_request(
    data: Any, arch: Any = None, method: Any = None, space: Any = None, options: Any = None, **given: Any
) -> Request:
    def parsed(name: str, parse: Any) -> Any:
        return None if given.get(name) is None else parse(given[name], "--" + name.replace("_", "-"))

    budget = make_budget(given.get("time"), given.get("epochs"))
    if given.get("tensorboard"):
        require_tensorboard()
    if not isinstance(options or {}, Mapping):
        raise InputError(f"options must map names to values, as {{'order': 2}} does, not be {options!r}.")
    size, kinds = parsed("image_size", parse_size), parse_kinds(given.get("augment", "auto"))
    arch = arch if arch is None or arch == "default" else read_architecture(arch)
    parts = {"method": method, "space": space, "searcher": given.get("searcher")}
    method, space, searcher = _parts(arch, **parts)
    is_plain = arch is None and not options and all(part is None for part in parts.values())
    pretrained = _weights(given.get("pretrained", "auto"), is_plain, arch, method, space, parts["method"])
    if pretrained not in (None, "auto"):
        if space != ResNetSpace.info.name and (parts["space"] is not None or isinstance(arch, Mapping)):
            raise InputError(f"Pretrained weights fit only the resnet space, not {space}. Leave --pretrained out.")
        if searcher or (parts["method"] is not None and method != TRANSFER):
            raise InputError(
                f"Only the method {TRANSFER} starts from pretrained weights. Leave out --method and --searcher."
            )
        method, space = "train" if arch else TRANSFER, ResNetSpace.info.name
    elif method == TRANSFER:
        raise InputError(f"The method {TRANSFER} needs pretrained weights. Leave out --pretrained none.")
    metric = _one_of(given.get("metric") or "auto", ("auto", *METRICS), "--metric")
    return Request(
        **budget,
        **_latency(
            parsed("max_latency", parse_milliseconds), *map(given.get, ("runtime", "latency_threads", "latency_table"))
        ),
        tensorboard=bool(given.get("tensorboard")),
        max_macs=parsed("max_macs", _limit),
        max_params=parsed("max_params", _limit),
        image_size=size and list(size),
        augment=None if kinds is None else list(kinds),
        seed=whole_number(given["seed"], "--seed", 0),
        device=str(given["device"] or "auto"),
        memory=parsed("memory", parse_bytes),
        data=locate(data),
        arch=_plain(space_called(space).info.validate(arch)) if isinstance(arch, Mapping) else arch,
        method=method,
        space=space,
        searcher=searcher,
        resize=_one_of(given.get("resize") or RESIZES[0], RESIZES, "--resize"),
        group=parsed("group", lambda value, _: str(getattr(value, "pattern", value)) or None),
        metric=None if metric == "auto" else metric,
        pretrained=pretrained,
        objects=live_objects(**parts, data=data, task=given.get("task")),
        task=_named(given.get("task") or DEFAULT_TASK, TASKS, "task", "Task"),
        options=_plain(options or {}),
        devices=parsed("devices", lambda value, what: whole_number(value, what, 1)),
        paper=given.get("paper", False),
    )


def make_budget(time: Any, epochs: Any) -> dict[str, Any]:
    if time is not None and epochs is not None:
        raise InputError("Give --time or --epochs, not both: each sets the length of the run.")
    return {
        "time": None if time is None else parse_seconds(time, "--time"),
        "epochs": None if epochs is None else whole_number(epochs, "--epochs", 1),
    }


def make_deployment(runtime: Any, threads: Any, here: bool) -> Deployment:
    name = {"onnx": RUNTIMES[0], "ort": RUNTIMES[0], "pytorch": "torch"}.get(str(runtime).lower(), runtime)
    count = 1 if threads is None else whole_number(threads, "--latency-threads", 1, 1024)
    if here and count > (os.cpu_count() or 1):
        raise InputError(
            f"--latency-threads is {count}, but this machine has {os.cpu_count()}. Give fewer, or measure the other "
            "device with netcarve profile."
        )
    return Deployment(_one_of(name or RUNTIMES[0], RUNTIMES, "--runtime"), count)


def _latency(limit: float | None, runtime: Any = None, threads: Any = None, table: Any = None) -> dict[str, Any]:
    """A table says itself how it was measured."""
    deployment = make_deployment(runtime, threads, table is None)
    if table is not None:
        if limit is None:
            raise InputError("--latency-table is for a limit on latency. Add one, such as --max-latency 5ms.")
        measured = read_table(Path(table := os.path.abspath(os.path.expanduser(table)))).deployment
        if any(said is not None and a != b for said, a, b in zip((runtime, threads), deployment, measured)):
            raise InputError(
                f"{table} was measured in {measured}. Leave out --runtime and --latency-threads, or measure again."
            )
        deployment = measured
    return {
        "max_latency": limit,
        "runtime": deployment.runtime,
        "latency_threads": deployment.threads,
        "latency_table": table,
    }


def _one_of(value: Any, allowed: Sequence[str], what: str) -> str:
    if (word := str(value).lower().replace("-", "_").replace("balanced_accuracy", "balanced")) not in allowed:
        raise InputError(f"{what} is {value!r}, but must be {', '.join(allowed[:-1])} or {allowed[-1]}.")
    return word


def _weights(given: Any, is_plain: bool, arch: Any, method: str, space: str, named_method: Any) -> str | None:
    """Under "auto", a plain search goes by its data, and the resnet space takes the weights of its kind."""
    if given in (None, False) or str(given).lower() == "none":
        return None
    if given is not True and str(given).lower() != "auto":
        return weights.source_of(given)
    if given is True or method == TRANSFER or (space == ResNetSpace.info.name and named_method is None):
        return weights.source_of(
            "resnet50" if isinstance(arch, Mapping) and arch.get("block") == "bottleneck" else "resnet18"
        )
    return "auto" if is_plain else None


def _limit(value: Any, what: str) -> int:
    return max(1, parse_count(value, what))  # 0 would read as no limit


def whole_number(value: Any, what: str, least: int, most: int | None = None) -> int:
    if not (hasattr(value, "__index__") and least <= operator.index(value) <= (most or 2**63 - 1)):
        raise InputError(f"{what} is {value!r}, but must be a whole number from {least}{f' to {most}' * bool(most)}.")
    return operator.index(value)


def parse_options(assignments: Iterable[str]) -> dict[str, Any]:
    """From the texts of --set, such as "order=2" or "add_layers=0,3,6"."""

    def value(text: str) -> Any:
        with suppress(ValueError):
            return json.loads(text.lower())
        with suppress(ValueError):
            return float(text)
        return text

    options = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (name and equals and text):
            raise InputError(f"--set takes NAME=VALUE, such as order=2, not {assignment!r}.")
        values = [value(part.strip()) for part in text.split(",") if part.strip()]
        options[name.replace("-", "_")] = values if "," in text else values[0]
    return options


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """As it comes back from settings.json, so that a repeated request equals the stored one."""
    return json.loads(json.dumps(dict(Architecture(values))))


def _named(given: Any, known: Iterable[str], what: str, default: str) -> str:
    """A built-in name, or the reference to something of the user's."""
    if not isinstance(given, str) or is_reference(given):
        return reference_to(given, default)
    if (name := given.lower().replace("-", "")) not in known:
        raise InputError(f"There is no {what} {given!r}. Give one of {', '.join(known)}, or your own as FILE.py:NAME.")
    return name


def _parts(arch: Any, method: Any, space: Any, searcher: Any) -> tuple[str, str, str | None]:
    """The method and the space default to those that suit each other."""
    searcher = None if searcher is None else _named(searcher, SEARCHERS, "searcher", "Searcher")
    space = None if space is None else _named(space, SPACES, "space", "build")
    if isinstance(arch, Mapping) and (space := space or space_of(arch).info.name) == OwnSpace.info.name:
        raise InputError(
            f"The architecture's labels ({listing(list(arch))}) are not those of a built-in space. Give the space "
            "that it is from, with --space FILE.py:build."
        )
    if arch is not None:
        return "train", space or ElasticSpace.info.name, None
    suited = space_called(space or ElasticSpace.info.name).info.method
    suited = "spos" if searcher and suited in METHODS and not METHODS[suited].searcher else suited
    method = suited if method is None else _named(method, (DEFAULT, TRANSFER, *METHODS), "method", "Method")
    own = ElasticSpace.info.name if method == DEFAULT else METHODS.get(method, METHODS["spos"]).default_space
    return method, space or own, searcher
