"""What models that did not train on a picture make of it, for every picture that a run has trained on.

The pictures are dealt into folds. For each fold a *sibling* of the run's model trains on the others: the same network,
from the same pretrained or random start, by the same recipe. The results stay in the run folder.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.data.dataset import Dataset, Split
from netcarve.data.read_options import Progress
from netcarve.engine import host, single_process
from netcarve.engine.checkpoints import save_state
from netcarve.engine.runtime import Runtime, seed_torch
from netcarve.errors import InputError
from netcarve.job import familiarity, resources, resuming
from netcarve.job.components import Components, create_context
from netcarve.job.folder import RunFolder
from netcarve.job.request import Request
from netcarve.job.run import Run
from netcarve.job.settings import Settings
from netcarve.job.supervisor import load_kept
from netcarve.methods.auto.backbone import Backbone
from netcarve.methods.auto.probes import fit_probe
from netcarve.methods.catalogue import FINE_TUNE, TRAIN
from netcarve.methods.pipeline import Pipeline
from netcarve.models.catalogue import space_called
from netcarve.models.cuts.space import CutSpace
from netcarve.tasks import Regression
from netcarve.training.clock import Budget, Stopwatch
from netcarve.training.context import Context, Supervisor
from netcarve.training.evaluation import outputs_for

FOLDS = 4
_ENOUGH_EPOCHS = 10  # a sibling takes no more than half the run's epochs, or else these
_HEAD_PICTURES = 1000


class HeldOut(NamedTuple):
    """For each of `Dataset.labelled`: a sibling's scores, and how like its training pictures that sibling finds it."""

    scores: Tensor
    similarities: Tensor


def request_to_train(settings: Settings, run: Run, method: str) -> Request:
    """Return the request that trains a finished run's network again, without any search."""
    request = settings.request
    for_search = space_called(settings.space).info.for_search
    return replace(
        request,
        method=method,
        space=settings.space,
        arch=dict(run.architecture),
        searcher=None,
        options={key: value for key, value in settings.space_options.items() if key not in for_search},
        pretrained=settings.pretrained["source"] if settings.pretrained and not request.model else None,
        teacher=None,
        unlabelled=None,
        parent=None,
        pick=None,
        paper=False,
        devices=None,
    )


def sibling_epochs(settings: Settings, run: Run) -> float:
    """Return the epochs of one of the run's rounds, within reason. An update has those of the run that it began as."""
    epochs = run.result["epochs"]
    return settings.options.get("sibling_epochs") or min(
        epochs / settings.recipe.rounds, max(epochs / 2, _ENOUGH_EPOCHS)
    )


def deal_into_folds(pictures: Split, seed: int) -> np.ndarray:
    """Return each picture's fold. A group stays whole, and each class is spread evenly."""
    _, first, members = np.unique(pictures.groups_or_singles(), return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng([seed, 8]).random(len(first)), pictures.labels[first]))
    return (np.argsort(order) % FOLDS)[members]


def cross_validate(run: Run, settings: Settings, data: Dataset, runtime: Runtime, progress: Progress) -> HeldOut:
    """Train the siblings that no earlier call has. The caller holds the folder's lock, and has applied `runtime`."""
    pictures = data.labelled
    folds = deal_into_folds(pictures, settings.request.seed)
    if len(np.unique(folds)) < FOLDS:
        raise InputError(f"The run has fewer than {FOLDS} distinct pictures or groups to learn from. Give it more.")
    found = HeldOut(torch.zeros(len(pictures), len(data.classes)), torch.zeros(len(pictures)))
    for fold in range(FOLDS):
        path = RunFolder(run.absolute_path).checkpoints / f"fold-{fold}.pt"
        kept = None
        with suppress(InputError):
            kept = load_kept(path, "A fold")
        if kept is None:
            supervisor = _Reporter(progress, fold)
            training = replace(data, train=pictures.take(folds != fold), validation=pictures.take(slice(0)))
            kept = _by_sibling(run, settings, training, pictures.take(folds == fold), runtime, supervisor)._asdict()
            save_state(path, kept)
        for whole, name in zip(found, HeldOut._fields):
            whole[torch.from_numpy(folds == fold)] = kept[name]
    return found


class _Reporter(Supervisor):
    pipeline: Pipeline

    def __init__(self, progress: Progress, fold: int) -> None:
        self.progress = progress
        self.fold = fold

    def pause(self) -> None:
        done = self.pipeline.step / self.pipeline.context.recipe.steps
        self.progress(f"training {FOLDS} models, each without a part of the pictures", (self.fold + done) / FOLDS)


def _by_sibling(
    run: Run, settings: Settings, training: Dataset, held_out: Split, runtime: Runtime, supervisor: _Reporter
) -> HeldOut:
    fine_tunes = settings.method == FINE_TUNE
    request = request_to_train(settings, run, FINE_TUNE if fine_tunes else TRAIN)
    components = Components(request)
    epochs = sibling_epochs(settings, run)
    batch_size = min(settings.recipe.batch_size, len(training.train))
    steps = max(1, math.ceil(epochs * len(training.train) / batch_size))
    rate = settings.options.get("rate_before", settings.recipe.rate)
    runtime = resuming.with_stored_arithmetic(settings.runtime, runtime)
    settings = replace(
        settings,
        request=request,
        runtime=runtime,
        architectures=[dict(run.architecture)],
        recipe=replace(settings.recipe, batch_size=batch_size, steps=steps, rounds=1, rate=rate),
        options=settings.options if fine_tunes else {"candidates": 1},
    )
    train, nothing, tested = resources.feeds(
        [training.train, training.validation, held_out], settings.data, runtime, None
    )
    context = replace(create_context(settings, [train, nothing], Budget(Stopwatch(), steps)), supervisor=supervisor)
    with single_process(), runtime.products(), host.keeping_memory(request.memory is None):
        seed_torch(request.seed, train.device)
        if fine_tunes:
            context = replace(context, pool=resources.pool(training, settings.data, runtime, None))
            start = _start_weights(cast(CutSpace, components.space(settings)), context, settings)
            context = replace(context, start_weights=start)
        supervisor.pipeline = Pipeline(components.create_method(settings, context), context)
        network = supervisor.pipeline.run()
        assert network is not None

        size = settings.memory.micro_batch
        with familiarity.watching_head(network) as features:
            scores = outputs_for(network, tested, size).float()
        known = train.some(familiarity.MOST_PICTURES)
        with familiarity.watching_head(network) as known_features:
            outputs_for(network, known, size)
    task = settings.task
    scores = task.probabilities(scores) if isinstance(task, Regression) else scores
    if not features:
        return HeldOut(scores, torch.zeros(len(scores)))
    familiar = familiarity.familiar_arrays(torch.cat(known_features), known.split)
    return HeldOut(scores, familiarity.similarities(torch.cat(features), familiar))


def _start_weights(space: CutSpace, context: Context, settings: Settings) -> dict[str, Tensor]:
    """Return the backbone's own weights, with a head that is fitted to the context's pictures alone."""
    assert context.pool
    backbone = Backbone(space, context, (settings.data.mean, settings.data.std))
    (architecture,) = settings.shortlist
    positions = context.pool.sample(max(_HEAD_PICTURES, min(4 * space.shapes.classes, 4 * _HEAD_PICTURES)))
    features, _ = backbone.features(architecture, positions)
    fit = fit_probe(features.last, positions, context)
    network: nn.Sequential = backbone.build_to_train(architecture)[0]
    network[-1].load_state_dict({"weight": fit.weight, "bias": fit.bias})
    return network.state_dict()
