"""The lines that describe a run's settings and result, data, and an architecture."""

import math
from collections.abc import Iterator
from pathlib import Path

from netcarve import shell
from netcarve.display.accuracy import (
    caution_rows,
    copies_rows,
    lowest_recalls,
    target_figures,
    weakest_rows,
    weakest_tags,
)
from netcarve.display.text import Facts, Row, labelled, table, warning_lines
from netcarve.latency.measure import Deployment
from netcarve.models.catalogue import space_called
from netcarve.models.cuts.labels import some_of
from netcarve.report import cautions
from netcarve.report.original import comparison, whole_parts
from netcarve.report.selection import candidate_name, reasons, tried_table
from netcarve.units import counted, format_count, format_seconds

_NARROW_INTERVAL = 0.03
_POINTS_SHOWN = 5
_CLEARLY_CHEAPER = 0.85


def _pictures(facts: Facts, classes: int) -> str:
    channels, height, width = facts["input_shape"]
    colours = {1: "gray", 3: "RGB"}.get(channels, f"{channels} channels")
    counts = ", ".join(f"{count:,} {split}" for split, count in facts["samples"].items())
    return f"{cautions.counted_outputs(classes, facts.get('task'))}, {height}x{width} {colours}; {counts}"


def _cost(facts: Facts) -> str:
    return f"{format_count(facts['macs'])} MACs, {format_count(facts['params'])} parameters"


def _layers(facts: Facts) -> list[Row]:
    return space_called(facts["space"]).info.describe(facts["architecture"])


def _device(runtime: Facts, devices: list[str]) -> str:
    text = f"{runtime['device']}, {runtime['precision']}"
    threads = counted(runtime["threads"], "thread")
    if runtime["processes"] > 1:
        text = f"{runtime['processes']} processes on {', '.join(dict.fromkeys(devices))}; {runtime['precision']}"
        threads += " each"
    if runtime["device"] == "cpu":
        is_native = runtime["kernels"] != "plain"
        text += f", {threads}, {runtime['kernels'] if is_native else 'PyTorch'} kernels"
    return text


def _recipe_rows(facts: Facts) -> list[Row]:
    batch = f"batch {facts['batch_size']}"
    processes = facts["runtime"]["processes"]
    if processes > 1:
        batch = f"global {batch}, {math.ceil(facts['batch_size'] / processes)} to a process"
    return [("recipe", f"{batch}; augmentation: {facts['augmentation']}"), ("memory", facts["memory"])]


def settings(facts: Facts) -> list[str]:
    rows = [("data", _pictures(facts["data"], facts["data"]["classes"])), *facts["data"]["description"]]
    if facts["method"] not in ("auto", "carve", "train", "fine_tune", "update"):
        rows.append(("method", f"{facts['method']} in the {facts['space']} space"))
    rows += [
        ("inputs", f"{Path(facts['folder'], 'inputs.png')} shows them as the network sees them"),
        ("limit", facts["limits"]),
        ("budget", format_seconds(facts["time"]) if facts["time"] else counted(facts["epochs"], "epoch")),
        ("device", _device(facts["runtime"], facts["devices"])),
    ]
    if facts["method"] != "auto":  # which has yet to choose them
        rows += _recipe_rows(facts)
    return [*facts["notes"], f"Run folder: {facts['folder']}", *labelled(rows)]


def tried(facts: Facts, metric_name: str) -> list[str]:
    of_probe = metric_name.removeprefix("balanced ")
    how = {"probe": f"{of_probe} of a probe on its frozen features", "trial": f"{metric_name} after a short training"}
    return [f"Tried {candidate_name(facts)}: {facts['accuracy']:.1%} {how[facts['by']]}."]


def chosen(facts: Facts) -> list[str]:
    picked = [row for row in facts["selection"]["tried"] if row["picked"]]
    name = candidate_name(picked[0]) if picked else "a network from scratch"
    return [f"Chose {name}.", *labelled([("precision", facts["runtime"]["precision"]), *_recipe_rows(facts)])]


def _selection(facts: Facts) -> list[str]:
    selection = facts.get("selection")
    if not selection:
        return []
    lines = [line.rstrip() for line in table(tried_table(selection, facts["metric"]))] if selection["tried"] else []
    return ["How it was chosen:", *lines, *(f"  {reason}" for reason in reasons(selection))]


def stage(facts: Facts) -> list[str]:
    parts = [f"{value} {name}" for name, value in facts["options"].items() if name != "partial"]
    parts += [f"{facts['candidates']} candidates to a choice", f"{format_count(facts['weights'])} weights"]
    title = f"Stage {facts['stage']} of {facts['stages']}" if facts["stages"] > 1 else "Supernet"
    return [f"{title}: {', '.join(parts)}."]


def _figure(facts: Facts, key: str, split: str) -> str:
    """Return one accuracy, with its 95% interval unless that is narrow."""
    details = f"{facts['samples'][split]:,} pictures"
    low, high = facts[f"{key}_interval"][split]
    if high - low > _NARROW_INTERVAL:
        details += f"; 95% interval {low:.0%} to {high:.0%}"
    text = f"{facts[key][split]:.1%} {split} ({details})"
    is_early = split == "validation" and facts.get("trained_on_validation")
    return f"{text}, part-way, before they joined the training" if is_early else text


