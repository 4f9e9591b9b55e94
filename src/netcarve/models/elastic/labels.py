"""The labels of the default space. Values are absolute, so an architecture alone defines its network.

stem.reduction   how many times smaller the stem makes each side (fixed within one space)
stem.stride      the part of that done by striding; a max pool does the rest
stem.width
stageN.block     "plain" or "residual" 3x3 convolutions, or "inverted" bottlenecks
stageN.width
stageN.depth     the blocks after the stage's first, which changes the width
stageN.kernel    of the depthwise convolutions, in an inverted stage
stageN.pool      halve "before" or "after" the first convolution (from stage 2; inverted stages stride)
head             "direct", or "wide" for a 1x1 convolution before the pool
style            "micro", or absent. That style has ReLU for SiLU, pools after a batch norm so that the norm folds
                 into its convolution, and ends in a mean. Microcontrollers have fast kernels for all of it.
"""

from collections.abc import Sequence
from typing import Any

from netcarve.errors import InputError
from netcarve.models.space import Values
from netcarve.space import Architecture
from netcarve.space.paths import check

BLOCKS = ("plain", "residual", "inverted")
POOLS = ("before", "after")
HEADS = ("direct", "wide")
STYLES = ("micro",)
REDUCTIONS = (1, 2, 4, 8)
EXPANSION = 3  # of the channels, inside an inverted bottleneck and in a wide head
_STAGES = [f"stage{number}" for number in range(1, 11)]
_WIDTHS = range(1, 1025)


def stages(labels: Values) -> list[str]:
    """Return the names of the stages that these labels have."""
    return [name for name in _STAGES if f"{name}.width" in labels]


def is_micro(labels: Values) -> bool:
    return "style" in labels


def strides(reduction: int) -> tuple[int, ...]:
    """Return the strides that a stem of this reduction may have."""
    return (reduction // 2, reduction) if reduction > 1 else (1,)


def stem_kernel(reduction: int) -> int:
    return max(3, reduction + 1)


def validate(architecture: Values) -> Architecture:
    architecture = Architecture(architecture)
    reduction = architecture.get("stem.reduction")
    allowed: dict[str, Sequence[Any]] = {"stem.reduction": REDUCTIONS, "stem.width": _WIDTHS, "head": HEADS}
    allowed["stem.stride"] = strides(int(reduction)) if reduction in REDUCTIONS else (1,)
    per_stage = {"block": BLOCKS, "width": _WIDTHS, "depth": range(9), "kernel": (3, 5, 7), "pool": POOLS}
    for name in _STAGES[: max(1, len(stages(architecture)))]:
        allowed |= {f"{name}.{key}": values for key, values in per_stage.items()}
    del allowed["stage1.pool"]
    if is_micro(architecture):
        allowed["style"] = STYLES
    check(allowed, architecture)
    for label, value in architecture.items():
        if type(value) not in (int, str):
            raise InputError(f"In the architecture, {label!r} is {value!r}. Write a whole number.")
    return architecture


def canonical(architecture: Values) -> Architecture:
    """Return one spelling for architectures that differ only in choices that their network never reads."""
    values = dict(architecture)
    for name in stages(values):
        if values[f"{name}.block"] != "inverted":
            values[f"{name}.kernel"] = 3
            if values[f"{name}.depth"] == 0:
                values[f"{name}.block"] = "plain"
        elif f"{name}.pool" in values:
            values[f"{name}.pool"] = "before"
    return Architecture(values)


def describe(architecture: Values) -> list[tuple[str, str]]:
    stride, reduction = architecture["stem.stride"], architecture["stem.reduction"]
    kernel = stem_kernel(reduction)
    stem = f"{kernel}x{kernel}, {architecture['stem.width']} channels, stride {stride}"
    rows = [("stem", f"{stem}, max pool" if stride < reduction else stem)]
    for name in stages(architecture):
        block, width, depth = (architecture[f"{name}.{key}"] for key in ("block", "width", "depth"))
        kernel = architecture[f"{name}.kernel"] if block == "inverted" else 3
        text = f"{depth + 1} x {block} {kernel}x{kernel}, {width} channels"
        if pool := architecture.get(f"{name}.pool"):
            text += ", stride 2" if block == "inverted" else f", max pool {pool} the first"
        rows.append((name, text))
    widening = "1x1 convolution, " if architecture["head"] == "wide" else ""
    pooling = "mean" if is_micro(architecture) else "max pool"
    return [*rows, ("head", f"{widening}global {pooling}, linear")]
