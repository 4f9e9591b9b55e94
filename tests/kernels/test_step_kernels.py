"""The kernels for the rest of a training step, against their twins: the making of a batch, and Muon's update."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from netcarve import kernels
from netcarve.data.augmentation import Augmentation
from netcarve.data.batches import Feed
from netcarve.data.dataset import Split
from netcarve.kernels.orthogonalising import orthogonalise_in_place
from netcarve.training.muon import ITERATIONS, QUINTIC, orthogonalise

threads = st.integers(1, 3)
augmentations = st.builds(
    Augmentation,
    mirror=st.booleans(),
    vflip=st.booleans(),
    shift=st.integers(0, 5),
    erase=st.sampled_from([0.0, 0.5]),
    scale=st.sampled_from([0.0, 0.4]),
    rotate=st.sampled_from([0.0, 15.0, 180.0]),
    colour=st.sampled_from([0.0, 0.4]),
    mixup=st.sampled_from([0.0, 0.4]),
)


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3]), augmentations, threads)
def test_a_batch_equals_the_one_that_pytorch_makes(native, height, width, channels, augmentation, threads):
    torch.set_num_threads(threads)
    pixels = np.random.default_rng(0).integers(256, size=(9, height, width, channels), dtype="u1")
    split = Split(pixels, np.arange(9)[::-1].copy(), np.arange(9))
    feed = Feed(split, torch.device("cpu"), [0.4, 0.5, 0.6][:channels], [0.2, 0.3, 0.25][:channels], False)
    mine = next(feed.training(5, augmentation, seed=1))
    with kernels.using("plain"):
        theirs = next(feed.training(5, augmentation, seed=1))
    torch.testing.assert_close(mine, theirs, atol=1e-3, rtol=0)


@given(st.lists(st.tuples(st.integers(1, 110), st.integers(1, 300)), min_size=1, max_size=4), st.data(), threads)
def test_orthogonalising_changes_only_the_singular_values_by_the_quintic(native, shapes, data, threads):
    torch.set_num_threads(threads)
    matrices = [torch.randn(shape) * data.draw(st.sampled_from([1e-9, 1.0, 0.0])) for shape in shapes]
    results = [matrix.clone() for matrix in matrices]
    left_out = orthogonalise_in_place(results, QUINTIC, ITERATIONS)
    assert threads > 2 or not left_out
    torch.set_num_threads(1)
    for index, (matrix, result) in enumerate(zip(matrices, results)):
        u, s, vh = torch.linalg.svd(matrix.double() / (matrix.double().norm() + 1e-20), full_matrices=False)
        for _ in range(ITERATIONS):
            s = QUINTIC[0] * s + QUINTIC[1] * s**3 + QUINTIC[2] * s**5
        torch.testing.assert_close(result, matrix if index in left_out else (u * s @ vh).float(), atol=2e-4, rtol=0)


def test_a_gradient_of_low_rank_is_orthogonalised_about_as_precisely_as_by_pytorch(native):
    matrix = torch.randn(32, 8) @ (torch.randn(8, 288) * torch.logspace(0, -3, 8)[:, None])
    exact, theirs = (orthogonalise(one[None])[0] for one in (matrix.double(), matrix))
    torch.set_num_threads(1)
    orthogonalise_in_place([matrix], QUINTIC, ITERATIONS)
    assert (matrix - exact).norm() < 4 * (theirs - exact).norm()
