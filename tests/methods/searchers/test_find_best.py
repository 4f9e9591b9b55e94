import math

import pytest

from netcarve import InputError
from netcarve.methods import Searcher, find_best
from netcarve.methods.searchers import SEARCHERS, Generations, ranked


def test_evolution_finds_a_planted_best_within_its_budget():
    options, calls = {f"layer{index}": range(4) for index in range(8)}, []

    def evaluate(architecture):
        calls.append(architecture)
        return sum(value == 2 for value in architecture.values())

    best = find_best(options, evaluate, evaluations=200, seed=1, feasible=lambda a: a["layer0"] != 2)
    assert list(best.values())[1:] == [2] * 7
    assert len(calls) == len(set(calls)) == 200 and all(a["layer0"] != 2 for a in calls)


def test_a_small_space_is_exhausted_and_nan_never_wins():
    calls = []
    best = find_best({"a": [0, 1, 2], "b": "xy"}, lambda a: calls.append(a) or [math.nan, 5, 1][a["a"]])
    assert len(calls) == 6 and best["a"] == 1
    with pytest.raises(InputError, match="No feasible"):
        find_best({"a": [0, 1]}, len, feasible=lambda _: False)


@pytest.mark.parametrize("name", SEARCHERS)
def test_no_searcher_scores_twice_or_hangs_in_a_small_space(name):
    calls = []
    find_best(
        {"a": "xyz", "b": (0, 1)}, lambda a: calls.append(a) or 0, 1000, 0, lambda a: a["a"] != "z", SEARCHERS[name]
    )
    assert len(calls) == len(set(calls)) == 4


def test_the_papers_evolution_breeds_from_the_ten_best_of_all_time():
    options = {f"layer{index}": range(4) for index in range(20)}
    searcher, scores = Generations(options, 0, 1050, lambda a: a["layer0"] != 2), {}
    for generation in range(21):
        best, new = ranked(scores)[:10], searcher.propose(scores)
        assert len(new) == 50 and not set(new) & set(scores)
        if generation == 1:
            changes = [min(sum(a[k] != b[k] for k in a) for b in best) for a in new]
            assert 1.3 < sum(changes[:25]) / 25 < 2.6  # 20 x 0.1 x 3/4, given that it is not 0
            assert all(any(all(c[k] in (a[k], b[k]) for k in c) for a in best for b in best) for c in new[25:])
        scores |= {a: sum(value == 2 for value in a.values()) for a in new}
    assert max(scores.values()) == 19


def test_a_searchers_faulty_candidate_is_named():
    class Wild(Searcher):
        def candidates(self, scores, dice):
            yield {"a": 7}

    with pytest.raises(InputError, match=r"'a' is 7. Allowed: \[0, 1\]"):
        find_best({"a": [0, 1]}, len, searcher=Wild)
