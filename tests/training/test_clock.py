"""The clocks under --time, on a stopwatch that the test sets."""

from types import SimpleNamespace

import pytest

from netcarve.training.clock import Budget, Span


def test_a_budget_runs_from_the_end_of_loading_until_only_the_reserve_is_left():
    stopwatch = SimpleNamespace(spent=10)
    budget = Budget(stopwatch, steps=1, seconds=60, reserve=10)
    for spent, fraction in {10: 0, 30: 0.5, 50: 1}.items():
        stopwatch.spent = spent
        assert budget.fraction() == fraction


def test_progress_does_not_start_again_with_the_schedule():
    budget = Budget(SimpleNamespace(spent=30), steps=1, seconds=60, reserve=10)
    assert budget.fraction() == 0 and budget.progress(0) == 0.5


def test_a_span_runs_from_zero_to_one_within_its_part_of_the_time():
    stopwatch = SimpleNamespace(spent=0)
    span = Span(Budget(stopwatch, steps=1, seconds=100), start=0.2, end=0.6, steps=1)
    for spent, fraction in {10: 0, 20: 0, 30: 0.25, 60: 1}.items():
        stopwatch.spent = spent
        assert span.fraction() == pytest.approx(fraction)
