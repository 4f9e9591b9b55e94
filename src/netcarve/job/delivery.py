"""The end of a run: export the network, measure what was exported, and write the result."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netcarve import storage
from netcarve.data.dataset import CLASSES, REGRESSION, Dataset, Split
from netcarve.data.pictures import resize_rule
from netcarve.engine import host
from netcarve.errors import InputError, NetcarveError, StorageError
from netcarve.export.bundle import export, load_model, with_normalisation
from netcarve.export.targets.base import Calibration, ModelFunction
from netcarve.export.targets.int8 import Int8Model
from netcarve.files import write_bytes
from netcarve.job import device_files, latency_checks, shipping
from netcarve.job.decision import MOST_FITTED_OUTPUTS, fit_temperature, with_temperature, write_decision
from netcarve.job.diagnosis import details_of_task, some_groups, write_diagnosis
from netcarve.job.figures import Answers, figures, seen_in
from netcarve.job.folder import RunFolder
from netcarve.job.journal import Journal
from netcarve.job.settings import Settings
from netcarve.job.sheets import draw_reconstructions
from netcarve.job.shipping import ship_onnx
from netcarve.latency import measure
from netcarve.latency.measure import Deployment
from netcarve.methods.catalogue import AUTO, UPDATE
from netcarve.methods.pipeline import Pipeline
from netcarve.models import CapsNet
from netcarve.report.cautions import METRIC_NAMES
from netcarve.space import cost
from netcarve.storage.schemas import RESULT
from netcarve.tasks import Task
from netcarve.tasks.catalogue import BY_SCORES
from netcarve.training.prediction import as_input, input_batches, outputs_by_batch, predict

_EXAMPLES = 2  # pictures on which an export is checked
_CALIBRATION_PICTURES = 64
_COMPARED_PICTURES = 200
_FEWEST_FITTED_PICTURES = 500  # for the temperature, however many classes there are
_WARN_BELOW_AGREEMENT = 0.9
_LEAST_AGREEMENT = 0.99  # of int8's answers with those in floats, if nothing but the file's size asks for int8
# Every result has these, if only as nulls. A task may report more.
_METRICS = ("accuracy", "accuracy_interval", "balanced_accuracy", "balanced_accuracy_interval", "recall")


def deliver(
    folder: RunFolder,
    settings: Settings,
    data: Dataset,
    pipeline: Pipeline,
    network: nn.Module | None,
    journal: Journal,
) -> None:
    """Write the architecture, the model if one was trained, and last of all the result, which finishes the run."""
    journal.emit("phase", phase="export")
    host.release_memory()
    facts = settings.data
    space = pipeline.space
    winner = pipeline.winner
    winner.save(folder.architecture, space=settings.space, input_shape=facts.input_shape, classes=len(facts.classes))
    spelling = space.info.spelling(winner)
    if "genotype" in spelling:
        write_bytes(folder.genotype, f"{spelling['genotype']}\n".encode())

    measured: dict[str, Any]
    if network is None:
        measured = {**space.cost(winner)._asdict(), "latency_ms": None, "accuracy": {"validation": None, "test": None}}
    else:
        held_out = getattr(pipeline.final, "validation_outputs", None)
        measured = _ship(folder, settings, data, network, held_out, journal)
    findings = dict(pipeline.findings)
    if original := getattr(pipeline.final, "original", None):
        findings["original"] = findings["original"] | _measure_original(settings, data, original)
    if settings.selection:
        findings["selection"] = settings.selection | {"unlabelled": getattr(pipeline.final, "guessed_pictures", 0)}
    if settings.request.latency_table:
        measured["predicted_latency_ms"] = float(f"{space.meter.latency(winner):.4g}")
    accuracy = measured["accuracy"]["validation"]
    guessing = 1 / len(facts.classes) if facts.label_kind == CLASSES else 0.0
    result = {
        "method": _method_name(settings),
        "task": facts.label_kind,
        "space": settings.space,
        "pretrained": settings.pretrained,
        "metric": facts.metric,
        "trained": network is not None,
        "architecture": dict(winner),
        **spelling,
        **measured,
        "seconds": round(journal.stopwatch.spent, 1),
        "epochs": round(pipeline.step * settings.recipe.batch_size / len(data.train), 2),
        "classes": facts.classes,
        "samples": facts.samples,
        **findings,
        "front": [_with_estimate(point, accuracy, guessing) for point in pipeline.findings.get("front", ())],
        "warnings": journal.warnings,
    }
    journal.emit("finished", accuracy=measured["accuracy"], **spelling)
    storage.write(folder.result, RESULT, result)


def _method_name(settings: Settings) -> str:
    if settings.request.updates:
        return UPDATE
    return AUTO if settings.selection and settings.request.arch is None else settings.method


def _with_estimate(point: dict[str, Any], winner_accuracy: float | None, guessing: float) -> dict[str, Any]:
    """Estimate a point's error as the winner's, times the ratio of errors that the search's scores suggest."""
    point = dict(point)
    ratio = point.pop("error_ratio")
    if ratio is None or winner_accuracy is None:
        return point | {"estimated_accuracy": None}
    floor = min(winner_accuracy, guessing)
    return point | {"estimated_accuracy": round(max(1 - (1 - winner_accuracy) * ratio, floor), 4)}


