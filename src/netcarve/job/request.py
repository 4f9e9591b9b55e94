"""What the user asked for, checked before any work is done."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from netcarve.data.augmentation import parse_kinds
from netcarve.data.names import listing
from netcarve.data.read_options import RESIZES
from netcarve.data.sources import locate
from netcarve.data.unlabelled import list_unlabelled
from netcarve.errors import InputError
from netcarve.export.targets.catalogue import RUNTIME_TARGETS, device_target
from netcarve.flags import SEARCH_FLAGS, one_of, whole_number, with_defaults
from netcarve.job.tensorboard_log import require_tensorboard
from netcarve.latency.measure import RUNTIMES, Deployment
from netcarve.latency.tables import read_table
from netcarve.methods.catalogue import AUTO, METHODS, TRAIN, TRANSFER
from netcarve.methods.searchers import SEARCHERS
from netcarve.models.catalogue import SPACES, read_architecture, space_called, space_of
from netcarve.models.cuts.labels import NETWORK
from netcarve.models.cuts.space import CutSpace
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.own import OwnSpace
from netcarve.models.pretrained import backbone_source, model_source
from netcarve.models.pretrained.sources import teacher_source
from netcarve.models.resnet.space import ResNetSpace
from netcarve.own_code import IN_PYTHON, is_reference, load, reference_to
from netcarve.space import Architecture
from netcarve.storage.access import unusable_number
from netcarve.tasks import Task
from netcarve.tasks.catalogue import DEFAULT_TASK, TASKS

_MAY_BE_OBJECTS = ("method", "space", "searcher", "task", "model")
_TRAINED_SPACES = (CutSpace.info.name, ResNetSpace.info.name)
ANY_BACKBONE = "default"  # as `pretrained`: the first of the default backbones that can be had
_RUNTIME_ALIASES = {"onnx": "onnxruntime", "ort": "onnxruntime", "pytorch": "torch", "tflite": "litert"}


@dataclass(frozen=True)
class Request:
    """The checked flags of a run, as plain JSON values but for `objects`. None leaves a choice to netcarve."""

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
    label: str | None = None
    class_depth: str | None = None
    keep_masks: bool = False
    pixel_range: list[float] | None = None
    near_duplicates: bool | None = None
    split_seed: int | None = None
    metric: str | None = None
    pretrained: str | None = None  # where the weights are, "auto" if the data is to decide, or `ANY_BACKBONE`
    model: str | None = None  # a trained network to cut, in place of `pretrained`
    weights: str | None = None  # of `model`
    max_latency: float | None = None  # milliseconds
    target: str | None = None  # "litert" or "micro", if the run ships model.tflite
    max_ram: int | None = None  # bytes
    max_flash: int | None = None
    runtime: str = RUNTIMES[0]
    latency_threads: int = 1
    latency_table: str | None = None  # of another device
    int8: bool | None = None
    no_test: bool = False
    teacher: str | None = None  # where its weights are, or "auto" if the data is to decide
    unlabelled: str | None = None
    tensorboard: bool = False
    task: str = DEFAULT_TASK
    parent: str | None = None  # the run on whose front `arch` is the point `pick`
    pick: int | None = None
    updates: str | None = None  # the run whose trained weights this one goes on from
    objects: dict[str, Any] = field(default_factory=dict)  # those given from Python, which alone are not stored

    @property
    def deployment(self) -> Deployment:
        """Return where latency is measured, with no more threads than this machine has."""
        return Deployment(self.runtime, min(self.latency_threads, os.cpu_count() or 1))

    @property
    def task_class(self) -> type[Task]:
        """That of the task. One from a user's file runs that file."""
        return self.part("task", TASKS, Task)

    def part(self, what: str, known: Mapping[str, Any], base: type) -> Any:
        """Return the class of the "method", "searcher" or "task": a `known` one, or a user's subclass of `base`."""
        name = getattr(self, what)
        if name in known:
            return known[name]
        user_class = self.own(what)
        if not (isinstance(user_class, type) and issubclass(user_class, base)):
            package = "tasks" if what == "task" else "methods"
            raise InputError(f"The {what} {name} must be a class that derives from netcarve.{package}.{base.__name__}.")
        return user_class

    def own(self, what: str) -> Any:
        """Return the user's own "space", "method", "searcher" or "task", loading its file if need be."""
        return self.objects[what] if what in self.objects else load(getattr(self, what), what)


