"""What evaluate, predict and doctor print. `netcarve --help` imports this, so it must not import PyTorch."""

import csv
import sys
from typing import Any

from netcarve.display.accuracy import (
    caution_rows,
    copies_rows,
    lowest_recalls,
    outcome_text,
    target_figures,
    weakest_tags,
)
from netcarve.display.text import Facts, Row, labelled, show
from netcarve.safe_text import csv_cell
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
    on_what = f"on {facts['samples']:,} pictures (split: {facts['split']})"
    if facts["task"] == "classes":
        title = f"Accuracy {_with_interval(facts, 'accuracy')} {on_what}."
        rows = [
            ("balanced", _with_interval(facts, "balanced_accuracy")),
            ("recall", lowest_recalls(facts["classes"], facts["recall"])),
            *caution_rows(facts, "accuracy", "balanced"),
        ]
    else:
        title = f"Measured {on_what}:"
        name = "R²" if facts["task"] == "regression" else "with all tags right"
        rows = [("figures", target_figures(facts, facts["classes"])), *weakest_tags(facts, facts["classes"])]
        rows += copies_rows(facts, name, "")
    if "calibration_error" in facts:
        rows.append(("calibration", f"its probabilities are off by {100 * facts['calibration_error']:.1f} points"))
    rows += _rule_rows(facts["rules"] or {})
    if facts["checked_for"] in _UNCHECKED:
        rows.append(("copies", _UNCHECKED[facts["checked_for"]]))
    return [title, *labelled(rows)]


def _rule_rows(rules: Facts) -> list[Row]:
    rows = [("threshold", f"for {name}: {outcome_text(counts)}") for name, counts in rules.get("recall", {}).items()]
    if rules.get("unknown") is not None:
        rows.append(("unknown", f"{rules['unknown']:.1%} of these pictures, which count as wrong"))
    if "accuracy_without" in rules:
        rows.append(("", f"without the model's thresholds, the accuracy is {rules['accuracy_without']:.2%}"))
    return rows


def show_predictions(rows: list[Facts], /) -> None:
    from netcarve.export.predict import line  # its package imports PyTorch

    show(f"{row['file']}: {line(row)}" for row in rows)


def show_csv(rows: list[Facts], /) -> None:
    tables = [_cells(row) for row in rows]
    header = [name for name, _ in tables[0]] if rows else ["file", "class", "probability"]
    lines: list[list[Any]] = [header, *([value for _, value in cells] for cells in tables)]
    safe = [[csv_cell(cell) if isinstance(cell, str) else cell for cell in line] for line in lines]
    csv.writer(sys.stdout, lineterminator="\n").writerows(safe)


def _cells(row: Facts) -> list[tuple[str, object]]:
    """Return a row's cells with their headings. The last have each class's probability, or each number."""
    cells: Facts = {key: row[key] for key in ("file", "class", "probability", "unknown", "familiarity") if key in row}
    if "labels" in row:
        cells["labels"] = "|".join(row["labels"])
    for rank, entry in enumerate(row.get("top", ()), 1):
        cells |= {f"class_{rank}": entry["class"], f"probability_{rank}": entry["probability"]}
    if "heat_map" in row:
        cells["heat_map"] = row["heat_map"]
    each = row.get("probabilities") or row["values"]
    prefix = "" if cells.keys().isdisjoint(each) else "output_"  # a class may be called "file"
    return [*cells.items(), *((prefix + name, value) for name, value in each.items())]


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
