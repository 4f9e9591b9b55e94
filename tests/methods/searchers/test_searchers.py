"""Each searcher finds a planted best, keeps its defining property and resumes exactly."""

import json
import math
import random

import numpy as np
import pytest

from netcarve.errors import InputError
from netcarve.methods.searchers import SEARCHERS, Aging, Evolution, Generations, Guided, Nsga2, find_best, ranked
from netcarve.methods.searchers.gaussian_process import Embedding, GaussianProcess, normal_scores
from netcarve.methods.searchers.nsga2 import crowding, fronts
from netcarve.methods.searchers.running import explore
from netcarve.space import Architecture

LAYERS = {f"layer{index}": ("a", "b", "c", "d") for index in range(8)}
PLANTED = Architecture(dict(zip(LAYERS, "bdacabdc")))
MIXED = {"width": range(8, 200, 8), "inputs": [[0, 1], [0, 2], [1, 2]], "fixed": [None], "rate": (0.1, 0.5), **LAYERS}
every_searcher = pytest.mark.parametrize("name", SEARCHERS)


def matches(architecture):
    return sum(architecture[label] == value for label, value in PLANTED.items())


def distance(first, second):
    return sum(first[label] != second[label] for label in first)


def unruly(architecture):
    rng = random.Random(repr(architecture))
    return rng.choice([math.nan, -math.inf, -1e300]) if rng.random() < 0.2 else matches(architecture)


@pytest.mark.parametrize("name", [name for name in SEARCHERS if name != "random"])
def test_it_finds_a_planted_best_among_65536(name):
    assert find_best(LAYERS, matches, 60 if name == "guided" else 400, searcher=name) == PLANTED


def test_random_search_ignores_the_scores_and_misses_nothing():
    options = dict(list(LAYERS.items())[:3])
    first, second = (explore(SEARCHERS["random"](options, 0, 64), score) for score in (len, lambda a: ord(a["layer0"])))
    assert list(first) == list(second) and len(first) == 64
    assert find_best(options, lambda a: -distance(a, PLANTED), 64, searcher="random").items() <= PLANTED.items()


@every_searcher
@pytest.mark.parametrize("processes", [1, 3])
def test_a_fresh_searcher_carries_on_exactly_from_stored_scores(name, processes):
    def make():
        searcher = SEARCHERS[name](MIXED, 7, 36, lambda a: a["width"] < 80, cost=lambda a: a["width"])
        searcher.generation = max(searcher.generation, processes)
        return searcher

    whole, scores = explore(make(), unruly), {}
    while len(scores) < 36:
        stored = json.dumps([(dict(a), score) for a, score in scores.items()])
        generation = make().propose({Architecture(values): score for values, score in json.loads(stored)})
        assert len(generation) == make().generation
        scores |= {new: unruly(new) for new in generation}
    assert list(scores)[:36] == list(whole) and all(a["width"] < 80 for a in whole)


@every_searcher
def test_it_begins_with_the_given_architectures(name):
    searcher = SEARCHERS[name](LAYERS, 0, 12, lambda a: a["layer0"] != "c")
    searcher.first = [PLANTED | {"layer0": value} for value in "abcd"]
    assert [a["layer0"] for a in explore(searcher, matches) if distance(a, PLANTED) <= 1][:3] == ["a", "b", "d"]
    assert searcher.propose({})[0] == searcher.first[0]


@every_searcher
def test_one_network_is_scored_once_however_it_is_spelled(name):
    def canonical(values):
        return Architecture(values) | ({} if values["depth"] else {"kernel": 3})

    searcher = SEARCHERS[name]({"depth": (0, 1, 2), "kernel": (3, 5, 7)}, 0, 8, canonical=canonical)
    assert len(explore(searcher, lambda _: math.nan)) == 7


@every_searcher
@pytest.mark.parametrize("options", [{}, {"only": [1]}])
def test_a_space_of_one(name, options):
    assert find_best(options, len, 5, searcher=name) == dict.fromkeys(options, 1)


def test_an_unknown_searcher_is_refused_with_the_names():
    for wrong in ("tpe", dict):
        with pytest.raises(InputError, match=r"not a searcher.*guided, evolution"):
            find_best(LAYERS, matches, searcher=wrong)