def require_extras(request: Request) -> None:
    """Refuse a run whose target needs a package that is not installed."""
    if request.target:
        device_target(request.target, int8=False).require_installed()


def live_objects(**values: Any) -> dict[str, Any]:
    """Return those of the values that are Python objects, not names or paths."""
    return {what: value for what, value in values.items() if not isinstance(value, str | os.PathLike | None)}


def make_request(data: Any, arch: Any = None, paper: bool = False, **flags: Any) -> Request:
    """Check the flags of `search`, or with an `arch` those of `train`, and return them as a request."""
    flags = with_defaults(flags, SEARCH_FLAGS)
    values = {name: flag.stored(flags[name]) for name, flag in SEARCH_FLAGS.items()}
    values |= make_budget(flags["time"], flags["epochs"])
    if flags["tensorboard"]:
        require_tensorboard()

    # What follows depends on several flags, or on modules that are too slow to import for `netcarve.flags`.
    options = {} if flags["options"] is None else flags["options"]
    if not isinstance(options, Mapping):
        raise InputError(f"options must map names to values, as {{'order': 2}} does, not be {options!r}.")
    if place := unusable_number(_as_json(options)):
        raise InputError(f"The option {place.removeprefix('$.')} is far too large. Give a smaller number.")
    augment = parse_kinds(flags["augment"])
    if arch is not None and arch != "default":
        arch = read_architecture(arch)
    values |= _method_fields(arch, flags)
    values["teacher"] = _teacher(flags, values["method"])
    values |= _latency_fields(flags)
    values |= _target_fields(values, is_runtime_given=flags["runtime"] is not None)
    values |= {
        "data": locate(data),
        "arch": _as_json(space_called(values["space"]).info.validate(arch)) if isinstance(arch, Mapping) else arch,
        "paper": paper,
        "options": _as_json(options),
        "augment": None if augment is None else list(augment),
        "resize": one_of(RESIZES[0] if flags["resize"] is None else flags["resize"], "--resize", RESIZES),
        "task": _name_of(flags["task"], TASKS, "task", "Task") or DEFAULT_TASK,
        "objects": live_objects(data=data, **{what: flags[what] for what in _MAY_BE_OBJECTS}),
    }
    return Request(**{item.name: values[item.name] for item in fields(Request) if item.name in values})


def make_budget(time: Any, epochs: Any) -> dict[str, Any]:
    """Check --time and --epochs, and return them by name as a request stores them."""
    if time is not None and epochs is not None:
        raise InputError("Give --time or --epochs, not both: each sets the length of the run.")
    return {"time": SEARCH_FLAGS["time"].stored(time), "epochs": SEARCH_FLAGS["epochs"].stored(epochs)}


def make_deployment(runtime: Any, threads: Any, here: bool) -> Deployment:
    """Check --runtime and --latency-threads. `here` says that this machine is to do the measuring."""
    count = 1 if threads is None else whole_number(threads, "--latency-threads", 1, 1024)
    if here and count > (os.cpu_count() or 1):
        raise InputError(
            f"--latency-threads is {count}, but this machine has {os.cpu_count()}. Give fewer, or measure the other "
            "device with netcarve profile."
        )
    name = _RUNTIME_ALIASES.get(str(runtime).lower(), runtime)
    name = one_of(RUNTIMES[0] if name is None else name, "--runtime", RUNTIMES)
    RUNTIME_TARGETS[name].require_installed()
    return Deployment(name, count)


def _latency_fields(flags: dict[str, Any]) -> dict[str, Any]:
    """Return how latency is measured. A table says that itself, and the flags must agree with it."""
    table = flags["latency_table"]
    deployment = make_deployment(flags["runtime"], flags["latency_threads"], here=table is None)
    if table is not None:
        if flags["max_latency"] is None:
            raise InputError("--latency-table is for a limit on latency. Add one, such as --max-latency 5ms.")
        table = os.path.abspath(os.path.expanduser(table))
        measured = read_table(Path(table)).deployment
        other_runtime = flags["runtime"] is not None and deployment.runtime != measured.runtime
        other_threads = flags["latency_threads"] is not None and deployment.threads != measured.threads
        if other_runtime or other_threads:
            raise InputError(
                f"{table} was measured in {measured}. Leave out --runtime and --latency-threads, or measure again."
            )
        deployment = measured
    return {"runtime": deployment.runtime, "latency_threads": deployment.threads, "latency_table": table}


