"""netcarve calibrate: sets a model's thresholds, from pictures that the model which scored them has not trained on."""

import io
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from netcarve import storage
from netcarve.data.dataset import CLASSES, REGRESSION, Dataset, Split
from netcarve.data.names import listing
from netcarve.data.read_options import Progress, ReadOptions
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.export import predict
from netcarve.export.targets.c_source import CSource
from netcarve.export.targets.int8 import Int8
from netcarve.export.targets.litert import LiteRt
from netcarve.files import checksum, write_bytes
from netcarve.job import diagnosis, familiarity, resources, shipping, thresholds
from netcarve.job.commands.evaluate import decided, is_positive, outcome
from netcarve.job.commands.report import write_report
from netcarve.job.cross_validation import cross_validate
from netcarve.job.decision import fit_temperature, with_temperature, write_decision
from netcarve.job.figures import Answers, seen_in
from netcarve.job.folder import RunFolder
from netcarve.job.labelled_data import LabelledData, trained_splits
from netcarve.job.reopening import own_data
from netcarve.job.run import Run
from netcarve.job.settings import Settings
from netcarve.job.stored_model import StoredModel, open_model
from netcarve.storage.schemas import DIAGNOSIS
from netcarve.tasks.base import BuiltInTask

_ENOUGH_FOR_UNKNOWN = 10  # times the fewest pictures, in a validation split that is to save a cross-validation
_UNCHECKED = {"nothing": "The run's own pictures", "exact copies": "Near-duplicates of the run's pictures"}


