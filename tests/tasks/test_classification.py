import numpy as np
import pytest
import torch
from scipy import stats

from netcarve.tasks import Classification


def metrics_of(right, pictures):
    """Of a model that is right that often in each class, and otherwise names the next class."""
    labels = np.repeat(np.arange(len(pictures)), pictures)
    is_wrong = np.concatenate([np.arange(count) >= hits for hits, count in zip(right, pictures)])
    outputs = torch.eye(len(pictures))[(labels + is_wrong) % len(pictures)]
    return Classification([str(label) for label in range(len(pictures))]).metrics(outputs, labels)


def test_the_metrics():
    found = metrics_of([81, 0, 1], [90, 0, 10])
    assert (found["accuracy"], found["balanced_accuracy"], found["recall"]) == (0.82, 0.5, [0.9, None, 0.1])
    assert found["accuracy_interval"] == pytest.approx([0.7333, 0.8830], abs=2e-4)


@pytest.mark.parametrize(("right", "pictures"), [(0, 5), (5, 5), (37, 50), (990, 1000)])
def test_the_interval_is_scipys(right, pictures):
    wanted = stats.binomtest(right, pictures).proportion_ci(method="wilson")
    assert metrics_of([right, 0], [pictures, 0])["accuracy_interval"] == pytest.approx(wanted, abs=1e-4)


def test_the_balanced_interval_covers_the_truth():
    rng, pictures = np.random.default_rng(0), [200, 8]
    drawn = [metrics_of(rng.binomial(pictures, [0.9, 0.5]), pictures) for _ in range(400)]
    assert np.mean([low <= 0.7 <= high for low, high in (one["balanced_accuracy_interval"] for one in drawn)]) > 0.9


def test_logits_are_decoded_by_softmax_and_lengths_as_they_stand():
    outputs = torch.tensor([[0.1, 0.9], [0.6, 0.2]])
    by_softmax = [(1, 1 / (1 + np.exp(-0.8))), (0, 1 / (1 + np.exp(-0.4)))]
    assert np.allclose(Classification("ab").decode(outputs), by_softmax)
    assert np.allclose(Classification("ab", "lengths").decode(outputs), [(1, 0.9), (0, 0.6)])
