"""What evaluate, predict and doctor print. `netcarve --help` imports this, so it must not import PyTorch."""

import csv
import sys

from netcarve.display.accuracy import caution_rows, lowest_recalls
from netcarve.display.text import Facts, csv_cell, labelled, show
from netcarve.units import format_bytes

_UNCHECKED = {
    "some near-duplicates": "a sample suggests more than were sought, which --near-duplicates seeks",
    "exact copies": "only exact copies of training pictures were looked for",
    "nothing": "not looked for: the run's data is not where it was",
}


def _with_interval(facts: Facts, key: str) -> str:
    low, high = facts[f"{key}_interval"]
    return f"{facts[key]:.2%} (95% interval {low:.1%} to {high:.1%})"


def evaluation(facts: Facts) -> list[str]:
    rows = [
        ("balanced", _with_interval(facts, "balanced_accuracy")),
        ("recall", lowest_recalls(facts["classes"], facts["recall"])),
        *caution_rows(facts, "accuracy", "balanced"),
    ]
    if facts["checked_for"] in _UNCHECKED:
        rows.append(("copies", _UNCHECKED[facts["checked_for"]]))
    accuracy = _with_interval(facts, "accuracy")
    return [f"Accuracy {accuracy} on {facts['samples']:,} pictures (split: {facts['split']}).", *labelled(rows)]


def show_predictions(rows: list[Facts], /) -> None:
    show(f"{row['file']}: {row['class']} ({row['probability']:.0%})" for row in rows)


def show_csv(rows: list[Facts], /) -> None:
    cells = [(csv_cell(row["file"]), csv_cell(row["class"]), row["probability"]) for row in rows]
    csv.writer(sys.stdout, lineterminator="\n").writerows([("file", "class", "probability"), *cells])


def machine(facts: Facts) -> list[str]:
    rows = list(facts["versions"].items())
    for device in facts["devices"]:
        precision = "bfloat16" if device["bfloat16"] else "no bfloat16"
        rows.append((device["device"], f"{device['name']}, {format_bytes(device['free_bytes'])} free, {precision}"))
    rows += [("auto", f"picks {facts['auto_device']}"), ("kernels", facts["kernels"])]
    problems = [f"Problem: {problem}" for problem in facts["problems"]]
    return labelled(rows) + (problems or ["No problems found."])


def check_line(row: Facts) -> str:
    status = "FAILED" if row["status"] == "failed" else row["status"]
    return f"{status:7} {row['name']:34} {row['summary']}"


def check_summary(facts: Facts, out: str) -> list[str]:
    failed = [row["name"] for row in facts["checks"] if row["status"] == "failed"]
    device = f"{facts['runtime']['device']} ({facts['device_name']})"
    problems = [f"Problem: {problem}" for problem in facts["problems"]]
    if failed:
        return [*problems, f"{device} failed {len(failed)} of the checks. Attach {out} to a bug report."]
    return [*problems, f"{device} passed{' the quick checks' if facts['quick'] else ''}. The report is {out}"]