def _target_fields(values: dict[str, Any], is_runtime_given: bool) -> dict[str, Any]:
    """Return the target, and what follows from it. A limit on RAM or flash implies one, as does --runtime litert."""
    has_footprint = values["max_ram"] or values["max_flash"]
    target = values["target"] or ("micro" if has_footprint else "litert" if values["runtime"] == "litert" else None)
    if target is None:
        return {}
    if values["runtime"] != "litert" and (is_runtime_given or values["latency_table"]):
        flag = "--latency-table" if values["latency_table"] else "--runtime"
        raise InputError(
            f"--target {target} is measured in LiteRT, and {flag} asks for {values['runtime']}. Leave it out."
        )
    if target == "litert" and has_footprint:
        raise InputError("--max-ram and --max-flash are for --target micro. For a phone, limit size with --max-params.")
    if target == "micro":
        if not has_footprint:
            raise InputError(
                "--target micro needs the device's limits. Add them, as in --max-ram 100KB --max-flash 250KB."
            )
        if values["max_latency"]:
            raise InputError("A microcontroller's latency cannot be measured here. Limit its work with --max-macs.")
        if values["int8"] is False:
            raise InputError("A model for --target micro is in int8. Leave out --no-int8.")
    return {"target": target, "runtime": "litert", "int8": True if target == "micro" else values["int8"]}


