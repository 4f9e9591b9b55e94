"""The lines of export, profile, verify and bench."""

import math
from collections.abc import Iterator
from pathlib import Path

from netcarve import shell
from netcarve.display.text import Facts, Row, labelled, table
from netcarve.export import Target
from netcarve.export.targets.c_source import CSource
from netcarve.export.targets.litert import LiteRt
from netcarve.export.targets.onnx import Onnx
from netcarve.export.targets.web import Web
from netcarve.flags import AnyPath
from netcarve.job.shipping import is_int8
from netcarve.latency.measure import cpu_threads
from netcarve.units import counted, format_bytes, format_count, format_seconds

_NOTABLE_LOSS = 0.02  # of accuracy, by quantising


def exported(about: Facts, folder: Path, targets: list[type[Target]]) -> list[str]:
    """Return what was exported into `folder`. `about` is its model.json."""
    latencies = {target.name: about[target.name]["latency_ms"] for target in targets}
    if "float_latency_ms" in about[targets[-1].name] and not is_int8(about):  # the two were timed in turns
        latencies[Onnx.name] = about[targets[-1].name]["float_latency_ms"]
    rows = []
    advice = []
    for target in targets:
        entry = about[target.name]
        file = f"{folder / entry['file']}, {format_bytes(entry['bytes'])}"
        rows.append((target.name, f"{file}, {latencies[target.name]:.3g} ms a picture"))
        rows += [("", remark) for remark in _remarks(entry, target)]
        advice += _quantisation_advice(target.name, entry) if entry.get("accuracy") is not None else []
        rows += _companion_rows(target, entry, folder)
    runtimes = " and ".join(dict.fromkeys(target.runtime for target in targets))
    threads = cpu_threads(about[targets[0].name]["threads"])
    return [f"Exported, and timed in {runtimes} on {threads}:", *labelled(rows), *advice]


def _remarks(entry: Facts, target: type[Target]) -> Iterator[str]:
    is_quantised = target.quantised or entry.get("precision") == "int8"
    if entry.get("accuracy") is not None:
        accuracy = f"{entry['accuracy']:.1%} {entry['split']} accuracy, against {entry['float_accuracy']:.1%}"
        yield f"{accuracy} ({entry['samples']:,} pictures)"
    elif is_quantised:
        yield "in int8, as the run shipped and tested it"
    if not is_quantised:
        yield f"its scores are within {max(entry['difference'], 1e-7):.1g} of PyTorch's, at batch sizes 1 and 3"


def _companion_rows(target: type[Target], entry: Facts, folder: Path) -> Iterator[Row]:
    if target is Onnx:
        yield "script", f"{folder / 'predict.py'} (needs only ONNX Runtime, NumPy and Pillow)"
    if "operations" in entry:
        yield "input", f"{'x'.join(map(str, entry['input']['shape']))} {entry['input']['type']}, channels last"
        yield "operations", ", ".join(entry["operations"])
    if entry.get("arena_bytes"):
        yield "arena", f"{entry['arena_bytes']:,} bytes, in this machine's LiteRT for Microcontrollers"
    if target is CSource:
        yield "source", f"{folder / 'c'} has model_data.c, model_data.h and example.cpp"
    elif issubclass(target, LiteRt):
        yield "labels", f"{folder / 'labels.txt'}; model.json says how to prepare a picture"
    elif target is Web:
        yield "page", f"python -m http.server --directory {shell.quote(str(folder / 'web'))}"


def _quantisation_advice(name: str, entry: Facts) -> list[str]:
    advice = []
    if entry["accuracy"] < entry["float_accuracy"] - _NOTABLE_LOSS:
        lost = 100 * (entry["float_accuracy"] - entry["accuracy"])
        advice.append(f"Warning: int8 loses {lost:.1f} points of accuracy here.")
    if entry["latency_ms"] > entry.get("float_latency_ms", math.inf):
        how = ", with predict.py --time --int8" if name == "int8" else ""
        advice.append(f"{name} is the slower one on this machine. Time both on your device{how}.")
    return advice


def latency_kit(folder: AnyPath) -> list[str]:
    return [
        f"Wrote {folder}. Copy it to the device, which needs only ONNX Runtime and NumPy, and run there:",
        "  python measure.py",
        "Bring latency-table.json back, and search with it:",
        "  netcarve search DATA --max-latency 5ms --latency-table latency-table.json",
    ]


def trial(event: Facts) -> list[str]:
    """Return the line for an event of `verify`: its plan, or one network's result."""
    if event["event"] == "trials":
        each = format_seconds(event["seconds"]) if event["seconds"] else counted(event["epochs"], "epoch")
        return [
            f"Training {event['count']} networks anew for {each} each, "
            f"and scoring them on {event['samples']:,} {event['split']} pictures:"
        ]
    name = "the pick" if event["picked"] else "random"
    score = "" if event["score"] is None else f", search's score {event['score']:.4g}"
    return [
        f"  {event['number']:>2} of {event['count']}  {name:8}  "
        f"{event['accuracy']:6.1%}  {format_count(event['macs'])} MACs{score}"
    ]


def _tau(facts: Facts) -> str:
    if facts["tau"] is None:
        return "cannot be told: the scores, or the accuracies, are all the same"
    low, high = facts["tau_interval"]
    return f"Kendall's tau {facts['tau']:.2f} (95% interval {low:.2f} to {high:.2f})"


def verified(facts: Facts) -> list[str]:
    count = len([network for network in facts["trials"] if not network["picked"]])
    ranking = f"The search's scores against the accuracy of the {count} random networks: {_tau(facts)}."
    return [ranking, facts["verdict"]]


def against_table(facts: Facts) -> list[str]:
    """Return the lines of `bench --run`."""
    place = f"{facts['better']:.1%} of the {facts['networks']:,} networks within the limits are better"
    extremes = f"the best {facts['best']:.2f}%, the largest {facts['largest']:.2f}%"
    rows = [
        ("pick", f"{facts['code']}: {facts['accuracy']:.2f}%; {place}"),
        ("others", f"{extremes}, a random one {facts['random']:.2f}% on average"),
    ]
    if facts["macs_tau"] is not None:
        ranking = f"{_tau(facts)} over {facts['samples']} networks; MACs alone give {facts['macs_tau']:.2f}"
        rows.append(("ranking", ranking))
    return [f"The {facts['method']} search, by the table's test accuracy:", *labelled(rows)]


def _spread(mean: float, by: float | None) -> str:
    return f"{mean:.3f}" if by is None else f"{mean:.3f} ± {by:.3f}"


def searchers(facts: Facts) -> list[str]:
    """Return the lines of `bench`, with the best searcher first."""
    limited = f", {facts['feasible']:,} within the limits" if facts["feasible"] < facts["architectures"] else ""
    about = [
        ("Table", ", ".join(filter(None, [facts["table"], facts["space"], facts["dataset"]]))),
        ("Networks", f"{facts['architectures']:,}{limited}"),
        ("Best", f"{facts['best']['validation']:.3f} validation, {facts['best']['test']:.3f} test"),
        ("Searches", f"{facts['seeds']:,} for each searcher, of {facts['evaluations']:,} evaluations"),
        *(("Note", note) for note in facts["notes"]),
    ]
    rows = [
        (_spread(r["regret"], r["regret_error"]), f"{r['found_best']:.0%}", _spread(r["test"], r["test_std"]), name)
        for name, r in sorted(facts["searchers"].items(), key=lambda item: item[1]["regret"])
    ]
    return [*labelled(about), "", *table([("Regret ± error", "Found best", "Test ± spread", "Searcher"), *rows])]
