"""Each of several processes makes its own rows of a batch, and those are the whole batch's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import shapes

from netcarve.batch_parts import BatchPart, Place
from netcarve.data.augmentation import KINDS, Augmentation, named
from netcarve.data.batches import Feed
from netcarve.data.dataset import Split

IMAGES, LABELS = shapes(30, (9, 12), 3)
CLASSIC = Augmentation(mirror=True, shift=2, cutout=4, classic=True)


def feed(dtype=np.int64):
    split = Split(IMAGES, np.arange(30, dtype=dtype), LABELS.astype(dtype))
    return Feed(split, torch.device("cpu"), [0.2] * 3, [0.3] * 3, False)


@given(
    st.sets(st.sampled_from(KINDS)).map(lambda kinds: named(kinds, 2, 0.5)) | st.just(CLASSIC),
    st.integers(2, 4),
    st.integers(8, 13),
)
def test_the_parts_join_to_the_whole_batch(augmentation, processes, size):
    for make in (
        lambda place: next(feed().training(size, augmentation, 0, 3, place)),
        lambda place: feed().of_epoch(size, augmentation, (0, 1), 2, 0, place),
    ):
        x, y = make(Place())
        parts = [make(Place(rank, processes)) for rank in range(processes)]
        torch.testing.assert_close(torch.cat([part[0] for part in parts]), x, atol=1e-5, rtol=0)
        assert all(torch.equal(part[1], y[part.rows]) and torch.equal(part.labels, y) for part in parts)


def test_a_batch_too_small_to_share_is_made_whole():
    batch = next(feed().training(5, CLASSIC, 0, 0, Place(1, 3)))
    assert not isinstance(batch, BatchPart) and len(batch[0]) == 5


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_narrow_labels_reach_pytorch_as_long(dtype):
    narrow = feed(dtype)
    assert narrow.plain(np.arange(2, dtype=dtype))[1].dtype == torch.from_numpy(narrow.split.labels).dtype == torch.long