@pytest.mark.parametrize("searcher", [Evolution, Generations])
def test_greedy_evolutions_breed_from_the_best_of_all_time(searcher):
    scores = {PLANTED: 1.0} | explore(SEARCHERS["random"](LAYERS, 0, 50), lambda _: 0)
    children = [child for seed in range(40) for child in searcher(LAYERS, seed).propose(scores)]
    assert sum(distance(child, PLANTED) <= 2 for child in children) > len(children) / 5


def test_aging_forgets_the_oldest_even_if_it_is_the_best_and_changes_one_choice():
    scores = {PLANTED: 100.0} | explore(SEARCHERS["random"](LAYERS, 0, 10), matches)
    alive = ranked(dict(list(scores.items())[1:]))
    children = [Aging(LAYERS, seed).propose(scores)[0] for seed in range(200)]
    parents = [[distance(child, member) for member in alive].index(1) for child in children]
    assert all(distance(child, PLANTED) > 1 for child in children)
    assert 1.5 < np.mean(parents) < 2.6  # the best of three draws from ten has a mean place of 2.025


def test_fronts_and_crowding_distances_of_a_worked_example():
    points = np.array([(1, 5), (2, 3), (4, 2), (5, 1), (3, 4), (5, 5)], float)
    assert fronts(points).tolist() == [0, 0, 0, 0, 1, 2]
    assert crowding(points[:4]).tolist() == [math.inf, 1.5, 1.25, math.inf]
    assert crowding(np.array([(1.0, 2), (1, 3), (1, 6)])).tolist() == [math.inf, 1, math.inf]


def test_nsga2_spreads_along_the_true_front():
    options = {f"layer{index}": ("off", "wasteful", "good") for index in range(6)}

    def cost(architecture):
        return sum(value != "off" for value in architecture.values())

    searcher = Nsga2(options, 0, 300, cost=cost)
    scores = explore(searcher, lambda a: list(a.values()).count("good"))
    best = {(cost(a), scores[a]) for a, (front, _) in searcher.survivors(scores) if front == 0}
    assert best == {(count, count) for count in range(7)}


def test_the_predictor_ranks_architectures_that_it_has_not_seen():
    rng, embed = np.random.default_rng(0), Embedding(LAYERS)
    rows, effects = rng.integers(4, size=(300, 8)), rng.normal(size=(8, 4))
    truth = effects[np.arange(8), rows].sum(1)
    prediction = GaussianProcess(embed(rows[:80]), truth[:80], embed(rows))
    assert np.corrcoef(prediction.mean[80:], truth[80:])[0, 1] > 0.9
    assert prediction.variance[:80].max() < prediction.variance[80:].min()
    for index in (80, 81):
        prediction.add_pending(index)
    assert np.allclose(prediction.variance, GaussianProcess(embed(rows[:82]), truth[:82], embed(rows)).variance)


def test_the_predictor_orders_widths_but_not_the_inrngs_of_layers():
    def distances(values):
        points = Embedding({"choice": values})(np.arange(4)[:, None])
        return np.linalg.norm(points - points[0], axis=1)[1:]

    assert distances([8, 64, 16, 32]).argsort().tolist() == [1, 2, 0]
    assert np.ptp(distances([0, 1, 2, 3])) == 0


def test_failures_rank_last_and_equal_scores_alike():
    spread = normal_scores(np.array([math.nan, -math.inf, -1e300, 3, 3, math.inf]))
    assert spread[0] == spread[1] < spread[2] < spread[3] == spread[4] < spread[5] < 2


def test_guided_search_sees_only_the_order_of_the_scores():
    plain, warped = (explore(Guided(LAYERS, 0, 30), f) for f in (matches, lambda a: -(1e9 ** -matches(a))))
    assert list(plain) == list(warped)


def test_guided_search_asks_a_tight_limit_about_few_of_its_candidates():
    asked = []

    def feasible(architecture):
        asked.append(architecture)
        return architecture["width"] <= 24

    best = find_best(MIXED, lambda a: unruly(a) + a["width"] / 8, 100, 0, feasible, Guided)
    assert best["width"] == 24 and matches(best) >= 7 and len(asked) < 30 * 100
