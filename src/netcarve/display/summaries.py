"""The lines that describe a run's settings and result, data, an architecture and the machine."""

import shlex
from pathlib import Path
from typing import Any

from netcarve.display.text import labelled, table
from netcarve.latency.measure import Deployment
from netcarve.models.catalogue import space_called
from netcarve.units import format_bytes, format_count, format_seconds

Facts = dict[str, Any]
_NARROW, _RECALLS, _POINTS = 0.03, 12, 5


def _pictures(facts: Facts, classes: int) -> str:
    channels, height, width = facts["input_shape"]
    colours = {1: "gray", 3: "RGB"}.get(channels, f"{channels} channels")
    counts = ", ".join(f"{count:,} {split}" for split, count in facts["samples"].items())
    return f"{classes} classes, {height}x{width} {colours}; {counts}"


def _cost(facts: Facts) -> str:
    return f"{format_count(facts['macs'])} MACs, {format_count(facts['params'])} parameters"


def _warnings(messages: list[str]) -> list[str]:
    return [f"Warning: {message}" for message in messages]


def settings(facts: Facts) -> list[str]:
    runtime = facts["runtime"]
    device = f"{runtime['device']}, {runtime['precision']}"
    batch = f"batch {facts['batch_size']}"
    if (count := runtime["processes"]) > 1:
        names = dict.fromkeys(facts["devices"])
        device = f"{count} processes on {', '.join(names)}; {runtime['precision']}"
        batch = f"global {batch}, {-(-facts['batch_size'] // count)} to a process"
    if runtime["device"] == "cpu":
        native = runtime["kernels"] != "plain" and runtime["precision"] == "fp32"
        device += f", {runtime['threads']} thread{'s' * (runtime['threads'] > 1)}" + " each" * (count > 1)
        device += f", {runtime['kernels'] if native else 'PyTorch'} kernels"
    rows = [
        ("data", _pictures(facts["data"], facts["data"]["classes"])),
        *[("method", f"{facts['method']} in the {facts['space']} space")] * (facts["method"] not in ("carve", "train")),
        ("inputs", f"{Path(facts['folder'], 'inputs.png')} shows them as the network sees them"),
        ("limit", facts["limits"]),
        (
            "budget",
            format_seconds(facts["time"]) if facts["time"] else f"{facts['epochs']} epoch{'s' * (facts['epochs'] > 1)}",
        ),
        ("device", device),
        ("recipe", f"{batch}; augmentation: {facts['augmentation']}"),
        ("memory", facts["memory"]),
    ]
    return [*facts["notes"], f"Run folder: {facts['folder']}", *labelled(rows)]


def stage(facts: Facts) -> list[str]:
    parts = [f"{value} {name}" for name, value in facts["options"].items() if name != "partial"]
    parts += [f"{facts['candidates']} candidates to a choice", f"{format_count(facts['weights'])} weights"]
    title = f"Stage {facts['stage']} of {facts['stages']}" if facts["stages"] > 1 else "Supernet"
    return [f"{title}: {', '.join(parts)}."]


def _layers(facts: Facts) -> list[tuple[str, str]]:
    return space_called(facts["space"]).info.describe(facts["architecture"])


def _figure(value: float, interval: list[float], split: str, count: int) -> str:
    """With its 95% interval, unless that is narrow."""
    low, high = interval
    return (
        f"{value:.1%} {split} ({count:,} pictures"
        + f"; 95% interval {low:.0%} to {high:.0%}" * (high - low > _NARROW)
        + ")"
    )


def _recall(classes: list[str], recall: list[float | None]) -> str:
    known = sorted((share, name) for name, share in zip(classes, recall) if share is not None)
    return ", ".join(f"{name} {share:.0%}" for share, name in known[:_RECALLS]) + ", the rest higher" * (
        len(known) > _RECALLS
    )


def _accuracy(facts: Facts) -> list[tuple[str, str]]:
    splits, rows = [split for split, value in facts["accuracy"].items() if value is not None], []
    for label, key in [("accuracy", "accuracy"), ("balanced", "balanced_accuracy")][
        : 1 + (facts["metric"] == "balanced")
    ]:
        for split in splits:
            text = _figure(facts[key][split], facts[f"{key}_interval"][split], split, facts["samples"][split])
            rows.append((label if split == splits[0] else "", text))
    if splits and facts["metric"] == "balanced":
        rows.append(("recall", f"{_recall(facts['classes'], facts['recall'][splits[-1]])} ({splits[-1]})"))
    return rows


def evaluation(facts: Facts) -> list[str]:
    def figure(key: str) -> str:
        return "{:.2%} (95% interval {:.1%} to {:.1%})".format(facts[key], *facts[f"{key}_interval"])

    rows = [("balanced", figure("balanced_accuracy")), ("recall", _recall(facts["classes"], facts["recall"]))]
    return [
        f"Accuracy {figure('accuracy')} on {facts['samples']:,} pictures (split: {facts['split']}).",
        *labelled(rows),
    ]


