"""The lines of calibrate, compare and inspect --suspects."""

from collections.abc import Iterator

from netcarve.display.accuracy import outcome_text
from netcarve.display.text import Facts, Row, labelled, table, warning_lines
from netcarve.units import format_count

_SUSPECTS_SHOWN = 10
_METRICS = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "mae": "mean error"}


def calibrated(facts: Facts) -> list[str]:
    if facts["source"] is None:
        return [f"The model has no thresholds, and a temperature of {facts['temperature']:g}."]
    count = f"{facts['samples']:,}"
    sources = {
        "data": f"{count} pictures that the model has not trained on",
        "validation": f"the {count} validation pictures, which the model has not trained on",
        "cross-validation": f"{count} pictures, each scored by a like model that trained without it",
    }
    rows = [("temperature", f"{facts['temperature']:g}"), *_rule_rows(facts)]
    lines = [f"Calibrated on {sources[facts['source']]}:", *labelled(rows)]
    if facts["source"] == "cross-validation" and (facts["recall"] or facts["unknown"]):
        lines.append(
            "The promise is exact for those models, and as a rule cautious for this one. --held-out makes it exact."
        )
    return [*lines, *warning_lines(facts["warnings"]), "netcarve predict and model/predict.py now decide by this."]


def _rule_rows(facts: Facts) -> Iterator[Row]:
    test = facts["test"] or {}
    for name, rule in facts["recall"].items():
        promise = f"at least {100 * rule['recall']:g}% of {name}, with {100 * rule['confidence']:g}% confidence"
        yield "recall", f"{promise}: it is the answer from a probability of {100 * rule['threshold']:.3g}%"
        yield "with that", outcome_text(rule["with"])
        yield "without", outcome_text(rule["without"])
        if test:
            yield "test split", outcome_text(test["recall"][name])
    if rule := facts["unknown"]:
        yield "unknown", f"loses about {100 * rule['share']:g}% of familiar pictures"
        if test:
            yield "test split", f"loses {test['unknown']:.1%} of its {test['samples']:,}"


def compared(facts: Facts) -> list[str]:
    metric = facts["metric"]
    first, *later = facts["runs"]
    rows = [("MACs", "parameters", "latency", _METRICS[metric], "run")]
    for run in facts["runs"]:
        figure = f"{run[metric]:.4g}" if metric == "mae" else f"{run[metric]:.1%}"
        costs = format_count(run["macs"]), format_count(run["params"]), f"{run['latency_ms']:.3g} ms"
        rows.append((*costs, figure, run["run"]))
    lines = [f"On the {facts['samples']:,} pictures that are new to all of these runs:", *table(rows)]
    for run in later:
        amounts = [run["difference"], *run["difference_interval"]]
        difference, low, high = (f"{x:+.3g}" if metric == "mae" else f"{100 * x:+.1f}" for x in amounts)
        unit = "in mean error" if metric == "mae" else "points"
        evidence = f"{difference} {unit} (95% interval {low} to {high}; p = {run['p_value']:.2g})"
        if run["verdict"] == "noise":
            lines.append(f"{run['run']} cannot be told from {first['run']}: its {evidence} may be noise.")
        else:
            lines.append(f"{run['run']} is {run['verdict']} than {first['run']}, by {evidence}.")
    return lines + warning_lines(facts["warnings"])


def suspects(facts: Facts) -> list[str]:
    found = facts["suspects"]
    lines = [f"A model that did not train on them contradicts {len(found):,} of the {facts['samples']:,} labels."]
    if found:
        rows = [(f"{row['doubt']:.1%}", row["label"], row["suggested"], row["file"]) for row in found[:_SUSPECTS_SHOWN]]
        lines += table([("doubt", "label", "suggested", "file"), *rows])
        lines.append("The further down the list, the more often it is the model that is wrong.")
    files = [("all", facts["table"]), ("pictures", facts["report"])]
    return lines + labelled(files) + warning_lines(facts["warnings"])