def _target_rows(facts: Facts, splits: list[str]) -> Iterator[Row]:
    for split in splits:
        figures = cautions.of_split(facts, split)
        is_early = split == "validation" and facts.get("trained_on_validation")
        pictures = f"{facts['samples'][split]:,} pictures" + (", before they joined the training" if is_early else "")
        yield split, f"{target_figures(figures, facts['classes'])} ({pictures})"
        if split == splits[-1]:
            yield from weakest_tags(figures, facts["classes"])
            yield from copies_rows(figures, f"{split} {cautions.METRIC_NAMES[facts['metric']]}", facts["metric"])


def _accuracy_rows(facts: Facts) -> Iterator[Row]:
    splits = [split for split, value in facts["accuracy"].items() if value is not None]
    if not splits and facts["method"] == "update":
        yield "accuracy", "not known, for lack of a test split. netcarve evaluate measures it on other pictures"
    if facts.get("task", "classes") != "classes":
        yield from _target_rows(facts, splits)
        return
    for split in splits:
        yield "accuracy" if split == splits[0] else "", _figure(facts, "accuracy", split)
    if splits and facts["metric"] == "balanced":
        for split in splits:
            yield "balanced" if split == splits[0] else "", _figure(facts, "balanced_accuracy", split)
        yield "recall", f"{lowest_recalls(facts['classes'], facts['recall'][splits[-1]])} ({splits[-1]})"
    if splits:
        figures = cautions.of_split(facts, splits[-1])
        if facts["metric"] != "balanced":
            yield from weakest_rows(figures, facts["classes"], splits[-1])
        yield from caution_rows(figures, f"{splits[-1]} accuracy", facts["metric"])


def _latency_rows(facts: Facts) -> list[Row]:
    deployment = Deployment(facts["latency_runtime"], facts["latency_threads"])
    measured = f"{facts['latency_ms']:.3g} ms a picture in {deployment}"
    if typical := facts.get("typical_latency_ms"):
        measured = f"{facts['latency_ms']:.3g} ms a picture at best and {typical:.3g} typically, in {deployment}"
    if predicted := facts.get("predicted_latency_ms"):
        text = f"about {predicted:.3g} ms on the table's device: a prediction, to check with predict.py --time"
        return [("latency", text), ("", f"{measured}, on this machine")]
    if facts.get("ram_bytes"):
        return [
            ("RAM", f"{facts['ram_bytes']:,} bytes of tensor arena, in this machine's LiteRT for Microcontrollers"),
            ("flash", f"{facts['flash_bytes']:,} bytes, without the runtime's code"),
        ]
    return [("latency", measured)]


def _about_int8(facts: Facts) -> str:
    """Say which of the figures are the int8 file's. One from part-way through the training is not."""
    if not facts.get("trained_on_validation"):
        return "in int8, and the file whose latency and accuracy these are"
    if facts["accuracy"]["test"] is not None:
        return "in int8, and the file whose latency and test accuracy these are"
    return "in int8. The latency is this file's; `netcarve evaluate` measures its accuracy on new pictures"


def _file_rows(facts: Facts, folder: Path) -> Iterator[Row]:
    yield "model", f"{folder / 'model' / 'model.py'} (needs only torch and safetensors)"
    if facts.get("target"):
        yield "", f"{folder / 'model' / 'model.tflite'}, in {facts['precision']}, with labels.txt"
        yield "", f"{folder / 'model' / 'model.onnx'}, which rounds as that does, with predict.py"
    elif (folder / "model" / "model.onnx").exists():
        remark = f": {_about_int8(facts)}" if facts.get("precision") == "int8" else ""
        yield "", f"{folder / 'model' / 'model.onnx'}, with predict.py{remark}"
    yield "report", str(folder / "report.html")
    if (folder / "reconstructions.png").exists():
        yield "picture", f"{folder / 'reconstructions.png'} (validation pictures beside their reconstructions)"


def _is_clearly_cheaper(point: Facts, other: Facts) -> bool:
    return any(point.get(key, 1) < _CLEARLY_CHEAPER * other.get(key, 1) for key in ("macs", "params", "latency_ms"))


def _point_row(point: Facts, metric: str) -> Row:
    text = _cost(point)
    if "latency_ms" in point:
        text += f", about {point['latency_ms']:.2g} ms"
    if point["estimated_accuracy"]:
        text += f", an estimated {point['estimated_accuracy']:.0%} validation {cautions.plain_name(metric)}"
    return f"ID {point['id']}", text


def _front(front: list[Facts], quoted: str, metric: str) -> list[str]:
    """Return lines for some of the other points of the front, each clearly cheaper than the one before."""
    points: list[Facts] = []
    for point in reversed(front):
        is_cheaper = not points or _is_clearly_cheaper(point, points[-1])
        if point["picked"] or (is_cheaper and len(points) < _POINTS_SHOWN):
            points.append(point)
    rows = [_point_row(point, metric) for point in points if not point["picked"]]
    return [f"Other points of the front, for `netcarve export {quoted} --pick ID`:", *labelled(rows)] if rows else []


