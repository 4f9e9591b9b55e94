"""The lines that describe what came after a run: its exports, and checks of its search."""

from pathlib import Path
from typing import Any

from netcarve.display.text import labelled
from netcarve.latency.measure import Deployment
from netcarve.units import format_bytes, format_count, format_seconds

Facts = dict[str, Any]
_NOTABLE_LOSS = 0.02


def exported(about: Facts, folder: Path, int8: bool) -> list[str]:
    whole, advice = about["onnx"], []
    latency = about["int8"]["float_latency_ms"] if int8 else whole["latency_ms"]
    rows = [
        ("onnx", f"{folder / whole['file']}, {format_bytes(whole['bytes'])}, {latency:.3g} ms a picture"),
        ("", f"its scores are within {max(whole['difference'], 1e-7):.1g} of PyTorch's, at batch sizes 1 and 3"),
    ]
    if small := int8 and about["int8"]:
        accuracy = f"{small['accuracy']:.1%} {small['split']} accuracy, against {small['float_accuracy']:.1%}"
        rows += [
            (
                "int8",
                f"{folder / small['file']}, {format_bytes(small['bytes'])}, {small['latency_ms']:.3g} ms a picture",
            ),
            ("", f"{accuracy} ({small['samples']:,} pictures)"),
        ]
        if small["accuracy"] < small["float_accuracy"] - _NOTABLE_LOSS:
            lost = 100 * (small["float_accuracy"] - small["accuracy"])
            advice.append(f"Warning: int8 loses {lost:.1f} points of accuracy here.")
        if small["latency_ms"] > latency:
            advice.append(
                "int8 is the slower one on this machine. Time both on your device, with predict.py --time --int8."
            )
    rows.append(("script", f"{folder / 'predict.py'} (needs only ONNX Runtime, NumPy and Pillow)"))
    return [f"Exported, and timed in {Deployment(threads=whole['threads'])}:", *labelled(rows), *advice]


def trial(event: Facts) -> list[str]:
    if event["event"] == "trials":
        each = (
            format_seconds(event["seconds"])
            if event["seconds"]
            else f"{event['epochs']} epoch{'s' * (event['epochs'] > 1)}"
        )
        return [
            f"Training {event['count']} networks anew for {each} each, "
            f"and scoring them on {event['samples']:,} {event['split']} pictures:"
        ]
    name, score = (
        "the pick" if event["picked"] else "random",
        "" if event["score"] is None else f", search's score {event['score']:.4g}",
    )
    return [
        f"  {event['number']:>2} of {event['count']}  {name:8}  "
        f"{event['accuracy']:6.1%}  {format_count(event['macs'])} MACs{score}"
    ]


def _tau(facts: Facts) -> str:
    if facts["tau"] is None:
        return "cannot be told: the scores, or the accuracies, are all the same"
    return "Kendall's tau {:.2f} (95% interval {:.2f} to {:.2f})".format(facts["tau"], *facts["tau_interval"])


def verified(facts: Facts) -> list[str]:
    count = sum(not one["picked"] for one in facts["trials"])
    return [
        f"The search's scores against the accuracy of the {count} random networks: {_tau(facts)}.",
        facts["verdict"],
    ]


def against_table(facts: Facts) -> list[str]:
    rows = [
        (
            "pick",
            f"{facts['code']}: {facts['accuracy']:.2f}%; "
            f"{facts['better']:.1%} of the {facts['networks']:,} networks within the limits are better",
        ),
        (
            "others",
            f"the best {facts['best']:.2f}%, the largest {facts['largest']:.2f}%, "
            f"a random one {facts['random']:.2f}% on average",
        ),
    ]
    if facts["macs_tau"] is not None:
        rows.append(
            ("ranking", f"{_tau(facts)} over {facts['samples']} networks; MACs alone give {facts['macs_tau']:.2f}")
        )
    return [f"The {facts['method']} search, by the table's test accuracy:", *labelled(rows)]
