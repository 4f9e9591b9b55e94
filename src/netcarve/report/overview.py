"""The top of the report: the result in a few figures, the exported files, and how the run was set up."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from netcarve.own_code import IN_PYTHON
from netcarve.report import cautions
from netcarve.report.formatting import duration, milliseconds, percent, percent_range, plural
from netcarve.report.record import Record
from netcarve.units import format_bytes, format_count

_RUNTIMES = {"onnxruntime": "ONNX Runtime", "torch": "PyTorch", "litert": "LiteRT"}


class Figure(NamedTuple):
    name: str
    value: str
    remark: str = ""


def title(record: Record) -> str:
    data = record.settings["request"]["data"]
    return "Data from Python" if data.startswith(IN_PYTHON) else PurePath(data).name or data


def summary(record: Record) -> str:
    settings, data = record.settings, record.settings["data"]
    method = PurePath(settings["method"]).name
    space = PurePath(record.space).name
    action = f"A search of the {space} space by {method}" if record.searches else f"One network of the {space} space"
    if settings["request"]["method"] == "auto" and record.searches:
        action = "A search by the method auto"
    if earlier := settings["request"].get("updates"):
        action = f"An update of {PurePath(earlier).name}"
    pictures = f"{plural(data['samples']['train'], 'training picture')} of {shape(record)}"
    return f"{action}, on {pictures} {'in' if record.task == 'classes' else 'with'} {outputs(record)}."


def outputs(record: Record) -> str:
    return cautions.counted_outputs(len(record.classes), record.task)


def shape(record: Record) -> str:
    channels, height, width = record.settings["data"]["input_shape"]
    return f"{height}x{width}x{channels}"


def figures(record: Record) -> Iterator[Figure]:
    result, limits = record.result, record.settings["limits"]
    if result and record.task != "classes":
        yield from _target_figures(record)
    else:
        yield from _accuracies(record)
        yield from _cautions(record)
    if result.get("ram_bytes"):
        for key, name in (("ram", "RAM"), ("flash", "Flash")):
            limit = f"limit {format_bytes(limits[key])}" if limits.get(key) else ""
            yield Figure(name, format_bytes(result[f"{key}_bytes"]), limit)
    else:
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
        latest = record.last("accuracy")
        if latest.get("accuracy") is not None:
            yield Figure(
                f"Latest {cautions.METRIC_NAMES[record.metric]}",
                percent(latest["accuracy"]),
                f"at step {latest['step']:,}",
            )
        return
    key = cautions.METRIC_KEYS[result.get("metric", "accuracy")]
    for split in ("test", "validation"):
        value = result.get(key, {}).get(split)
        if value is not None:
            interval = result.get(f"{key}_interval", {}).get(split)
            remarks = [f"95% interval {percent_range(interval)}"] if interval else []
            if split == "validation" and result.get("trained_on_validation"):
                remarks.append("part-way, before they joined the training")
            if key != "accuracy":
                remarks.append(f"unbalanced {percent(result['accuracy'][split])}")
            yield Figure(f"{split.capitalize()} {key.replace('_', ' ')}", percent(value), "; ".join(remarks))


def _target_figures(record: Record) -> Iterator[Figure]:
    """Yield the figures for tags or numbers, of the test split if there is one."""
    split = next((split for split in ("test", "validation") if record.result["accuracy"][split] is not None), None)
    if split is None:
        return
    found = cautions.of_split(record.result, split)
    name = split.capitalize()
    if record.task == "regression":
        low, high = found["mae_interval"]
        yield Figure(f"{name} mean error", f"{found['mae']:.3g}", f"95% interval {low:.3g} to {high:.3g}")
        yield Figure(f"{name} R²", percent(found["r2"]), f"RMSE {found['rmse']:.3g}")
    else:
        yield Figure(f"{name} mAP", percent(found["mean_average_precision"]), "mean average precision")
        yield Figure(f"{name} F1", percent(found["f1_micro"]), f"{percent(found['f1_macro'])} as a mean over the tags")
        yield Figure(
            "All tags right", percent(found["accuracy"]), f"95% interval {percent_range(found['accuracy_interval'])}"
        )


def _cautions(record: Record) -> Iterator[Figure]:
    """Yield the figures that put the accuracy in proportion, where it needs them."""
    splits = [split for split in ("test", "validation") if record.result.get("accuracy", {}).get(split) is not None]
    if not splits:
        return
    split = splits[0]
    figures = cautions.of_split(record.result, split)
    others = figures["without_copies"]
    if others and others["samples"]:
        remark = f"on the {plural(others['samples'], 'picture')} without a near-duplicate in training"
        yield Figure(f"{split.capitalize()} accuracy, no copies", percent(others["accuracy"]), remark)
    for name, recall in cautions.weak_classes(figures, record.classes)[:1]:
        yield Figure(f"Weakest {split} recall", percent(recall), f"of the class {name[:120]}")
    if cautions.is_near_guessing(figures):
        remark = f"{split} accuracy of always naming the largest class"
        yield Figure("Guessing", percent(figures["largest_class_accuracy"]), remark)


def _latencies(record: Record) -> Iterator[Figure]:
    result = record.result
    limit = record.settings["limits"].get("latency_ms")
    limit_remark = f", limit {milliseconds(limit)}" if limit else ""
    predicted = result.get("predicted_latency_ms")
    if predicted is not None:
        yield Figure("Predicted latency", f"≈{milliseconds(predicted)}", f"from the table{limit_remark}")
    if result.get("latency_ms") is not None:
        runtime = str(result.get("latency_runtime", "torch"))
        remark = _RUNTIMES.get(runtime, runtime)
        if threads := result.get("latency_threads"):
            remark += f", {plural(threads, 'thread')}"
        if result.get("precision") == "int8" and runtime != "torch":
            remark += ", int8"
        if typical := result.get("typical_latency_ms"):
            remark = f"at best, and {milliseconds(typical)} typically; {remark}"
        if predicted is None:
            yield Figure("Latency", milliseconds(result["latency_ms"]), remark + limit_remark)
        else:  # the limit holds for the table's device
            yield Figure("Latency here", milliseconds(result["latency_ms"]), remark)


def exports(record: Record) -> Iterator[tuple[str, str]]:
    if not (record.result and record.model):
        return
    yield "model/model.py", "PyTorch source, with the weights beside it"
    for key in ("onnx", "int8", "litert", "c", "web"):
        if entry := record.model.get(key):
            parts = [format_bytes(entry["bytes"])]
            if entry.get("latency_ms") is not None:
                parts.append(milliseconds(entry["latency_ms"]))
            if entry.get("precision") == "int8":
                parts.append("in int8")
            elif entry.get("difference") is not None:
                parts.append(f"differs from PyTorch by {entry['difference']:.1g}")
            if entry.get("accuracy") is not None:
                pictures = plural(entry["samples"], f"{entry['split']} picture")
                parts.append(f"{percent(entry['accuracy'])} on {pictures} (float: {percent(entry['float_accuracy'])})")
            yield f"model/{entry['file']}", ", ".join(parts)
    if rule := (record.model.get("decision") or {}).get("unknown"):
        yield (
            "model/familiar.npz",
            f"by which it tells unknown pictures, losing {percent(rule['share'])} of familiar ones",
        )


def setup(record: Record) -> Iterator[tuple[str, str]]:
    settings = record.settings
    event = record.last("settings", "chosen") if settings["method"] != "auto" else {}
    runtime, samples = settings["runtime"], settings["data"]["samples"]
    yield "Pictures", ", ".join(f"{count:,} {split}" for split, count in samples.items() if count)
    yield from ((name.capitalize(), text) for name, text in settings["data"].get("description", ()))
    processes = plural(runtime.get("processes", 1), "process", "processes")
    threads = plural(runtime["threads"], "thread")
    yield "Device", f"{runtime['device']}, {runtime['precision']}, {processes} of {threads}"
    if settings["method"] != "auto":  # which has yet to choose one
        yield "Batch size", str(settings["recipe"]["batch_size"])
    for key, name in (("augmentation", "Augmentation"), ("memory", "Memory plan")):
        if key in event:
            yield name, event[key]
    if weights := settings.get("pretrained"):
        yield "Pretrained", ", ".join(f"{key} {value}" for key, value in weights.items())
    if teacher := (settings.get("selection") or {}).get("teacher"):
        yield "Teacher", ", ".join(f"{key} {value}" for key, value in teacher.items())
    if settings["notes"]:
        yield "Notes", " ".join(settings["notes"])
    yield "Versions", ", ".join(f"{name} {version}" for name, version in settings["versions"].items())


def warnings(record: Record) -> list[str]:
    emitted = [event["message"] for event in record.all("warning")]
    return list(dict.fromkeys([*record.settings["warnings"], *emitted, *record.result.get("warnings", ())]))
