"""Sums up the steps that shrinking.py has finished, as a Markdown table."""

import json
import math
import statistics
from pathlib import Path

from measuring import print_row

STEPS = ("original", "resolution", "pruning", "netcarve")
HEADINGS = ("Task", "Network", "Seeds", "Original", "Lower resolution", "Pruning", "netcarve")


def read_steps(folders: list[Path]) -> dict[str, list[dict]]:
    """Return each step's results, one for each seed. A step that lacks a seed is left out: its mean would mislead."""
    steps = {}
    for step in STEPS:
        files = [folder / f"{step}.json" for folder in folders]
        if all(file.exists() for file in files):
            steps[step] = [json.loads(file.read_text()) for file in files]
    return steps


def mean(results: list[dict], key: str) -> float:
    return statistics.mean(result[key] for result in results)


def describe(step: str, steps: dict[str, list[dict]]) -> str:
    if step not in steps:
        return ""
    results = steps[step]
    if step == "original":
        return f"{mean(results, 'accuracy'):.1%} at {mean(results, 'latency_ms'):.2f} ms"
    return f"{mean(results, 'accuracy'):.1%} at {mean(results, 'latency_ratio'):.2f}x"


def error_ratio(steps: dict[str, list[dict]]) -> float:
    """Return netcarve's error over the better plain way's, each a mean over the seeds."""
    error = 1 - mean(steps["netcarve"], "accuracy")
    plain_error = 1 - max(mean(steps["resolution"], "accuracy"), mean(steps["pruning"], "accuracy"))
    if plain_error == 0:
        return math.inf if error else 1.0
    return error / plain_error


def print_table(folders: dict[tuple[str, str], list[Path]]) -> None:
    """Print a row for each task and network, given the folders of its seeds."""
    headings = (*HEADINGS, "Its seconds", "Points lost", "Error over the better plain way's")
    print_row(*headings)
    print_row(*["---"] * len(headings))
    losses = []
    ratios = []
    for (task, network), seeds in folders.items():
        steps = read_steps(seeds)
        cells = [describe(step, steps) for step in STEPS]
        if "netcarve" in steps:
            losses.append(100 * (mean(steps["original"], "accuracy") - mean(steps["netcarve"], "accuracy")))
            cells += [f"{mean(steps['netcarve'], 'seconds'):.0f}", f"{losses[-1]:.1f}"]
        else:
            cells += ["", ""]
        if len(steps) == len(STEPS):
            ratios.append(error_ratio(steps))
            cells.append(f"{ratios[-1]:.2f}")
        else:
            cells.append("")
        print_row(task, network, len(seeds), *cells)
    if losses:
        print(f"\nPoints lost: {statistics.mean(losses):.1f} on average, and {max(losses):.1f} at most.")
    if ratios:
        overall = math.prod(ratios) ** (1 / len(ratios))
        print(f"Error over the better plain way's: {overall:.2f}, the geometric mean of {len(ratios)} rows.")