def _ship(
    folder: RunFolder,
    settings: Settings,
    data: Dataset,
    network: nn.Module,
    held_out: Tensor | None,
    journal: Journal,
) -> dict[str, Any]:
    """Export the network, load the export, and return its cost, its latency and its metrics.

    If the network has trained on the validation pictures, `held_out` has its outputs for them from before that.
    """
    facts = settings.data
    task = settings.exported_task
    examples = as_input(data.train.some(_EXAMPLES).pixels())
    resize = resize_rule(settings.request.resize, facts.tones)
    about = {"resize": resize, "scores": task.scores, "pretrained": settings.pretrained}
    export(folder.model, network, facts.mean, facts.std, facts.classes, examples, about, facts.units)
    if isinstance(network, CapsNet):
        draw_reconstructions(folder.reconstructions, network, data.validation_or_train)
    model = load_model(folder.model)
    counted = cost(model, facts.input_shape)
    if settings.limits.fraction_used(counted._asdict()) > 1:
        raise NetcarveError(f"The network counts as {counted}, over the limit of {settings.limits}. This is a bug.")
    host.release_memory()
    latency = _ship_and_time(folder, settings, data, model, examples, journal)
    is_int8 = shipping.is_int8(shipping.read_description(folder))
    shipped = shipping.load_shipped(folder.model) if is_int8 else model
    if is_int8 and (agreement := _agreement(model, shipped, data, task)) < _WARN_BELOW_AGREEMENT:
        journal.warn(
            f"In int8 the model gives another answer than in floats for {1 - agreement:.0%} of the pictures that "
            "were compared." + ("" if settings.limits.is_micro else " --no-int8 would keep it in floats.")
        )

    if held_out is not None and facts.label_kind == REGRESSION:
        held_out = settings.task.probabilities(held_out.float())  # in the export's units
    by_key = _calibrate_and_test(folder, settings, data, shipped, held_out, journal)
    how = {"precision": "int8" if is_int8 else "fp32", "trained_on_validation": held_out is not None}
    return {**counted._asdict(), **latency, **how, **by_key}


