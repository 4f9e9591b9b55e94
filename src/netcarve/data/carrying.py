"""The splits of a run that carries another run on: no picture changes sides between training and testing."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from netcarve.data.dataset import REGRESSION, Copies, Dataset, Source, joined
from netcarve.data.names import listing
from netcarve.data.splits import classes_of, make_splits
from netcarve.errors import InputError


class Earlier(NamedTuple):
    """What an earlier run has settled: the order of its classes, and the hashes of the pictures on each side."""

    classes: list[str]
    trained: np.ndarray
    tested: np.ndarray


def carried_splits(
    source: Source, earlier: Earlier, seed: int, group: str | None, no_test: bool, copies: Copies | None
) -> Dataset:
    """Split the new pictures as usual, but for those with an old one in their group. Set no validation split aside."""
    present = classes_of(source)
    if source.label_kind == REGRESSION:  # the numbers stay, and `make_splits` refuses others
        present = tuple(earlier.classes)
    missing = [name for name in earlier.classes if name not in present]
    if len(missing) >= len(earlier.classes) / 2:
        raise InputError(
            f"The data lacks the run's {listing(missing)}, which the model would forget. Give the old pictures "
            "together with the new ones, or start anew with netcarve search."
        )
    classes = list(dict.fromkeys([*earlier.classes, *present]))
    data = make_splits(source, seed, group, no_test, copies, classes, no_validation=True)
    warnings = list(data.warnings)
    if missing:
        warnings.append(f"No picture is left of {listing(missing)}. It keeps its index, and the model will forget it.")

    has_own_test = "test" not in data.set_aside
    movable = [split for split in (data.train, data.validation, *([] if has_own_test else [data.test])) if len(split)]
    pictures = joined(*movable)
    groups, digests = pictures.groups_or_singles(), pictures.digests()
    was_trained = np.isin(digests, earlier.trained)
    is_in_new_test = np.isin(digests, data.test.digests())  # by `make_splits`, or as a copy of the data's own
    must_be_tested = np.isin(digests, earlier.tested) | (is_in_new_test & ~was_trained & has_own_test)
    # A new picture follows its group: into training before all, else into the test, and else as it was drawn.
    may_be_tested = ~np.isin(groups, groups[was_trained])
    is_test = must_be_tested | (may_be_tested & (is_in_new_test | np.isin(groups, groups[must_be_tested])))
    order = np.argsort(pictures.rows, kind="stable")  # so that it does not depend on what was drawn
    train, test = (pictures.take(order[mask[order]]) for mask in (~is_test, is_test))
    if has_own_test:
        if len(test):
            warnings.append(f"Left out {len(test):,} training pictures that are, or resemble, test pictures.")
        is_spent = np.isin(data.test.digests(), earlier.trained) & ~np.isin(data.test.digests(), earlier.tested)
        if is_spent.any():
            warnings.append(f"Left out {is_spent.sum():,} test pictures that the model has trained on before.")
        test = data.test.take(~is_spent)
    if len(earlier.trained) and not was_trained.any():
        warnings.append(
            "None of the old pictures is in this data. If they were saved anew, they count as new ones, and may "
            "flatter the test accuracy."
        )
    return replace(data, train=train, validation=train.take(slice(0)), test=test, warnings=tuple(warnings))