def _method_fields(arch: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the method, space, searcher and pretrained weights. Each defaults to what suits the others."""
    searcher = _name_of(flags["searcher"], SEARCHERS, "searcher", "Searcher")
    space = _name_of(flags["space"], SPACES, "space", "build")
    if isinstance(arch, Mapping):
        space = space or _built_in_space_of(arch)
    method = _name_of(flags["method"], [AUTO, *METHODS], "method", "Method")
    if flags["model"] is not None or flags["weights"] is not None:
        return _model_fields(arch, flags, method)
    parts = [what for what in ("space", "searcher", "options") if flags[what] not in (None, {})]
    if method == AUTO and parts:
        flag = "--set" if parts[0] == "options" else f"--{parts[0]}"
        raise InputError(f"The method {AUTO} makes its own choices, and has no use for {flag}. Leave one of them out.")
    if method == AUTO or (method is None and arch is None and not parts):
        pretrained = _pretrained(flags, arch, ElasticSpace.info.name, fine_tunes=False, may_decide=True)
        return {"method": AUTO, "space": ElasticSpace.info.name, "searcher": None, "pretrained": pretrained}
    if method is None:
        method = _default_method(space, searcher) if arch is None else TRAIN
    method_class = _method_class(method, flags["method"])
    space = space or getattr(method_class, "default_space", ElasticSpace.info.name)
    fine_tunes = isinstance(method_class, type) and issubclass(method_class, METHODS[TRANSFER])

    pretrained = _pretrained(flags, arch, space, fine_tunes)
    if pretrained:
        if space not in _TRAINED_SPACES and (flags["space"] is not None or isinstance(arch, Mapping)):
            raise InputError(f"Pretrained weights do not fit the space {space}. Leave --pretrained out.")
        if searcher or (flags["method"] is not None and not fine_tunes):
            raise InputError(
                f"Only {AUTO} and {TRANSFER} start from pretrained weights. Leave out --method and --searcher."
            )
        space = space if space in _TRAINED_SPACES else CutSpace.info.name
        if arch is None and not fine_tunes:
            method = TRANSFER
    elif fine_tunes or space == CutSpace.info.name:
        raise InputError("This method or architecture needs pretrained weights. Leave out --pretrained none.")
    return {"method": method, "space": space, "searcher": searcher, "pretrained": pretrained}


def _model_fields(arch: Any, flags: dict[str, Any], method: str | None) -> dict[str, Any]:
    """Return what `_method_fields` does, for a run with --model."""
    if flags["model"] is None:
        raise InputError("--weights needs the network that they belong to. Add --model FILE.py:FACTORY or timm:NAME.")
    others = [name for name in ("space", "searcher") if flags[name] is not None]
    if method not in (None, AUTO, TRANSFER):
        others.append("method")
    if flags["pretrained"] is not None and str(flags["pretrained"]).lower() not in ("auto", "none", "false"):
        others.append("pretrained")
    if others:
        raise InputError(f"--model is cut by the method {TRANSFER}, in a space of its own. Leave out --{others[0]}.")
    return {
        "method": TRANSFER if arch is None else TRAIN,
        "space": CutSpace.info.name,
        "searcher": None,
        "pretrained": None,
        "model": model_source(flags["model"]),
    }


def _name_of(value: Any, known: Collection[str], what: str, default_attribute: str) -> str | None:
    """Return a built-in name, or the reference to something of the user's. FILE.py means its `default_attribute`."""
    if value is None:
        return None
    if not isinstance(value, str) or is_reference(value):
        return reference_to(value, default_attribute)
    for name in (value, value.lower().replace("-", "")):
        if name in known:
            return name
    raise InputError(f"There is no {what} {value!r}. Give one of {', '.join(known)}, or your own as FILE.py:NAME.")


def _built_in_space_of(arch: Mapping[str, Any]) -> str:
    name = space_of(arch).info.name
    if name == OwnSpace.info.name:
        raise InputError(
            f"The architecture's labels ({listing(list(arch))}) are not those of a built-in space. Give the space "
            "that it is from, with --space FILE.py:build."
        )
    return name


def _default_method(space: str | None, searcher: str | None) -> str:
    """Return the space's own method, unless a searcher was asked for and that method takes none."""
    method = space_called(space or ElasticSpace.info.name).info.method
    if searcher and method != TRANSFER and not METHODS[method].searcher:
        return "spos"
    return method


def _method_class(name: str, value: Any) -> Any:
    """Return the method's class, unchecked, or None if a given network is to be trained."""
    if is_reference(name):
        return load(name, "method")
    return value if isinstance(value, type) else METHODS.get(name)


def _teacher(flags: dict[str, Any], method: str) -> str | None:
    """Return the source of the teacher's weights, None for none, or "auto" if the data is to decide."""
    value = flags["teacher"]
    word = "none" if value in (None, False) else str(value).lower()
    if method != AUTO and (word not in ("auto", "none") or flags["unlabelled"] is not None):
        flag = "--teacher" if flags["unlabelled"] is None else "--unlabelled"
        raise InputError(
            f"Only the method {AUTO} uses {flag}. Leave that out, or else --method, --model, --space, --searcher "
            "and --set."
        )
    if flags["unlabelled"] is not None:
        list_unlabelled(SEARCH_FLAGS["unlabelled"].stored(flags["unlabelled"]))
    if method != AUTO or word == "none":
        return None
    return word if word == "auto" else teacher_source(str(value))


def _pretrained(flags: dict[str, Any], arch: Any, space: str, fine_tunes: bool, may_decide: bool = False) -> str | None:
    """Return the source of the pretrained weights, None for none, or "auto" if the data is to decide."""
    value = flags["pretrained"]
    if value in (None, False) or str(value).lower() == "none":
        return None
    if value == ANY_BACKBONE:
        value = True
    if value is not True and str(value).lower() != "auto":
        return backbone_source(value)
    if space == CutSpace.info.name and isinstance(arch, Mapping):
        return _backbone_of(arch)
    if space == ResNetSpace.info.name and (value is True or fine_tunes or flags["method"] is None):
        is_bottleneck = isinstance(arch, Mapping) and arch.get("block") == "bottleneck"
        return backbone_source("resnet50" if is_bottleneck else "resnet18")
    if value is True or fine_tunes:
        return ANY_BACKBONE
    return "auto" if may_decide else None


def _backbone_of(arch: Mapping[str, Any]) -> str:
    """Return the backbone that an architecture was cut from. Code is run only if the user names it."""
    network = str(arch[NETWORK])
    if is_reference(network) or network.startswith(("timm:", "hf:", IN_PYTHON)):
        raise InputError(f"The architecture was cut from {network}. Give that again with --model, and its --weights.")
    return backbone_source(network)


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as they come back from settings.json, so that a repeated request equals the stored one."""
    return json.loads(json.dumps(dict(Architecture(values))))