def _beside_original(facts: Facts) -> list[str]:
    compared = comparison(facts)
    if compared is None:
        return []
    lines = table([("original", "result", ""), *compared.rows])
    return ["Beside the original:", *(line.rstrip() for line in lines), *(f"  {remark}" for remark in compared.remarks)]


def result(facts: Facts, folder: Path) -> list[str]:
    """Return the summary of a finished run, from its result.json."""
    quoted = shell.quote(str(folder))
    rows = [*_layers(facts), ("cost", _cost(facts))]
    warnings = warning_lines(facts["warnings"])
    if not facts["trained"]:
        if "genotype" in facts:
            rows.append(("genotype", str(folder / "genotype.txt")))
        command = f"train DATA --arch {quoted}"
        if (folder / "log.txt").exists():
            command = f"pdarts train --arch {quoted} --tmp_data_dir DATA --auxiliary --cutout"
        return [
            f"Found in {format_seconds(facts['seconds'])}:",
            *labelled(rows),
            *warnings,
            f"Next: netcarve {command}",
        ]
    rows += [*_latency_rows(facts), *_accuracy_rows(facts), *_file_rows(facts, folder)]
    if weights := facts["pretrained"]:
        rows.append(("weights", f"fine-tuned from {weights['source']} (licence: {weights['licence']})"))
    if teacher := (facts.get("selection") or {}).get("teacher"):
        rows.append(("teacher", f"{teacher['source']} (licence: {teacher['licence']})"))
    verb = {"train": "Trained", "fine_tune": "Trained", "update": "Updated"}.get(facts["method"], "Found and trained")
    return [
        f"{verb} in {format_seconds(facts['seconds'])} ({facts['epochs']:.3g} epochs):",
        *labelled(rows),
        *_beside_original(facts),
        *_selection(facts),
        *_front(facts["front"], quoted, facts["metric"]),
        *warnings,
        f"Next: netcarve export {quoted} --format c"
        if facts.get("target") == "micro"
        else f"Next: netcarve predict {quoted} PICTURE...",
    ]


def _quality_rows(facts: Facts) -> Iterator[Row]:
    smallest, median, largest = ("x".join(map(str, size)) for size in facts["sizes"].values())
    yield (
        "sizes",
        f"all {median}" if smallest == largest else f"from {smallest} to {largest}, with a median of {median}",
    )
    if ratio := facts["imbalance"]:
        yield "imbalance", "none" if ratio == 1 else f"the largest class is {ratio:.3g} times the smallest"
    copies = facts["duplicates"]
    names = {"all": "pictures with exact copies", "across_splits": "across splits", "across_classes": "across classes"}
    counts = ", ".join(f"{name}: {len(copies[key]):,}" for key, name in names.items())
    yield "duplicates", counts if copies["all"] else "none"
    if facts["mirror"] is not None:
        yield "mirroring", "suits these pictures" if facts["mirror"] else "does not suit these pictures"


def _what_can_be_cut(model: Facts) -> list[str]:
    shape = "x".join(map(str, model["input_shape"]))
    choices = {
        "resolution": [str(side) for side in model["resolutions"]],
        "end after": model["ends"],
        "blocks": model["blocks"],
        "widths": model["groups"],
    }
    rows = [(name, some_of(values)) for name, values in choices.items() if values]
    return [
        f"{model['source']} has {_cost(model)} for {shape} inputs. What can be cut (--json lists it all):",
        *labelled(rows),
        *(whole_parts(model["stays_whole"]) or ["Nothing has to be left whole."]),
    ]


def inspection(facts: Facts, target: str) -> list[str]:
    """Return the lines of `netcarve inspect`, for a run, an architecture or data."""
    if facts["kind"] == "run":
        if facts["finished"]:
            return result(facts, Path(target))
        return [f"An unfinished run. Carry on with: netcarve resume {shell.quote(target)}"]
    if facts["kind"] == "architecture":
        rows = _layers(facts)
        if "macs" in facts:
            task = f"{'x'.join(map(str, facts['input_shape']))} inputs and {facts['classes']} classes"
            rows.append(("cost", f"{facts['macs']:,} MACs, {facts['params']:,} parameters for {task}"))
        return labelled(rows) + [facts[key] for key in ("genotype", "blocks", "cell", "code") if key in facts]
    lines = [f"{facts['layout']}: {_pictures(facts, len(facts['classes']))}"]
    lines += table(
        [[*facts["counts"], cautions.OUTPUT_NOUNS[facts["task"]][0]], *zip(*facts["counts"].values(), facts["classes"])]
    )
    described = [row for row in facts["description"].items() if row[0] != "classes"]  # the table has those
    lines += labelled([*described, *_quality_rows(facts)])
    lines += warning_lines(facts["warnings"])
    return lines + _what_can_be_cut(facts["model"]) if "model" in facts else lines
