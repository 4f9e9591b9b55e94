"""The planning of `netcarve update`: a run that goes on from another run's trained weights, on other data."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.data.batches import Feed
from netcarve.data.dataset import Dataset, Shape
from netcarve.data.names import listing
from netcarve.data.pool import sample_of_every_class
from netcarve.data.read_options import DataPreview
from netcarve.data.sources import locate
from netcarve.engine.checkpoints import save_state
from netcarve.engine.placement import to_training_layout
from netcarve.errors import InputError
from netcarve.export.bundle import load_model, with_normalisation
from netcarve.export.tracing import tensors_by_graph_name
from netcarve.job import device_files, footprint_checks, resuming, shipping
from netcarve.job.cross_validation import request_to_train, sibling_epochs
from netcarve.job.familiarity import watching_head
from netcarve.job.folder import RunFolder
from netcarve.job.planner import Planner, export_seconds, plan_memory, require_time
from netcarve.job.request import Request, live_objects, make_budget
from netcarve.job.run import Run
from netcarve.job.settings import DataFacts, Settings, versions
from netcarve.methods.catalogue import FINE_TUNE, UPDATE
from netcarve.methods.transfer.probe import least_squares
from netcarve.training.evaluation import outputs_for

_SHARE = 0.25  # of the first run's budget
_LEAST_SECONDS = 15
_RATE_SHARE = 0.5  # of the first run's learning rate
_FEWEST_STEPS = 5
_TESTING_COST = 0.5  # of classifying a picture, over that of training on one
_FEWEST_HEAD_PICTURES, _MOST_HEAD_PICTURES = 200, 4000
_HEAD_PICTURES_PER_CLASS = 6
_NEW_CLASS_WEIGHT = 3  # a new class gets this many times as many pictures as an old one


def update_request(run: Run, data: Any, budget: dict[str, Any], objects: dict[str, Any], **flags: Any) -> Request:
    """Return the request of the new run. `flags` are those that were given anew."""
    run.require_model()
    folder = RunFolder(run.absolute_path)
    settings = Settings.load(folder.settings)
    if settings.request.paper or shipping.read_description(folder)["form"] != "code":
        cause = "follows a paper's protocol" if settings.request.paper else "is a torch.export program"
        raise InputError(f"The model of {run.path} {cause}, and cannot be updated. Use netcarve train --arch.")
    if not any(budget.values()):
        budget = _default_budget(settings)
    request = request_to_train(settings, run, FINE_TUNE if settings.method == FINE_TUNE else UPDATE)
    objects = objects | live_objects(data=data)
    return replace(request, data=locate(data), updates=str(folder.path), objects=objects, **budget, **flags)


def require_other_folder(run: Run, request: Request, out: Any, overwrite: bool) -> None:
    """Refuse a new run that would replace the one that it goes on from."""
    if out is None and not overwrite:  # it gets a number of its own
        return
    new = (RunFolder.for_data(request.data) if out is None else RunFolder(out)).path.resolve()
    if run.absolute_path.resolve() == new or run.absolute_path.resolve().is_relative_to(RunFolder(new).picks):
        raise InputError(f"An update is a new run, and cannot replace {run.path}. Choose another --out.")


def _default_budget(settings: Settings) -> dict[str, Any]:
    share = 1 if settings.request.updates else _SHARE
    if settings.seconds:
        return make_budget(max(_LEAST_SECONDS, round(share * settings.seconds)), None)
    return make_budget(None, math.ceil(share * (settings.request.epochs or 1)))


class UpdatePlanner(Planner):
    """Keeps all that the earlier run chose, but for the classes and the length of the training."""

    _weights: dict[str, Tensor]

    @property
    def _earlier_folder(self) -> RunFolder:
        return RunFolder(str(self.request.updates))

    @property
    def _earlier(self) -> Settings:
        return Settings.load(self._earlier_folder.settings)

    def input_shape(self, preview: DataPreview) -> Shape:
        return self._earlier.data.shapes.input_shape

    def _normalisation(self, data: Dataset) -> tuple[list[float], list[float]]:
        return self._earlier.data.mean, self._earlier.data.std

    def data_facts(self, data: Dataset, layout: str, fingerprint: str) -> DataFacts:
        earlier = self._earlier.data
        facts = super().data_facts(data, layout, fingerprint)
        return replace(facts, target_mean=earlier.target_mean, target_std=earlier.target_std)

    def settings(self, data: Dataset, facts: DataFacts, train: Feed) -> Settings:
        earlier, request = self._earlier, self.request
        run = Run(self._earlier_folder.path)
        about = shipping.read_description(self._earlier_folder)
        decision = about.get("decision") or {}
        first_rate = earlier.options.get("rate_before", earlier.recipe.rate)
        options: dict[str, Any] = {
            key: value for key, value in earlier.options.items() if key in ("frozen_stages", "dropout")
        }
        options |= {"reports": 1, "findings": {}, "temperature": decision.get("temperature")}
        options |= {"sibling_epochs": sibling_epochs(earlier, run), "rate_before": first_rate}
        batch_size = min(earlier.recipe.batch_size, len(data.train))
        settings = replace(
            earlier,
            request=request,
            data=facts,
            method=request.method,
            seconds=request.time,
            recipe=replace(earlier.recipe, batch_size=batch_size, rounds=1, rate=_RATE_SHARE * first_rate),
            runtime=resuming.with_stored_arithmetic(earlier.runtime, self.runtime),
            architectures=[dict(run.architecture)],
            options=options,
            warnings=[*data.warnings, *_lost_rules(decision)],
            notes=[_what_is_new(earlier.data, facts), *self._notes],
            int8=shipping.is_int8(about),
            joins_validation=False,
            selection=None,
            versions=versions(),
        )
        space = self.components.space(settings)
        cost = space.cost(run.architecture)
        if settings.limits.fraction_used(cost._asdict()) > 1:
            raise InputError(
                f"With {len(facts.classes):,} classes the network has {cost.macs:,} MACs and {cost.params:,} "
                f"parameters, over the run's limit of {settings.limits}. Find one that fits with netcarve search."
            )
        network = space.network(run.architecture)
        footprint_checks.require_fit(settings.limits, network, facts.input_shape)
        grown = _load_trained_weights(network, self._earlier_folder)
        settings = settings.with_memory(plan_memory(self.components, settings, train))
        samples = float((request.epochs or 0) * len(data.train))
        if request.time:
            speed = (
                run.result["epochs"] * earlier.data.samples["train"] / max(run.result["seconds"] - earlier.reserve, 1)
            )
            tested = min(settings.recipe.calibration, len(train)) + len(data.test)
            reserve = export_seconds(network, request, settings.int8) + device_files.extra_seconds(settings)
            reserve += _TESTING_COST * device_files.testing_slowness(settings) * tested / speed
            require_time(request.time, self.stopwatch.spent + reserve, _FEWEST_STEPS * batch_size / speed)
            samples = speed * (request.time - self.stopwatch.spent - reserve)
            settings = replace(settings, reserve=reserve)
        if len(grown) == 1:
            pictures = _head_pictures(train, len(earlier.data.classes), len(facts.classes), round(samples))
            _refit_head(network, grown[0], pictures, settings)
        self._weights = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
        return replace(settings, recipe=replace(settings.recipe, steps=max(1, math.ceil(samples / batch_size))))

    def save_start(self, folder: RunFolder) -> None:
        save_state(folder.start, {"weights": self._weights, "lessons": None})


def _load_trained_weights(network: nn.Module, folder: RunFolder) -> list[nn.Linear]:
    """Give `network` a run's exported weights. Return its linear layers that have more outputs than the run's had."""
    trained = load_model(folder.model).state_dict()
    grown = set()
    for name, tensor in tensors_by_graph_name(with_normalisation(network, [0.0], [1.0])).items():
        old = trained.get(name)
        if name in ("mean", "std"):  # of the normalisation, which is no part of the network
            continue
        if old is None or old.shape[1:] != tensor.shape[1:] or old.numel() > tensor.numel():
            raise InputError(
                f"The network of {folder} cannot take these classes: its tensor {name} would change its form. "
                f"Train it anew with `netcarve train DATA --arch {folder.quoted}`."
            )
        if old.shape != tensor.shape:  # a new class starts as the mean of the old ones
            old = torch.cat([old, old.mean(0).expand_as(tensor[len(old) :])])
            grown.add(tensor.data_ptr())
        tensor.detach().copy_(old)
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear) and layer.weight.data_ptr() in grown]


def _head_pictures(train: Feed, old_classes: int, classes: int, affordable: int) -> Feed:
    """Return the pictures to refit the head on. However short the time, every new class is among them."""
    wanted = min(max(_FEWEST_HEAD_PICTURES, _HEAD_PICTURES_PER_CLASS * classes), _MOST_HEAD_PICTURES)
    count = max(min(wanted, affordable), 2 * classes)
    targets = train.split.targets
    is_new = targets >= old_classes if targets.ndim == 1 else targets[:, old_classes:].any(1)
    return train.take(sample_of_every_class(train.split.labels, np.where(is_new, _NEW_CLASS_WEIGHT, 1), count))


@torch.no_grad()
def _refit_head(network: nn.Module, head: nn.Linear, pictures: Feed, settings: Settings) -> None:
    """Correct the head by ridge regression on some pictures, so that it knows the new classes at once."""
    to_training_layout(network, pictures.device).eval()
    with watching_head(network) as features, settings.runtime.computing():
        outputs = outputs_for(network, pictures, settings.memory.micro_batch).float()
    task = settings.task
    missing = task.probe_scale * task.encode(torch.from_numpy(pictures.split.targets)) - outputs
    fit = least_squares(torch.cat(features), missing, torch.ones(len(pictures)))
    head.weight.add_(fit.weight.to(head.weight))
    if head.bias is not None:
        head.bias.add_(fit.bias.to(head.bias))


def _what_is_new(earlier: DataFacts, facts: DataFacts) -> str:
    more = sum(facts.samples.values()) - sum(earlier.samples.values())
    pictures = f"{abs(more):,} {'more' if more >= 0 else 'fewer'} pictures"
    added = facts.classes[len(earlier.classes) :]
    return f"Updating with {pictures}" + (f", and adding {listing(added)}." if added else ".")


def _lost_rules(decision: dict[str, Any]) -> list[str]:
    if decision.get("recall") or decision.get("unknown"):
        return ["The old model's thresholds do not hold for the new one. Set them again with netcarve calibrate."]
    return []
