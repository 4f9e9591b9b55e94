"""Puts a run's result beside the network that it was cut from, for the report and for the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from netcarve.models.cuts.labels import RESOLUTION, some_of
from netcarve.report.cautions import METRIC_KEYS, METRIC_NAMES
from netcarve.report.formatting import milliseconds, percent
from netcarve.report.record import Json
from netcarve.units import format_count

_CAVEATS = {
    "kept": (
        "If the original was trained on some of these pictures, that flatters both.",
        "If it does worse here than you know it to, check --image-size and the normalisation.",
    ),
    "replaced": ("The original is measured with a new linear head, and without any fine-tuning.",),
}


class Comparison(NamedTuple):
    rows: list[tuple[str, str, str]]  # a figure of the original, that of the result, and what they measure
    remarks: list[str]


def comparison(result: Json) -> Comparison | None:
    """Return None for a run that did not start from a trained network."""
    original = result.get("original")
    if not original:
        return None
    remarks = [original["about_head"], *_CAVEATS[original["head"]], *whole_parts(original["stays_whole"])]
    return Comparison(list(_rows(original, result)), [remark for remark in remarks if remark not in result["warnings"]])


def _rows(original: Json, result: Json) -> Iterator[tuple[str, str, str]]:
    key = METRIC_KEYS[result["metric"]]
    for split in ("validation", "test"):
        if original[key][split] is not None:
            yield (
                percent(original[key][split]),
                percent(result[key][split]),
                f"{split} {METRIC_NAMES[result['metric']]}",
            )
    if original["latency_ms"] is not None:
        yield milliseconds(original["latency_ms"]), milliseconds(result["latency_ms"]), "latency"
    yield str(original["resolution"]), str(result["architecture"][RESOLUTION]), "pixels a side"
    yield format_count(original["macs"]), format_count(result["macs"]), "MACs"
    yield format_count(original["params"]), format_count(result["params"]), "parameters"


def whole_parts(reasons: Mapping[str, str]) -> list[str]:
    """Return a sentence for each reason why parts of a network cannot be cut."""
    parts = defaultdict(list)
    for part, reason in reasons.items():
        parts[reason].append(part)
    return [f"Left whole: {some_of(names)}, since {reason}." for reason, names in parts.items()]
