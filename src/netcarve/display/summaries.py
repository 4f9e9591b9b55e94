"""The lines that describe a run's settings and result, data, an architecture and the machine."""

import shlex
from pathlib import Path
from typing import Any

from netcarve.display.text import labelled, table
from netcarve.models.catalogue import space_called
from netcarve.units import format_bytes, format_count, format_seconds

Facts = dict[str, Any]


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
    return space_called(facts["space"]).describe(facts["architecture"])


def result(facts: Facts, folder: Path) -> list[str]:
    if not facts["trained"]:
        return [
            f"Found in {format_seconds(facts['seconds'])}:",
            *labelled([*_layers(facts), ("cost", _cost(facts)), ("genotype", str(folder / "genotype.txt"))]),
            *_warnings(facts["warnings"]),
            f"Next: netcarve pdarts train --arch {shlex.quote(str(folder))} --tmp_data_dir DATA --auxiliary --cutout",
        ]
    accuracy = ", ".join(
        f"{value:.1%} {split} ({facts['samples'][split]:,} pictures)"
        for split, value in facts["accuracy"].items()
        if value is not None
    )
    rows = [
        *_layers(facts),
        ("cost", f"{_cost(facts)}, {facts['latency_ms']:.2g} ms a picture in PyTorch on one CPU thread"),
        ("accuracy", accuracy),
        ("model", f"{folder / 'model' / 'model.py'} (needs only torch and safetensors)"),
    ]
    if (picture := folder / "reconstructions.png").exists():
        rows.append(("picture", f"{picture} (validation pictures beside their reconstructions)"))
    verb = "Trained" if facts["method"] == "train" else "Found and trained"
    return [
        f"{verb} in {format_seconds(facts['seconds'])} ({facts['epochs']:.3g} epochs):",
        *labelled(rows),
        *_warnings(facts["warnings"]),
        f"Next: netcarve predict {shlex.quote(str(folder))} PICTURE...",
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
        return labelled(rows) + [facts[key] for key in ("genotype", "blocks") if key in facts]
    counts = [[*facts["counts"], "class"], *zip(*facts["counts"].values(), facts["classes"])]
    aside = " and ".join(facts["set_aside"])
    return [
        f"{facts['layout']}: {_pictures(facts, len(facts['classes']))}",
        *table(counts),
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
