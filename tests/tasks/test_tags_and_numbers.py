"""The arithmetic of the tasks, against values that are worked out by hand or by plain PyTorch."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from netcarve.tasks import Classification, MultiLabel, Regression
from netcarve.tasks.curves import average_precision, reliability
from netcarve.tasks.intervals import mean_interval


def test_the_figures_of_tags():
    labels = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 0]], np.float32)
    outputs = torch.tensor([[2.0, -2, -1], [-1, 3, -1], [1, 1, -1], [-3, -3, 1]])
    found = MultiLabel("abc").metrics(outputs, labels)
    assert found["accuracy"] == 0.25 and found["f1_micro"] == pytest.approx(2 * 3 / (5 + 4))
    assert found["f1_macro"] == pytest.approx((0.5 + 1) / 2)
    assert found["average_precision"] == [pytest.approx((1 + 2 / 3) / 2), 1, None]
    assert found["tag_precision"] == [0.5, 1, 0] and found["recall"] == [0.5, 1, None]


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=30))
def test_average_precision_is_the_mean_precision_at_each_positive(pairs):
    pairs = [*pairs, (3, True)]
    scores, truths = map(np.array, zip(*pairs))
    expected = np.mean([truths[scores >= score].mean() for score in scores[truths]])
    assert average_precision(scores, truths) == pytest.approx(expected)


def test_the_calibration_error_weighs_each_bin_by_its_size():
    found = reliability(np.array([0.9, 0.9, 0.9, 0.9, 0.5, 1.0]), np.array([1, 1, 1, 0, 1, 1]))
    assert found.error == pytest.approx((4 * 0.15 + 0.5) / 6)
    assert found.bins == [(0.5, 1, 1), (0.9, 0.75, 4), (1, 1, 1)]


def test_a_network_and_its_export_give_the_same_figures_for_numbers():
    labels = np.array([[10], [20], [30], [40]], np.float32)
    answers = torch.tensor([[12.0], [18], [30], [44]])
    for task, outputs in (
        (Regression(["x"], "values", [25], [10]), answers),
        (Regression(["x"], "logits", [25], [10]), (answers - 25) / 10),
    ):
        expected = {"accuracy": 1 - 24 / 500, "mae": 2, "rmse": math.sqrt(6), "r2": 1 - 24 / 500}
        assert task.metrics(outputs, labels) == pytest.approx(expected, rel=1e-5)
        assert float(task.loss()(outputs, torch.from_numpy(labels))) == pytest.approx(0.06, rel=1e-5)


def test_numbers_that_are_worse_than_the_mean_keep_their_negative_r2():
    found = Regression(["x"], "values").metrics(torch.tensor([[1.0], [-1]]), np.array([[-1.0], [1]]))
    assert (found["r2"], found["accuracy"]) == (-3, 0)


def test_a_label_is_doubted_just_if_another_answer_is_likelier():
    outputs = torch.tensor([[0.7, 0.2, 0.1]] * 2).log()
    assert Classification("abc").doubts(outputs, np.array([0, 2])) == pytest.approx([0.2 / 0.9, 0.7 / 0.8])
    assert MultiLabel("ab").doubts(torch.tensor([[0.9, 0.2]]).logit(), np.array([[1, 1]])) == pytest.approx([0.8])


def test_copies_of_pictures_do_not_narrow_an_interval():
    values = np.random.default_rng(0).normal(size=50)
    radius = 1.96 * values.std(ddof=1) / math.sqrt(50)
    expected = [values.mean() - radius, values.mean() + radius]
    assert mean_interval(values, np.arange(50)) == pytest.approx(expected)
    assert mean_interval(values.repeat(3), np.arange(50).repeat(3)) == pytest.approx(expected)
