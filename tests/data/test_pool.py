import numpy as np

from netcarve.data.pool import sample_of_every_class


def test_a_small_sample_has_every_class_and_more_of_the_weighted_ones():
    labels = np.repeat(np.arange(81), 20)
    is_new = labels >= 79
    chosen = sample_of_every_class(labels, np.where(is_new, 3, 1), count=81 + 79 + 2 * 3)
    assert len(set(chosen)) == len(chosen)
    assert np.bincount(labels[chosen]).tolist() == [2] * 79 + [4] * 2


def test_a_sample_too_small_for_every_class_has_the_weighted_ones():
    labels = np.repeat(np.arange(50), 4)
    chosen = sample_of_every_class(labels, np.where(labels >= 48, 3, 1), count=5)
    assert {48, 49} <= set(labels[chosen])
