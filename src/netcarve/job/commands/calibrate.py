"""netcarve calibrate: sets a model's thresholds, from pictures that the model which scored them has not trained on."""

import io
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from netcarve import storage
from netcarve.data.dataset import CLASSES, REGRESSION, Dataset, Split
from netcarve.data.names import listing
from netcarve.data.read_options import Progress, ReadOptions
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.export import predict
from netcarve.files import checksum, write_bytes
from netcarve.job import diagnosis, familiarity, resources, thresholds
from netcarve.job.commands.evaluate import decided, is_positive, outcome
from netcarve.job.commands.report import write_report
from netcarve.job.cross_validation import cross_validate
from netcarve.job.decision import fit_temperature, with_temperature, write_decision
from netcarve.job.figures import seen_in
from netcarve.job.folder import RunFolder
from netcarve.job.labelled_data import LabelledData, trained_splits
from netcarve.job.reopening import own_data
from netcarve.job.run import Run
from netcarve.job.settings import Settings
from netcarve.job.stored_model import StoredModel, open_model
from netcarve.storage.schemas import DIAGNOSIS
from netcarve.tasks.base import BuiltInTask

_ENOUGH_FOR_UNKNOWN = 10  # times the fewest pictures, in a validation split that is to save a cross-validation


class Wishes(NamedTuple):
    """What a model's rules are to achieve."""

    recall: dict[str, tuple[float, float]]  # a recall and the confidence in it, by class
    unknown: float | None  # the share of familiar pictures that may be lost


class _Sample(NamedTuple):
    """Pictures with scores from a model that has not trained on them.

    Attributes:
        source: "data", "validation" or "cross-validation".
        similarities: To that model's training pictures, if a rule for unknown pictures is wanted.
    """

    source: str
    pictures: Split
    scores: Tensor
    similarities: Tensor | None


def calibrate(
    run: Run,
    wishes: Wishes,
    reset: bool,
    held_out: Any,
    data: Any,
    device: str,
    objects: dict[str, Any],
    progress: Progress,
) -> dict[str, Any]:
    """Add the rules to the model, or with `reset` put them in place of its own. Return what they do."""
    runtime = resources.choose_runtime(device, True)
    folder = RunFolder(run.absolute_path)
    run.require_model()
    folder.require_started()
    with folder.locked("Wait for it."), runtime.applied():
        model = open_model(run)
        wishes = wishes if reset else _with_earlier(wishes, model.decision)
        _require_possible(wishes, model)
        calibrator = _Calibrator(run, model, wishes, runtime, progress, objects)
        facts = calibrator.run(held_out, data, reset)
        write_report(RunFolder(run.path))
    return facts


def _with_earlier(wishes: Wishes, decision: Mapping[str, Any]) -> Wishes:
    earlier = {name: (rule["recall"], rule["confidence"]) for name, rule in decision.get("recall", {}).items()}
    return Wishes(earlier | wishes.recall, wishes.unknown or (decision.get("unknown") or {}).get("share"))


def _require_possible(wishes: Wishes, model: StoredModel) -> None:
    task = model.task
    if task.label_kind == REGRESSION:
        raise InputError("This model gives numbers, so it has no probabilities to calibrate and no thresholds to set.")
    if strangers := [name for name in wishes.recall if name not in task.classes]:
        raise InputError(f"The model has no class {strangers[0]!r}. Give --recall one of {listing(task.classes, 20)}.")
    if task.label_kind == CLASSES and len(wishes.recall) > 1:
        raise InputError(
            f"A picture has one class, so only one can be promised a recall, not {listing(list(wishes.recall))}."
            " Give one, with --reset if the model has another already."
        )
    if wishes.unknown and task.label_kind != CLASSES:
        raise InputError("--unknown is for one class to a picture. This model gives no tag to what it does not know.")
    if wishes.unknown:
        model.load(with_features=True)  # refuses a network that has none


