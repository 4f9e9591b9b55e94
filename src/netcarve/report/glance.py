"""The top of the report: the result in a few figures, the exported files, and how the run was set up."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from netcarve.own_code import IN_PYTHON
from netcarve.report.record import Record
from netcarve.report.wording import between, counted, duration, milliseconds, percent, size
from netcarve.units import format_count

_RUNTIMES = {"onnxruntime": "ONNX Runtime", "torch": "PyTorch"}


class Figure(NamedTuple):
    name: str
    value: str
    remark: str = ""


def title(record: Record) -> str:
    data = record.settings["request"]["data"]
    return "Data from Python" if data.startswith(IN_PYTHON) else PurePath(data).name or data


def summary(record: Record) -> str:
    settings, data = record.settings, record.settings["data"]
    method, space = PurePath(settings["method"]).name, PurePath(record.space).name
    done = f"A search of the {space} space by {method}" if record.searches else f"One network of the {space} space"
    pictures = f"{counted(data['samples']['train'], 'training picture')} of {shape(record)}"
    return f"{done}, on {pictures} in {counted(len(record.classes), 'class', 'classes')}."


def shape(record: Record) -> str:
    channels, height, width = record.settings["data"]["input_shape"]
    return f"{height}x{width}x{channels}"


def figures(record: Record) -> Iterator[Figure]:
    result, limits = record.result, record.settings["limits"]
    yield from _accuracies(record)
    yield from _latencies(record)
    network = result or record.last("winner", "picked")
    for key, name in (("macs", "MACs"), ("params", "Parameters")):
        if key in network:
            yield Figure(name, format_count(network[key]), f"limit {format_count(limits[key])}" if limits[key] else "")
    if result:
        yield Figure("Time", duration(result["seconds"]), f"{result['epochs']:.3g} epochs")
    elif record.candidates:
        yield Figure("Candidates", f"{len(record.candidates):,}", "scored so far")


def _accuracies(record: Record) -> Iterator[Figure]:
    result = record.result
    if not result:
        if (latest := record.last("accuracy")).get("accuracy") is not None:
            yield Figure("Latest accuracy", percent(latest["accuracy"]), f"at step {latest['step']:,}")
        return
    key = "balanced_accuracy" if result.get("metric") == "balanced" else "accuracy"
    for split in ("test", "validation"):
        if (value := result.get(key, {}).get(split)) is not None:
            interval = result.get(f"{key}_interval", {}).get(split)
            remarks = [f"95% interval {between(interval)}"] if interval else []
            remarks += [f"unbalanced {percent(result['accuracy'][split])}"] * (key != "accuracy")
            yield Figure(f"{split.capitalize()} {key.replace('_', ' ')}", percent(value), "; ".join(remarks))


def _latencies(record: Record) -> Iterator[Figure]:
    result, limit = record.result, record.settings["limits"].get("latency_ms")
    within = [f"limit {milliseconds(limit)}"] if limit else []
    if (predicted := result.get("predicted_latency_ms")) is not None:
        yield Figure("Predicted latency", f"≈{milliseconds(predicted)}", ", ".join(["from the table", *within]))
        within = []
    if (measured := result.get("latency_ms")) is not None:
        runtime, threads = str(result.get("latency_runtime", "torch")), result.get("latency_threads")
        how = [_RUNTIMES.get(runtime, runtime), *([counted(threads, "thread")] if threads else []), *within]
        yield Figure("Latency" if predicted is None else "Latency here", milliseconds(measured), ", ".join(how))


def exports(record: Record) -> Iterator[tuple[str, str]]:
    if not (record.result and record.model):
        return
    yield "model/model.py", "PyTorch source, with the weights beside it"
    for kind in ("onnx", "int8"):
        if about := record.model.get(kind):
            parts = [size(about["bytes"])]
            if about.get("latency_ms") is not None:
                parts.append(milliseconds(about["latency_ms"]))
            if about.get("difference") is not None:
                parts.append(f"differs from PyTorch by {about['difference']:.1g}")
            if about.get("accuracy") is not None:
                pictures = counted(about["samples"], f"{about['split']} picture")
                parts.append(f"{percent(about['accuracy'])} on {pictures} (float: {percent(about['float_accuracy'])})")
            yield f"model/{about['file']}", ", ".join(parts)


def setup(record: Record) -> Iterator[tuple[str, str]]:
    settings, told = record.settings, record.last("settings")
    runtime, samples = settings["runtime"], settings["data"]["samples"]
    yield "Pictures", ", ".join(f"{count:,} {split}" for split, count in samples.items() if count)
    processes = counted(runtime.get("processes", 1), "process", "processes")
    yield (
        "Device",
        f"{runtime['device']}, {runtime['precision']}, {processes} of {counted(runtime['threads'], 'thread')}",
    )
    yield "Batch size", str(settings["recipe"]["batch_size"])
    for key, name in (("augmentation", "Augmentation"), ("memory", "Memory plan")):
        if key in told:
            yield name, told[key]
    if weights := settings.get("pretrained"):
        yield "Pretrained", ", ".join(f"{key} {value}" for key, value in weights.items())
    if settings["notes"]:
        yield "Notes", " ".join(settings["notes"])
    yield "Versions", ", ".join(f"{name} {version}" for name, version in settings["versions"].items())


def warnings(record: Record) -> list[str]:
    told = [event["message"] for event in record.all("warning")]
    return list(dict.fromkeys([*record.settings["warnings"], *told, *record.result.get("warnings", ())]))
