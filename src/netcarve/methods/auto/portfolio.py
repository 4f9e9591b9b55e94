"""The backbones that are tried unasked, and the formulas that predict a candidate's error after training.

The constants were set by hand, from trainings on the tasks that the benchmark does not hold out.
`benchmarks/portfolio.py` makes such trainings, and shows how much the formulas lose against the best choice.
"""

import math
from typing import NamedTuple

from netcarve.methods.auto.candidate import SCRATCH, Candidate

SIDES = (224, 160, 128, 96, 64, 48, 32)  # that are tried, besides the largest that fits


class Member(NamedTuple):
    """A backbone of the portfolio.

    Attributes:
        params: Its parameters, without the head.
        macs: Its multiply-accumulates at 224 pixels a side.
        least_seconds: In a shorter run on two cores, it is tried only in place of one that cannot be had.
        suits_int8: False if ONNX Runtime runs it no faster in int8.
        suits_micro: False if it has layers for which microcontrollers have no optimised kernels.
    """

    params: int
    macs: int
    least_seconds: float
    suits_int8: bool = True
    suits_micro: bool = True


MEMBERS = {
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": Member(2_493_024, 186_000_000, 0),
    "timm/mobilenetv3_large_100.ra_in1k": Member(4_202_032, 216_000_000, 0, suits_int8=False, suits_micro=False),
    "timm/tf_efficientnet_lite0.in1k": Member(3_371_008, 385_000_000, 240),
    "timm/resnet18.a1_in1k": Member(11_176_512, 1_814_000_000, 240),
    "timm/resnet50.a1_in1k": Member(23_508_032, 4_087_000_000, 1200),
}


class _Family(NamedTuple):
    """How the whole backbones behave, or the short ones.

    Attributes:
        offset: What is added to the logarithm of the error, if there are enough pictures to learn from.
        offset_without_classes: The same for multi-label and regression tasks.
        needed_epochs: With many more than these, further epochs gain little.
        needed_side: Up to this resolution, a probe's error usually falls.
        trial_credit: How much further the logarithm of the error falls after a trial than a whole backbone's does.
    """

    offset: float
    offset_without_classes: float
    needed_epochs: float
    needed_side: int
    trial_credit: float


_WHOLE = _Family(0.0, 0.0, 4, 224, 0.0)
_SHORT = _Family(-0.25, 0.15, 30, 96, 0.15)
_ENOUGH_PICTURES = 500  # from fewer, a short network learns little that its probe did not show
_SCRATCH_CREDIT = 0.5
_SIDE_EXPONENT = 0.3
PROBE_WEIGHT = 2.0
_EPOCHS_WEIGHT = 0.3
_ERROR_FLOOR = 0.02
_USUAL_PROBE_ERROR = 0.5
_PRUNING_HARM = 1.08  # a factor on a probe's error


def _family(candidate: Candidate) -> _Family:
    return _SHORT if candidate.is_short else _WHOLE


def predicted_log_error(
    candidate: Candidate, probe_error: float, epochs: float, pictures: int, has_classes: bool = True
) -> float:
    """Return the logarithm of a candidate's error after training, but for a constant that all candidates share.

    `has_classes` is False for multi-label and regression tasks.
    """
    family = _family(candidate)
    by_probe = PROBE_WEIGHT * math.log(probe_error + _ERROR_FLOOR)
    by_epochs = _EPOCHS_WEIGHT * math.log(1 + family.needed_epochs / epochs)
    offset = family.offset if has_classes else family.offset_without_classes
    by_family = offset * min(1, pictures / _ENOUGH_PICTURES)
    return by_family + by_probe + by_epochs


def uncertainty(candidate: Candidate, probed: Candidate) -> float:
    """Return how much lower a candidate's predicted logarithm may be than another one's probe suggests."""
    if candidate.is_short != probed.is_short:
        return math.inf
    by_resolution = 0.3 * max(0, math.log(candidate.resolution / probed.resolution))  # it may show finer details
    by_backbone = 0.0 if candidate.start == probed.start else 0.2
    by_pruning = 0.0 if candidate.is_pruned == probed.is_pruned else 0.1
    return by_resolution + by_backbone + by_pruning


def expected_probe_error(
    candidate: Candidate, probed: Candidate | None = None, its_error: float | None = None
) -> float:
    """Return what a probe is expected to find, from a like candidate's probe if there is one."""
    probed = probed or Candidate(candidate.start, SIDES[0])
    error = _USUAL_PROBE_ERROR if its_error is None else its_error
    sides = [min(side, _family(candidate).needed_side) for side in (probed.resolution, candidate.resolution)]
    by_resolution = (sides[0] / sides[1]) ** _SIDE_EXPONENT
    harms = [_PRUNING_HARM if which.is_pruned else 1.0 for which in (candidate, probed)]
    return error * by_resolution * harms[0] / harms[1]


def scratch_has_a_chance(macs: int, pictures: int) -> bool:
    """Return whether a network from scratch might beat a pretrained one of so many MACs."""
    return pictures >= 5000 or (macs < 20_000_000 and pictures >= 2000)


def log_error_after_trial(candidate: Candidate, loss: float) -> float:
    """Return the logarithm of the final error that a trial's loss predicts, but for a constant that all share."""
    credit = _SCRATCH_CREDIT if candidate.start == SCRATCH else _family(candidate).trial_credit
    return math.log(loss + _ERROR_FLOOR) - credit
