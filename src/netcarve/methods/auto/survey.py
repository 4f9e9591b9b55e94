"""A first look at the pictures: how to normalise them, which changes they can bear, and how fast this machine is."""

import time

import numpy as np
import torch

from netcarve.methods.auto import symmetry
from netcarve.methods.auto.backbone import Backbone
from netcarve.methods.auto.candidate import Candidate
from netcarve.methods.auto.probes import fit_probe
from netcarve.models.cuts.labels import RESOLUTION

_SIDE = 96
_PICTURES = 160


def prefers_own_statistics(backbone: Backbone) -> bool:
    """Return whether gray pictures are better normalised by their own statistics than as the backbone's were.

    Their own suit faint pictures. In a drawing they make the few strokes more extreme than anything that it has seen.
    """
    assert backbone.context.pool
    positions = backbone.context.pool.sample(_PICTURES)
    errors = {}
    for by_own_statistics in (True, False):
        backbone.normalise(by_own_statistics)
        features, _ = backbone.features(backbone.uncut(survey_side(backbone), backbone.ends[-1]), positions)
        errors[by_own_statistics] = fit_probe(features.layout, positions, backbone.context).error
    return errors[True] < errors[False]


def survey_side(backbone: Backbone) -> int:
    return next(backbone.space.resolutions(_SIDE), backbone.space.whole[RESOLUTION])


def survey(backbone: Backbone) -> tuple[symmetry.Evidence, float]:
    """Test each change on a backbone's features at a low resolution. Return that, and its `work` in a second."""
    assert backbone.context.pool
    positions = backbone.context.pool.sample(_PICTURES)
    side = survey_side(backbone)
    end = backbone.ends[-1]
    _, height, width, _ = backbone.feed.split.store.shape
    changes = {name: change for name, change in symmetry.CHANGES.items() if name != "turn" or height == width}

    batches = []
    times = []
    with backbone.feature_function(backbone.uncut(side, end)) as features:
        for x in backbone.batches(positions, side):
            start = time.perf_counter()
            plain = features(x).layout
            times.append((time.perf_counter() - start) / len(x))
            changed = (change(x).contiguous(memory_format=torch.channels_last) for change in changes.values())
            batches.append([plain, *(features(pictures).layout for pictures in changed)])
    plain, *others = map(torch.cat, zip(*batches))

    targets = backbone.context.task.encode(torch.from_numpy(backbone.feed.split.targets[positions]))
    evidence = {name: symmetry.compare(plain, other, targets) for name, other in zip(changes, others)}
    return evidence, backbone.work(Candidate(backbone.source, side, end)) / float(np.median(times))