class _Calibrator:
    def __init__(
        self,
        run: Run,
        model: StoredModel,
        wishes: Wishes,
        runtime: Runtime,
        progress: Progress,
        objects: dict[str, Any],
    ) -> None:
        assert model.settings
        self.finished, self.model, self.wishes = run, model, wishes
        self.runtime, self.progress = runtime, progress
        self.folder = RunFolder(run.absolute_path)
        self.settings: Settings = replace(model.settings, request=replace(model.settings.request, objects=objects))
        self.task = model.task
        self.warnings: list[str] = []
        self.familiar = np.zeros((0, 0), np.float16)

    def run(self, held_out: Any, data: Any, reset: bool) -> dict[str, Any]:
        wishes = self.wishes
        decision: dict[str, Any] = {"temperature": self.task.temperature, "recall": {}, "unknown": None}
        facts: dict[str, Any] = {"source": None, "samples": 0, "recall": {}, "unknown": None, "test": None}
        needs_pictures = any(wishes) or held_out is not None or not reset
        own = None
        if needs_pictures and (held_out is None or wishes.unknown):
            own = own_data(self.folder, self.settings, data, self.runtime, self.progress)
        if needs_pictures:
            sample = self._sample(held_out, own)
            decision, found = self._decide(sample)
            facts |= found | {"source": sample.source, "samples": len(sample.pictures)}

        if decision["unknown"]:
            write_bytes(self.model.folder / predict.FAMILIAR, _as_npy(self.familiar))
        write_decision(self.folder, decision)
        if not decision["unknown"]:
            (self.model.folder / predict.FAMILIAR).unlink(missing_ok=True)
        self._redraw_curve(facts["recall"])
        if own and len(own.test) and any(wishes):  # only now, so that it can have chosen nothing
            model = open_model(self.finished)
            _, rules = decided(model, model.task, own.test, self.runtime.device)
            facts["test"] = {"samples": len(own.test), **(rules or {})}
        return {"temperature": decision["temperature"], **facts, "warnings": self.warnings}

    # The pictures.

    def _sample(self, held_out: Any, own: Dataset | None) -> _Sample:
        """Prefer pictures that the model itself has not trained on, since only their bounds are exact."""
        if held_out is not None:
            pictures = self._new_pictures(held_out)
            self._require_enough(pictures, "--held-out has, that are new to the run,")
            return self._scored_by_model("data", pictures, own)
        assert own
        if "validation" not in trained_splits(self.finished):
            pictures = own.validation.take(~seen_in(own.validation, [own.train]))
            if len(pictures) and not self._shortage(pictures, _ENOUGH_FOR_UNKNOWN):
                return self._scored_by_model("validation", pictures, own)
        self._require_enough(own.labelled, "the run has, outside its test split,")
        found = cross_validate(self.finished, self.settings, own, self.runtime, self.progress)
        if self.settings.request.model:
            self.warnings.append(
                "If --model had trained on these pictures, the thresholds are too bold. Give --held-out."
            )
        self._remember_familiar(own)
        return _Sample("cross-validation", own.labelled, *found)

    def _new_pictures(self, data: Any) -> Split:
        labelled = LabelledData(self.finished, self.model, data, ReadOptions(progress=self.progress), self.runtime)
        self.warnings += labelled.warnings
        names = [name for name in labelled.splits if name != "test"] or ["test"]
        pictures, is_seen, checked_for = labelled.seen(
            labelled.pictures(names), [*trained_splits(self.finished), "test"]
        )
        if checked_for == "nothing":
            self.warnings.append(
                "The run's data is not where it was, so these pictures are taken to be new, unchecked."
            )
        if is_seen.all():
            raise InputError(
                "The run has trained or tested on all of these pictures. Give others, or leave --held-out out."
            )
        if is_seen.any():
            self.warnings.append(f"Left out {is_seen.sum():,} pictures that the run has trained or tested on.")
        return pictures.take(~is_seen)

    def _scored_by_model(self, source: str, pictures: Split, own: Dataset | None) -> _Sample:
        outputs = self.model.outputs_for(pictures, self.runtime.device, with_features=bool(self.wishes.unknown))
        scores, features = outputs.tensor_split([len(self.task.classes)], 1)
        if not (self.wishes.unknown and own):
            return _Sample(source, pictures, scores, None)
        self._remember_familiar(own)
        similarities = familiarity.similarities(features.split(1000), [torch.from_numpy(self.familiar).float()])
        return _Sample(source, pictures, scores, similarities)

    def _remember_familiar(self, own: Dataset) -> None:
        if self.wishes.unknown:
            trained = own.labelled if "validation" in trained_splits(self.finished) else own.train
            outputs = self.model.outputs_for(trained.some(familiarity.MOST_PICTURES), self.runtime.device, True)
            self.familiar = predict.unit_rows(outputs[:, len(self.task.classes) :].numpy()).astype(np.float16)

    def _shortage(self, pictures: Split, times_for_unknown: int = 1) -> tuple[str, int] | None:
        """Return what needs more pictures than these, and how many it has."""
        groups = pictures.groups_or_singles()
        for name, (recall, confidence) in self.wishes.recall.items():
            count = len(np.unique(groups[is_positive(pictures, self.task.classes.index(name))]))
            needed = thresholds.fewest_for_recall(recall, confidence)
            if count < needed:
                wish = f"a recall of {100 * recall:g}% with {100 * confidence:g}% confidence"
                return f"To promise {wish} takes {needed:,} distinct pictures of {name!r}", count
        if share := self.wishes.unknown:
            needed = math.ceil(1 / share) - 1
            if len(np.unique(groups)) < times_for_unknown * needed:
                return f"To lose {100 * share:g}% of them takes {needed:,} distinct pictures", len(np.unique(groups))
        return None

    def _require_enough(self, pictures: Split, whose: str) -> None:
        if shortage := self._shortage(pictures):
            raise InputError(
                f"{shortage[0]}, and {whose} {shortage[1]:,}. Give more with --held-out, or ask for less, or for "
                "less --confidence."
            )

    # The rules.

    def _decide(self, sample: _Sample) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the model's decision, and what its rules do to the sample."""
        is_smoothed = self.settings.recipe.label_smoothing > 0
        fitted = fit_temperature(self.task, sample.scores, sample.pictures.targets, is_smoothed)
        decision: dict[str, Any] = {"temperature": fitted, "recall": {}, "unknown": None}
        facts: dict[str, Any] = {"recall": {}}
        task: BuiltInTask = with_temperature(self.task, fitted)
        probabilities = task.probabilities(sample.scores.double()).numpy()
        for name, (recall, confidence) in self.wishes.recall.items():
            index = task.classes.index(name)
            positive = is_positive(sample.pictures, index)
            independent = thresholds.one_of_each_group(sample.pictures.groups_or_singles(), positive)
            threshold = thresholds.for_recall(probabilities[independent, index], recall, confidence)
            decision["recall"][name] = {"threshold": min(threshold, 0.5), "recall": recall, "confidence": confidence}
            usual = task.answers(sample.scores)
            usual = usual == index if task.label_kind == CLASSES else usual[:, index]
            is_given = usual | (probabilities[:, index] >= decision["recall"][name]["threshold"])
            described = f"{len(sample.pictures):,} pictures that {_HOW_SCORED[sample.source]}"
            facts["recall"][name] = decision["recall"][name] | {
                "with": outcome(is_given, positive),
                "without": outcome(usual, positive),
                "curve": diagnosis.curve(name, probabilities[:, index], positive, described),
            }
        if self.wishes.unknown and sample.similarities is not None:
            decision["unknown"] = thresholds.for_unknown(
                sample.similarities.double().numpy(), sample.scores.double().numpy(), self.wishes.unknown
            ) | {"sha256": checksum(_as_npy(self.familiar))}
            facts["unknown"] = {key: decision["unknown"][key] for key in ("threshold", "share")}
        return decision, facts

    def _redraw_curve(self, by_class: dict[str, Any]) -> None:
        """Move the first class's curve, which has far more pictures than the run's own, into the report."""
        curves = [(facts.pop("curve"), facts["with"]) for facts in by_class.values()]
        if not self.folder.diagnosis.exists():
            return
        content = storage.read(self.folder.diagnosis, DIAGNOSIS)
        for curve, found in curves[:1]:
            chosen = found["caught"] / found["positives"], found["caught"] / (found["caught"] + found["false_alarms"])
            content["curve"] = curve | {"chosen": chosen}
        if not curves and content.get("curve"):
            content["curve"]["chosen"] = None
        storage.write(self.folder.diagnosis, DIAGNOSIS, content)


_HOW_SCORED = {
    "data": "were given for calibration",
    "validation": "were set aside for validation",
    "cross-validation": "were each scored by a model that trained without it",
}


def _as_npy(array: np.ndarray) -> bytes:
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()
