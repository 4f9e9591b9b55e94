"""The statistics behind calibrate and compare, against simulation and closed formulas."""

import numpy as np
import pytest
import torch

from netcarve.data.dataset import Split
from netcarve.export.predict import familiarity
from netcarve.job import thresholds
from netcarve.job.cross_validation import FOLDS, deal_into_folds
from netcarve.job.decision import fit_temperature
from netcarve.job.statistics import paired_p_value
from netcarve.tasks import Classification, MultiLabel


def test_the_fewest_pictures_are_those_of_the_tables():
    assert [thresholds.fewest_for_recall(*wish) for wish in ((0.95, 0.95), (0.9, 0.9), (0.99, 0.95))] == [59, 22, 299]


@pytest.mark.parametrize("count", [59, 93, 300])
def test_a_threshold_keeps_its_promise_as_often_as_stated_and_hardly_more(count):
    rng = np.random.default_rng(0)
    recalls = np.array([1 - thresholds.for_recall(rng.random(count), 0.95, 0.95) for _ in range(1000)])
    assert 0.935 < (recalls >= 0.95).mean() < 0.98


def test_the_rule_for_unknown_pictures_loses_its_share_on_average():
    rng = np.random.default_rng(0)
    lost = []
    for _ in range(300):
        rule = thresholds.for_unknown(rng.random(99), rng.normal(size=(99, 3)), 0.05)
        lost.append(np.mean(familiarity(rng.random(500), rng.normal(size=(500, 3)), rule) < rule["threshold"]))
    assert np.mean(lost) == pytest.approx(0.05, abs=0.005)


@pytest.mark.parametrize("true", [0.4, 2.0])
def test_the_temperature_is_found_again(true):
    logits = 2 * torch.randn(5000, 4)
    classes = torch.multinomial(logits.softmax(1), 1)[:, 0].numpy()
    tags = torch.bernoulli(logits.sigmoid()).numpy()
    for task, labels in ((Classification("abcd"), classes), (MultiLabel("abcd"), tags)):
        assert fit_temperature(task, true * logits, labels, True) == pytest.approx(true, rel=0.06)


def test_a_few_right_answers_do_not_make_a_model_certain():
    assert fit_temperature(Classification("ab"), torch.tensor([[1.0, -1]] * 4), np.zeros(4, int), True) > 0.5


def test_the_paired_test_is_mcnemars_and_counts_a_group_once():
    differences = np.array([1.0] * 9 + [-1] + [0] * 50)
    assert paired_p_value(differences, np.arange(60)) == pytest.approx(2 * 11 / 1024)
    assert paired_p_value(differences.repeat(5), np.arange(60).repeat(5)) == pytest.approx(2 * 11 / 1024)
    assert paired_p_value(np.array([0.3, 0.5, 0.7, 1.1, 1.3]), np.arange(5)) == pytest.approx(2 / 32)
    assert paired_p_value(np.zeros(9), np.arange(9)) == 1


def test_folds_keep_groups_whole_and_spread_each_class():
    groups = np.arange(240) // 2
    folds = deal_into_folds(Split(None, np.arange(240), groups % 3, groups), seed=1)
    assert np.array_equal(folds[::2], folds[1::2])
    assert all(np.bincount(folds[groups % 3 == label]).tolist() == [80 // FOLDS] * FOLDS for label in range(3))
