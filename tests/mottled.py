"""Pictures with enough detail to tell a copy from a look-alike, and ways to lay them out on disk."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

CLASSES = ("ash", "elm", "oak")


def mottled(count, side=48, seed=0):
    """Return gray clouds with a fine grain."""
    noise = np.random.default_rng(seed).standard_normal((count, side, side))
    clouds = sum(gain * gaussian_filter(noise, (0, sigma, sigma)) for sigma, gain in ((1.2, 45), (4, 330)))
    return (120 + clouds).clip(0, 255).astype(np.uint8)


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def save_all(pattern, count=12, seed=0):
    """Save small distinct pictures under names made from `n` and `label`. Return each path's label."""
    labels = {}
    for number, pixels in enumerate(mottled(count, 8, seed)):
        label = CLASSES[number % 3]
        labels[pattern.format(n=number, label=label)] = label
        save(pattern.format(n=number, label=label), pixels)
    return labels


def save_table(path, rows, separator=","):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
