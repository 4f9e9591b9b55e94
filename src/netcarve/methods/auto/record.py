"""Says what a selection tried and why its winner won, for result.json, the summary and the report."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import PurePath
from typing import Any

from netcarve.methods import fronts
from netcarve.methods.auto import symmetry
from netcarve.methods.auto.candidate import SCRATCH, Candidate, FineTuning
from netcarve.methods.auto.checks import LEAST_INT8_SPEEDUP, Checks
from netcarve.methods.auto.lessons import Verdict
from netcarve.methods.auto.probes import Probes
from netcarve.methods.auto.recipes import ALL_STAGES
from netcarve.methods.scoreboard import Scoreboard
from netcarve.training.teaching import Lessons

_FLIP_WORDS = {"mirror": "mirrored", "vflip": "upside down", "turn": "turned"}


@dataclass(frozen=True)
class Findings:
    """All that a finished selection knows. Some parts need a backbone, and some a teacher."""

    winner: Candidate
    evidence: symmetry.Evidence
    verdict: Verdict | None
    lessons: Lessons | None
    probes: Probes | None = None
    trials: Scoreboard = field(default_factory=Scoreboard)
    checks: Checks | None = None


def record(findings: Findings, fine_tuning: FineTuning | None) -> dict[str, Any]:
    """Return the "selection" of result.json."""
    probes = findings.probes
    in_trials = [Candidate(**key) for key in findings.trials.ranking()]
    tried = dict.fromkeys([findings.winner, *in_trials, *probes.ranking()] if probes and probes.board else [])
    weights = [probes.backbones[findings.winner.start].space.pretrained.about] if probes and fine_tuning else []
    teacher = findings.verdict.about if findings.verdict and findings.lessons else None
    reasons = [_why_it_won(findings), *_about_int8(findings)]
    reasons += [*_about_recipe(findings, fine_tuning), *_about_teacher(findings, fine_tuning)]
    return {
        "tried": [_row(candidate, findings) for candidate in tried],
        "reasons": reasons,
        "symmetries": symmetry.symmetries(findings.evidence) if findings.evidence else None,
        "teacher": teacher,
        "weights": weights + ([teacher] if teacher else []),
    }


def _row(candidate: Candidate, findings: Findings) -> dict[str, Any]:
    row = asdict(candidate) | {"picked": candidate == findings.winner}
    if trial := findings.trials.scores.get(candidate.key):
        row |= {"trial_accuracy": trial.accuracy, "trial_loss": trial.loss}
    if findings.probes and candidate.start != SCRATCH:
        row |= _costs(candidate, findings.probes)
        probe = findings.probes.score(candidate)
        row |= {"probe_accuracy": probe.accuracy, "probe_error": probe.loss}
        row["epochs"] = round(findings.probes.pace(candidate).epochs, 1)
    return row


def _costs(candidate: Candidate, probes: Probes) -> dict[str, Any]:
    backbone = probes.backbones[candidate.start]
    architecture = probes.architecture(candidate)
    costs: dict[str, Any] = backbone.space.cost(architecture)._asdict()
    if latency := backbone.latency(architecture, candidate.precision):
        costs["latency_ms"] = float(f"{latency:.4g}")
    return costs


def _why_it_won(findings: Findings) -> str:
    winner, probes, trials = findings.winner, findings.probes, findings.trials
    if probes is None:
        return "Training from scratch, since no pretrained network was tried."
    if trials:
        is_best = trials.scores[winner.key].loss == min(score.loss or 0 for score in trials.scores.values())
        if is_best:
            return "The winner had the lowest loss after a short trial, on pictures that it had not trained on."
        if winner.start == SCRATCH:
            return "The winner trailed in its short trial, but a network from scratch gains far more from the full run."
        return "Another candidate had a lower loss after a short trial, but by too little to outweigh the rest."
    if winner.start == SCRATCH:
        return "Training from scratch, since no pretrained network fits the limits."
    within = [candidate for candidate in probes.ranking() if candidate == winner or probes.fits(candidate)]
    if len(within) == 1:
        return "The winner is the only candidate within the limits."
    if winner == min(within, key=lambda candidate: (probes.score(candidate).loss or 0) * probes.harm(candidate)):
        return "Of the candidates within the limits, the winner's frozen features give the least squared error."
    return "Another candidate's frozen features give less squared error, but the winner should gain more from training."


def about_speedup(network: str, speedup: float) -> str:
    verdict = "enough to allow a larger one" if speedup >= LEAST_INT8_SPEEDUP else "too little to be of use"
    return f"In int8, {network} measured {speedup:.2g} times as fast as in floats, {verdict}."


def _about_int8(findings: Findings) -> Iterator[str]:
    if findings.checks is None or findings.probes is None:
        return
    for source, speedup in findings.checks.int8_speedups.items():
        yield about_speedup(PurePath(source).name, speedup)
    for source, harm in findings.probes.int8_harms.items():
        yield f"int8 adds {harm - 1:.0%} to the squared error of {PurePath(source).name}."


def _about_recipe(findings: Findings, fine_tuning: FineTuning | None) -> Iterator[str]:
    if not findings.evidence:
        return
    passed = symmetry.symmetries(findings.evidence)
    failed = [name for name in symmetry.FLIPS if name in findings.evidence and name not in passed]
    parts = [f"look as usual {' and '.join(_FLIP_WORDS[name] for name in passed)}"] if passed else []
    if failed:
        parts.append(f"{'not' if passed else 'do not look as usual'} {_FLIP_WORDS[failed[0]]}")
    yield f"The pictures {', but '.join(parts)}."
    if fine_tuning:
        kept, _ = findings.evidence["crop"]
        recipe = fine_tuning.recipe
        yield f"Cropping them leaves a classifier {min(kept, 1):.0%} of its lead over guessing."
        if fine_tuning.frozen_stages == ALL_STAGES:
            yield "There is time to fit only its head. With more, its last stages would train too."
        else:
            yield f"It trains from stage {fine_tuning.frozen_stages + 1} on, at a rate of {recipe.rate:.2g}."
        if fine_tuning.dropout:
            yield f"Since the set is small, {fine_tuning.dropout:.0%} of the channels drop out between stages."
        if recipe.rounds > 1:
            yield f"There is time to train it {recipe.rounds} times from the same start, and to average the weights."


def _about_teacher(findings: Findings, fine_tuning: FineTuning | None) -> Iterator[str]:
    verdict = findings.verdict
    if verdict is None:
        return
    evidence = f"its features classify {verdict.accuracy:.0%} of {verdict.pictures} pictures rightly"
    if verdict.backbone_accuracy is not None:
        evidence += f", and the best backbone's {verdict.backbone_accuracy:.0%}"
    source = verdict.about["source"]
    if findings.lessons and fine_tuning and fine_tuning.frozen_stages == ALL_STAGES:
        yield f"{source} can only label pictures, since no stage trains that could learn its features: {evidence}."
    elif findings.lessons:
        yield f"{source} teaches on {len(findings.lessons.positions):,} pictures: {evidence}."
    else:
        yield f"{source} does not teach, since it has no clear lead: {evidence}."


def front(winner: Candidate, probes: Probes) -> list[dict[str, Any]]:
    """Return the winner, and the probed candidates within the limits that no cheaper one beat."""
    best = probes.score(winner)
    points = []
    for number, (key, score) in enumerate(probes.board.scores.items()):
        candidate = Candidate(**key)
        if score is best or probes.fits(candidate):
            point = {"id": number, "architecture": score.details["architecture"], "precision": candidate.precision}
            point |= _costs(candidate, probes)
            point |= {"supernet_accuracy": score.accuracy, "score": score.value, "picked": score is best}
            points.append(point | {"error_ratio": math.exp(min(best.value - score.value, 10))})
    limits = probes.backbones[winner.start].space.limits
    measure = "latency_ms" if limits.latency_ms else "params" if limits.params and not limits.macs else "macs"
    unbeaten = fronts.pareto_front(points, lambda point: point[measure], lambda point: point["score"])
    return sorted((point for point in points if point["picked"] or point in unbeaten), key=lambda point: point[measure])