def _calibrate_and_test(
    folder: RunFolder,
    settings: Settings,
    data: Dataset,
    model: ModelFunction,
    held_out: Tensor | None,
    journal: Journal,
) -> dict[str, dict[str, Any]]:
    """Fit the temperature on the validation pictures, and write the diagnosis. Return each metric, by split."""
    task = settings.exported_task
    trained = [data.train] if held_out is None else [data.train, data.validation]
    sample, outputs = data.validation, held_out
    if held_out is None and len(sample):
        most = max(_FEWEST_FITTED_PICTURES, MOST_FITTED_OUTPUTS // len(task.classes))
        sample = sample if len(sample) <= most else sample.some(most)
        outputs = predict(model, input_batches(sample, settings.memory.micro_batch), settings.runtime.device)
    temperature = settings.options.get("temperature") if settings.request.updates else None
    if outputs is not None or (temperature is None and settings.request.updates):
        built_in = BY_SCORES[task.scores](task.classes, task.scores)
        scores = torch.zeros(0, len(task.classes)) if outputs is None else outputs  # with none, the prior decides
        temperature = fit_temperature(built_in, scores, sample.targets, settings.recipe.label_smoothing > 0)
    if temperature:
        write_decision(folder, {"temperature": temperature})
        task = with_temperature(task, temperature)

    answers = {}
    if outputs is not None and len(sample) == len(data.validation):
        answers["validation"] = Answers(task, [outputs])
    metrics: dict[str, dict[str, Any]] = {"validation": {}, "test": {}}
    for name, split, seen in (("validation", data.validation, [data.train]), ("test", data.test, trained)):
        if len(split):
            answers[name] = answers.get(name) or _answers(model, split, task, settings)
            metrics[name] = figures(answers[name], split, seen_in(split, seen))
    if answers:
        _diagnose(folder, data, answers)
    if metrics["validation"]:
        _warn_if_near_chance(metrics["validation"], settings.data.metric, task, data.validation.targets, journal)
    keys = dict.fromkeys([*_METRICS, *metrics["validation"], *metrics["test"]])
    return {key: {name: values.get(key) for name, values in metrics.items()} for key in keys}


def _diagnose(folder: RunFolder, data: Dataset, answers: dict[str, Answers]) -> None:
    """Mistakes invite changes, so they are the validation split's, if any. The test split checks the temperature."""
    first, last = next(iter(answers)), next(reversed(answers))
    more = details_of_task(answers[first], getattr(data, first), first)
    if reliability := answers[last].reliability(getattr(data, last)):
        more["reliability"] = {"split": last, **reliability._asdict()}
    groups = some_groups(data, answers[first].task)
    write_diagnosis(folder.diagnosis, answers[first].predictions, getattr(data, first), first, groups, **more)


def _answers(model: ModelFunction, split: Split, task: Task, settings: Settings) -> Answers:
    batches = input_batches(split, settings.memory.micro_batch)
    return Answers(task, outputs_by_batch(model, batches, settings.runtime.device))


def _int8_calibration(settings: Settings, data: Dataset, task: Task, model: nn.Module) -> Calibration | None:
    """Return the pictures to quantise model.onnx with, or None if it is to stay in floats."""
    if settings.int8 is False:
        return None
    calibration = shipping.calibration(data, task, _CALIBRATION_PICTURES)
    if settings.int8:
        return calibration
    target = Int8Model(calibration=calibration)
    with suppress(InputError):  # it has no int8 form
        quantised = target.load(target.write(model, data.shape), settings.runtime.threads)
        if _agreement(model, quantised, data, task) >= _LEAST_AGREEMENT:
            return calibration
    return None


def _agreement(first: ModelFunction, second: ModelFunction, data: Dataset, task: Task) -> float:
    """Return the share of some validation pictures to which two forms of a model give the same answer."""
    pictures = data.validation_or_train.some(_COMPARED_PICTURES)
    return task.agreement(predict(first, input_batches(pictures)), predict(second, input_batches(pictures)))


def _measure_original(settings: Settings, data: Dataset, network: nn.Module) -> dict[str, Any]:
    """Return the cost, the latency and the accuracies of the network that the model was cut from."""
    facts = settings.data
    model = with_normalisation(network, facts.mean, facts.std, facts.units)
    measured: dict[str, Any] = cost(model, facts.input_shape)._asdict()
    measured["latency_ms"] = None
    with suppress(InputError):  # it has no form that the runtime can time
        measured["latency_ms"] = settings.request.deployment.measure(model, facts.input_shape, latency_checks.SECONDS)
    keys = ("accuracy", "balanced_accuracy")
    measured |= {key: {"validation": None, "test": None} for key in keys}
    for name, split in (("validation", data.validation), ("test", data.test)):
        if len(split):
            metrics = _answers(model, split, settings.exported_task, settings).metrics(split)
            for key in keys:
                measured[key][name] = metrics.get(key)
    return measured


def _ship_and_time(
    folder: RunFolder, settings: Settings, data: Dataset, model: nn.Module, examples: Tensor, journal: Journal
) -> dict[str, Any]:
    """Write the files to deploy, and measure the latency. A network that has no ONNX form is timed in PyTorch."""
    request = settings.request
    deployment = request.deployment
    limit = None if request.latency_table else request.max_latency
    seconds = 2 * latency_checks.SECONDS if limit else 0.05
    of_target: dict[str, Any] = {}
    if request.target:
        latency, of_target = device_files.ship_for_target(folder, settings, data, model, seconds)
    else:
        calibration = _int8_calibration(settings, data, settings.exported_task, model)
        try:
            onnx_limit = None if deployment.runtime == "torch" else limit
            latency = ship_onnx(folder, model, examples, deployment.threads, seconds, onnx_limit, calibration)
        except StorageError:
            raise
        except NetcarveError as error:
            journal.warn(f"There is no model.onnx. {error}")
            deployment = Deployment("torch", deployment.threads)
    if deployment.runtime == "torch":
        latency = measure.latency(deployment.timed_call(model, examples.shape[1:]), deployment.threads, seconds, limit)
    if limit and latency.best > limit:
        again = "netcarve export --format litert" if request.target else "python model/predict.py --time"
        journal.warn(
            f"The model measured {latency.best:.3g} ms just now, over the limit of {limit:g} ms. "
            f"If this machine is idle and `{again}` agrees, export a cheaper point."
        )
    return {
        "latency_ms": latency.best,
        "typical_latency_ms": latency.typical,
        "latency_runtime": deployment.runtime,
        "latency_threads": deployment.threads,
        **of_target,
    }


def _warn_if_near_chance(
    metrics: dict[str, Any], metric: str, task: Task, labels: np.ndarray, journal: Journal
) -> None:
    if metric == "balanced":
        name = "balanced_accuracy"
        chance = task.chance(np.unique(labels))
    else:
        name = "accuracy"
        chance = task.chance(labels)
    lowest, _ = metrics[f"{name}_interval"]
    if lowest <= chance and metrics[name] < 1:
        guess = "naming one class" if task.label_kind == CLASSES else "giving the same answer"
        journal.warn(
            f"Validation {METRIC_NAMES[metric]} ({metrics[name]:.1%} of {len(labels)}) is not clearly above "
            f"the {chance:.1%} of always {guess}. Check the labels, or give the run more pictures or time."
        )