class Wishes(NamedTuple):
    """What a model's rules are to achieve."""

    recall: dict[str, tuple[float, float]]  # a recall and the confidence in it, by class
    unknown: float | None  # the share of familiar pictures that may be lost

    @property
    def has_rules(self) -> bool:
        return bool(self.recall or self.unknown)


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
        facts = calibrator.run(held_out, data)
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
        self.familiar = b""  # the content of familiar.npz
        self.charts: dict[str, Any] = {}  # new fields of diagnosis.json

    def run(self, held_out: Any, data: Any) -> dict[str, Any]:
        wishes = self.wishes
        decision: dict[str, Any] = {"temperature": self.task.temperature, "recall": {}, "unknown": None}
        facts: dict[str, Any] = {"source": None, "samples": 0, "recall": {}, "unknown": None, "test": None}
        needs_pictures = wishes.has_rules or held_out is not None or self.task.temperature is None
        own = None
        if needs_pictures and (held_out is None or wishes.unknown):
            own = own_data(self.folder, self.settings, data, self.runtime, self.progress)
        if needs_pictures:
            sample = self._sample(held_out, data, own)
            decision, found = self._decide(sample)
            facts |= found | {"source": sample.source, "samples": len(sample.pictures)}

        if decision["unknown"]:
            write_bytes(self.model.folder / predict.FAMILIAR, self.familiar)
        write_decision(self.folder, decision)
        if not decision["unknown"]:
            (self.model.folder / predict.FAMILIAR).unlink(missing_ok=True)
        self._redraw_charts()
        if wishes.has_rules and (others := _other_int8_files(self.model)):
            self.warnings.append(f"The thresholds are fitted to model.onnx, and hold only roughly for {others}.")
        if own and len(own.test) and wishes.has_rules:  # only now, so that it can have chosen nothing
            model = open_model(self.finished)
            _, rules = decided(model, model.task, own.test, self.runtime.device)
            facts["test"] = {"samples": len(own.test), **(rules or {})}
        return {"temperature": decision["temperature"], **facts, "warnings": self.warnings}

    # The pictures.

    def _sample(self, held_out: Any, data: Any, own: Dataset | None) -> _Sample:
        """Prefer pictures that the model itself has not trained on, since only their bounds are exact."""
        if held_out is not None:
            pictures = self._new_pictures(held_out, data)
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
        if self.wishes.unknown:
            self._describe_familiar(own)
        return _Sample("cross-validation", own.labelled, *found)

    def _new_pictures(self, held_out: Any, data: Any) -> Split:
        labelled = LabelledData(self.finished, self.model, held_out, ReadOptions(progress=self.progress), self.runtime)
        labelled.place_of_own = data
        self.warnings += labelled.warnings
        names = [name for name in labelled.splits if name != "test"] or ["test"]
        pictures, is_seen, checked_for = labelled.seen(
            labelled.pictures(names), [*trained_splits(self.finished), "test"]
        )
        if checked_for in _UNCHECKED and not labelled.is_own:
            self.warnings.append(f"{_UNCHECKED[checked_for]} were not looked for. Give the run's data with --data.")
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
        return _Sample(source, pictures, scores, familiarity.similarities(features, self._describe_familiar(own)))

    def _describe_familiar(self, own: Dataset) -> dict[str, np.ndarray]:
        """Return the arrays of familiar.npz, and keep that file's content."""
        trained = own.labelled if "validation" in trained_splits(self.finished) else own.train
        known = trained.some(familiarity.MOST_PICTURES)
        outputs = self.model.outputs_for(known, self.runtime.device, with_features=True)
        arrays = familiarity.familiar_arrays(outputs[:, len(self.task.classes) :], known)
        content = io.BytesIO()
        np.savez(content, **cast(Any, arrays))
        self.familiar = content.getvalue()
        return arrays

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
            need, count = shortage
            ways = "ask for less, or for less --confidence" if "recall" in need[:20] else "allow a larger share"
            raise InputError(f"{need}, and {whose} {count:,}. Give more with --held-out, or {ways}.")

    # The rules.

    def _temperature(self, sample: _Sample) -> float | None:
        """A model keeps its own over that of its siblings, which are often bolder, as they are not averaged."""
        if sample.source == "cross-validation" and self.task.temperature:
            return self.task.temperature
        is_smoothed = self.settings.recipe.label_smoothing > 0
        return fit_temperature(self.task, sample.scores, sample.pictures.targets, is_smoothed)

    def _decide(self, sample: _Sample) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the model's decision, and what its rules do to the sample."""
        task: BuiltInTask = with_temperature(self.task, self._temperature(sample))
        decision: dict[str, Any] = {"temperature": task.temperature, "recall": {}, "unknown": None}
        facts: dict[str, Any] = {"recall": {}}
        if task.temperature != self.task.temperature:
            found = Answers(task, [sample.scores]).reliability(sample.pictures)
            self.charts["reliability"] = found and {"split": "calibration", **found._asdict()}
        for name in self.wishes.recall:
            decision["recall"][name], outcomes = self._recall_rule(name, task, sample)
            facts["recall"][name] = decision["recall"][name] | outcomes
        if self.wishes.unknown and sample.similarities is not None:
            similarities, scores = sample.similarities.double().numpy(), sample.scores.double().numpy()
            rule = thresholds.for_unknown(similarities, scores, self.wishes.unknown)
            decision["unknown"] = rule | {"source": sample.source, "sha256": checksum(self.familiar)}
            facts["unknown"] = {key: rule[key] for key in ("threshold", "share")}
        return decision, facts

    def _recall_rule(self, name: str, task: BuiltInTask, sample: _Sample) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return a class's rule, and the sample's outcome with and without it. The first class's curve is kept."""
        recall, confidence = self.wishes.recall[name]
        index = task.classes.index(name)
        probabilities = task.probabilities(sample.scores.double())[:, index].numpy()
        positive = is_positive(sample.pictures, index)
        independent = thresholds.one_of_each_group(sample.pictures.groups_or_singles(), positive)
        threshold = min(thresholds.for_recall(probabilities[independent], recall, confidence), 0.5)

        answers = task.answers(sample.scores)
        is_usual = answers == index if task.label_kind == CLASSES else answers[:, index]
        is_given = is_usual | (probabilities >= threshold)
        described = f"{len(sample.pictures):,} pictures that {_HOW_SCORED[sample.source]}"
        chosen = float(is_given[positive].mean()), float(positive[is_given].mean())
        self.charts.setdefault("curve", diagnosis.curve(name, probabilities, positive, described) | {"chosen": chosen})
        rule = {"threshold": threshold, "recall": recall, "confidence": confidence, "source": sample.source}
        return rule, {"with": outcome(is_given, positive), "without": outcome(is_usual, positive)}

    def _redraw_charts(self) -> None:
        """Put the charts that have changed into diagnosis.json, for the report."""
        if self.folder.diagnosis.exists():
            content = storage.read(self.folder.diagnosis, DIAGNOSIS)
            if content.get("curve"):
                content["curve"]["chosen"] = None  # that threshold is gone
            storage.write(self.folder.diagnosis, DIAGNOSIS, content | self.charts)


_HOW_SCORED = {
    "data": "were given for calibration",
    "validation": "were set aside for validation",
    "cross-validation": "were each scored by a model that trained without it",
}


def _other_int8_files(model: StoredModel) -> str:
    """Name the quantised files that model.onnx does not answer as."""
    names = [Int8.name] if model.about.get(Int8.name) else []
    if not (model.settings and model.settings.request.target and shipping.is_int8(model.about)):
        names += [target.name for target in (LiteRt, CSource) if shipping.is_int8(model.about, target.name)]
    return " and ".join(model.about[name]["file"] for name in names)