def _quality(facts: Facts) -> list[tuple[str, str]]:
    smallest, median, largest = ("x".join(map(str, size)) for size in facts["sizes"].values())
    copies, ratio = facts["duplicates"], facts["imbalance"]
    kinds = (("all", "pictures with copies"), ("across_splits", "across splits"), ("across_classes", "across classes"))
    rows = [
        (
            "sizes",
            f"all {median}" if smallest == largest else f"from {smallest} to {largest}, with a median of {median}",
        ),
        ("imbalance", "none" if ratio == 1 else f"the largest class is {ratio:.3g} times the smallest"),
        ("duplicates", ", ".join(f"{text}: {len(copies[key]):,}" for key, text in kinds) if copies["all"] else "none"),
    ]
    if facts["mirror"] is not None:
        rows.append(("mirroring", "suits these pictures" if facts["mirror"] else "does not suit these pictures"))
    return rows


def _front(front: list[Facts], quoted: str) -> list[str]:
    """Some of the other points, each clearly cheaper than the next."""
    points: list[Facts] = []
    for point in reversed(front):
        cheaper = all(
            any(point.get(key, 1) < 0.85 * other.get(key, 1) for key in ("macs", "params", "latency_ms"))
            for other in points[-1:]
        )
        points += [point] * (point["picked"] or (cheaper and len(points) < _POINTS))
    rows = [
        (
            f"ID {point['id']}",
            _cost(point)
            + (f", about {point['latency_ms']:.2g} ms" if "latency_ms" in point else "")
            + (f", an estimated {point['estimated_accuracy']:.0%} validation" if point["estimated_accuracy"] else ""),
        )
        for point in points
        if not point["picked"]
    ]
    return [f"Other points of the front, for `netcarve export {quoted} --pick ID`:", *labelled(rows)] if rows else []


def result(facts: Facts, folder: Path) -> list[str]:
    quoted = shlex.quote(str(folder))
    if not facts["trained"]:
        cells = [("genotype", str(folder / "genotype.txt"))] * ("genotype" in facts)
        paper = f"pdarts train --arch {quoted} --tmp_data_dir DATA --auxiliary --cutout"
        return [
            f"Found in {format_seconds(facts['seconds'])}:",
            *labelled([*_layers(facts), ("cost", _cost(facts)), *cells]),
            *_warnings(facts["warnings"]),
            f"Next: netcarve {paper if (folder / 'log.txt').exists() else f'train DATA --arch {quoted}'}",
        ]
    deployment = Deployment(facts["latency_runtime"], facts["latency_threads"])
    latency = [("latency", f"{facts['latency_ms']:.3g} ms a picture in {deployment}")]
    if predicted := facts.get("predicted_latency_ms"):
        latency = [
            (
                "latency",
                f"about {predicted:.3g} ms on the table's device: a prediction, to check with predict.py --time",
            ),
            ("", f"{latency[0][1]}, on this machine"),
        ]
    rows = [
        *_layers(facts),
        ("cost", _cost(facts)),
        *latency,
        *_accuracy(facts),
        ("model", f"{folder / 'model' / 'model.py'} (needs only torch and safetensors)"),
        *[("", f"{folder / 'model' / 'model.onnx'}, with predict.py")] * (folder / "model" / "model.onnx").exists(),
        ("report", str(folder / "report.html")),
    ]
    if (picture := folder / "reconstructions.png").exists():
        rows.append(("picture", f"{picture} (validation pictures beside their reconstructions)"))
    if weights := facts["pretrained"]:
        rows.append(("weights", f"fine-tuned from {weights['source']} (licence: {weights['licence']})"))
    verb = "Trained" if facts["method"] == "train" else "Found and trained"
    return [
        f"{verb} in {format_seconds(facts['seconds'])} ({facts['epochs']:.3g} epochs):",
        *labelled(rows),
        *_front(facts["front"], quoted),
        *_warnings(facts["warnings"]),
        f"Next: netcarve predict {quoted} PICTURE...",
    ]


def inspected(facts: Facts, target: str) -> list[str]:
    if facts["kind"] == "run":
        unfinished = [f"An unfinished run. Carry on with: netcarve resume {shlex.quote(target)}"]
        return result(facts, Path(target)) if facts["finished"] else unfinished
    if facts["kind"] == "architecture":
        rows = _layers(facts)
        if "macs" in facts:
            task = f"{'x'.join(map(str, facts['input_shape']))} inputs and {facts['classes']} classes"
            rows.append(("cost", f"{facts['macs']:,} MACs, {facts['params']:,} parameters for {task}"))
        return labelled(rows) + [facts[key] for key in ("genotype", "blocks", "cell", "code") if key in facts]
    counts = [[*facts["counts"], "class"], *zip(*facts["counts"].values(), facts["classes"])]
    aside = " and ".join(facts["set_aside"])
    return [
        f"{facts['layout']}: {_pictures(facts, len(facts['classes']))}",
        *table(counts),
        *labelled(_quality(facts)),
        *([f"A run sets the {aside} pictures aside by its seed."] if aside else []),
        *_warnings(facts["warnings"]),
    ]


def machine(facts: Facts) -> list[str]:
    rows = list(facts["versions"].items())
    for device in facts["devices"]:
        precision = "bfloat16" if device["bfloat16"] else "no bfloat16"
        rows.append((device["device"], f"{device['name']}, {format_bytes(device['free_bytes'])} free, {precision}"))
    rows += [("auto", f"picks {facts['auto_device']}"), ("kernels", facts["kernels"])]
    return [*labelled(rows), *([f"Problem: {problem}" for problem in facts["problems"]] or ["No problems found."])]
