"""Vertical flips, scale, rotation, colour and mixup, each measured on pictures that show what was done to them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Split

EVERYTHING = Augmentation(True, 1, 0.5, vflip=True, scale=0.4, rotate=15, colour=0.3, mixup=0.2)


def feed_of(images):
    """Return a feed whose batches hold the pixel values themselves, and whose labels are the pictures' rows."""
    rows, channels = np.arange(len(images)), images.shape[3]
    return Feed(Split(images, rows, rows), torch.device("cpu"), [0.0] * channels, [1 / 255] * channels, True)


def augmented(images, count=500, **strengths):
    x, rows = next(feed_of(images).training(count, Augmentation(**strengths), seed=0))
    return x.permute(0, 2, 3, 1).numpy(), rows.numpy()


def ramps(height, width):
    """Return a picture whose red is four times the column, and whose green is four times the row."""
    down, across = np.mgrid[:height, :width]
    return np.stack([4 * across, 4 * down, 0 * down], -1).astype(np.uint8)[None]


def jacobians(x):
    """Return how far the source column and row move, for a step across and down from the middle of warped ramps."""
    row, column = x.shape[1] // 2, x.shape[2] // 2
    middle = x[:, row, column, :2]
    return np.stack([x[:, row, column + 1, :2] - middle, x[:, row + 1, column, :2] - middle], -1) / 4


def test_half_of_the_pictures_are_turned_upside_down():
    picture = ramps(5, 4)
    x, _ = augmented(picture, vflip=True)
    is_flipped = (x == picture[:, ::-1]).all((1, 2, 3))
    assert (x[~is_flipped] == picture).all()
    assert is_flipped.mean() == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize(("height", "width"), [(40, 40), (20, 60)])
def test_a_rotation_keeps_lengths_and_right_angles(height, width):
    steps = jacobians(augmented(ramps(height, width), rotate=15)[0])
    np.testing.assert_allclose(steps @ steps.transpose(0, 2, 1), np.tile(np.eye(2), (500, 1, 1)), atol=1e-3)
    degrees = np.degrees(np.arctan2(steps[:, 1, 0], steps[:, 0, 0]))
    assert (degrees.min(), degrees.max()) == pytest.approx((-15, 15), abs=0.5)


def test_a_crop_keeps_the_aspect_ratio_and_stays_inside_the_picture():
    x, _ = augmented(ramps(20, 60), scale=0.4)
    steps = jacobians(x)
    sides = steps[:, 0, 0]
    np.testing.assert_allclose(steps, sides[:, None, None] * np.eye(2), atol=1e-3)
    assert (sides.min(), sides.max()) == pytest.approx((0.6, 1), abs=0.01)
    # Past an edge, the reflected ramp would fall.
    assert (np.diff(x[..., 0], axis=2) > 0).all() and (np.diff(x[..., 1], axis=1) > 0).all()
    left_columns = x[:, 0, 0, 0] / 4
    assert left_columns.min() < 1 and left_columns.max() > 20


def test_colour_scales_brightness_contrast_and_saturation_and_keeps_the_hue():
    picture = np.array([[[[90, 100, 110], [60, 60, 60]]]], np.uint8)
    x, _ = augmented(picture, colour=0.3)
    coloured, gray = x[:, 0, 0], x[:, 0, 1]
    brightness = x.mean((1, 2, 3)) / 80
    contrast = (coloured.mean(1) - gray.mean(1)) / 40 / brightness
    saturation = (coloured[:, 2] - coloured[:, 0]) / 20 / brightness / contrast
    for factors in (brightness, contrast, saturation):
        assert (factors.min(), factors.max()) == pytest.approx((0.7, 1.3), abs=0.01)
    np.testing.assert_allclose(coloured[:, 1], coloured[:, [0, 2]].mean(1), atol=1e-3)
    np.testing.assert_allclose(gray[:, 0], gray[:, 2], atol=1e-3)


@pytest.mark.parametrize("alpha", [0.2, 1.0])
def test_mixup_has_the_expected_loss_of_blending_the_labels(alpha):
    def loss(whiteness, label):
        return (whiteness - label) ** 2

    x, labels = augmented(np.array([0, 255], np.uint8).reshape(2, 1, 1, 1), 40_000, mixup=alpha)
    found = loss(x.ravel() / 255, labels)[labels != np.roll(labels, 1)].mean()
    share = np.random.default_rng(0).beta(alpha, alpha, 200_000)
    assert found == pytest.approx((share * loss(share, 1) + (1 - share) * loss(share, 0)).mean(), rel=0.05)


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3]), st.integers(1, 7))
def test_any_batch_stays_in_range_and_can_be_drawn_again(height, width, channels, size):
    images = np.random.default_rng(0).integers(0, 256, (5, height, width, channels), np.uint8)
    before = images.copy()
    batches = feed_of(images).training(size, EVERYTHING, seed=3)
    x = [next(batches)[0] for _ in range(3)][-1]
    assert x.shape == (size, channels, height, width) and x.is_contiguous(memory_format=torch.channels_last)
    assert x.min() >= 0 and x.max() <= 255.001
    assert torch.equal(next(feed_of(images).training(size, EVERYTHING, seed=3, first_step=2))[0], x)
    assert (images == before).all()
