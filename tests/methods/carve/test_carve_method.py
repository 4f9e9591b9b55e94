"""The default method's prior, its shortlist, and the candidates that its search may score."""

import dataclasses
import math

import pytest
from support import context_for, shapes

from netcarve.engine.runtime import Runtime
from netcarve.limits import Limits
from netcarve.methods.carve import shortlist as shortlisting
from netcarve.methods.carve.method import Carve
from netcarve.methods.carve.prior import PriorScore, step_seconds
from netcarve.methods.scoreboard import Score
from netcarve.models import elastic
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.space import Shapes

SHAPES = Shapes((1, 12, 12), 3)
RUNTIME = Runtime("cpu", "fp32", 1, "plain", True)


def prior_within(macs, epochs=None):
    return PriorScore(ElasticSpace(SHAPES, Limits(macs)), RUNTIME, 32, epochs)


def test_the_shorter_the_run_the_more_the_prior_favours_speed():
    space = prior_within(300_000).space
    slow = space.baseline()
    fast = space.smallest()[0]
    assert step_seconds(space.layout(fast), 32, RUNTIME) < step_seconds(space.layout(slow), 32, RUNTIME)
    priors = [prior_within(300_000, epochs) for epochs in (1, 30, 1000)]
    short, middling, long = (prior(fast) - prior(slow) for prior in priors)
    assert short > middling > long


def test_the_prior_rules_out_a_network_one_mac_over_the_limit():
    space = prior_within(300_000).space
    centre = space.baseline()
    macs = space.cost(centre).macs
    assert prior_within(macs)(centre) > prior_within(macs - 1)(centre) == -math.inf


def test_the_shortlist_has_the_best_of_the_draws(monkeypatch):
    monkeypatch.setattr(shortlisting, "_DRAWS", 100)
    monkeypatch.setattr(shortlisting, "_CLIMB_STEPS", 0)
    prior = prior_within(300_000)
    drawn = {}

    class Recording(PriorScore):
        def __call__(self, architecture):
            drawn[architecture] = prior(architecture)
            return drawn[architecture]

    paths = shortlisting.shortlist(prior.space.baseline(), Recording(**vars(prior)), seed=0)
    left_out = [value for architecture, value in drawn.items() if architecture not in paths]
    assert -math.inf < max(left_out) <= min(map(prior, paths[1:]))


def test_a_search_scores_nothing_heavier_or_less_promising_than_its_shortlist():
    space = ElasticSpace(SHAPES, Limits(300_000))
    centre = ElasticSpace(SHAPES, Limits(200_000)).baseline()  # which leaves room for heavier networks
    context = dataclasses.replace(context_for(*shapes(9), 32, 200), shortlist=[centre])
    method = Carve(space, context, {"expected_epochs": None})
    method.phase = "search"
    method.score = lambda candidate: Score(0.0, accuracy=1.0)
    scored = method.search()
    assert len(scored) > 5
    most = elastic.activations(space.layout(centre))
    assert all(elastic.activations(space.layout(candidate)) <= most for candidate in scored)
    assert min(map(method.prior_score, scored)) == pytest.approx(method.prior_score(centre))
