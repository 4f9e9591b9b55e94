"""Scales the default space to an input size and a limit."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from netcarve.errors import InputError
from netcarve.limits import Limits
from netcarve.models.elastic.arithmetic import blocks, cost
from netcarve.models.elastic.labels import BLOCKS, HEADS, POOLS, REDUCTIONS, STYLES, stages, strides
from netcarve.models.space import Shapes, Values
from netcarve.space import Architecture
from netcarve.units import format_count

WIDTHS = (4, 6, 8, 12, *range(16, 64, 8), *range(64, 192, 16), *range(192, 513, 32))
DEPTHS = (0, 1, 2, 3)
# The picture's side after the stem, and the least first width that makes keeping it so large worthwhile.
_WIDTH_FOR_SIDE = ((56, 48), (20, 24), (8, 8))
_TIGHT_FLASH = 200_000  # bytes. At 49 and 98 KB, a thrifty network beat the usual one on CIFAR-10.
_THRIFTY_GROWTH = 1.4
_THRIFTY_SIDES = (12, 40)  # the least and the most after the stem, which makes two or three stages
_LEAST_FLASH_SHARE = 0.75


def _usage(shapes: Shapes, limits: Limits, architecture: Values) -> dict[str, float]:
    needs_blocks = limits.predictor or limits.is_micro
    return limits.usage(
        cost(architecture, *shapes), blocks(_styled(architecture, limits), *shapes) if needs_blocks else []
    )


def _styled(architecture: Values, limits: Limits) -> Architecture:
    return Architecture(architecture, style=STYLES[0]) if limits.is_micro else Architecture(architecture)


def fraction_used(shapes: Shapes, limits: Limits, architecture: Values) -> float:
    """Return the share of the tightest limit by formula alone, which no measurement in a `Meter` changes."""
    return limits.fraction_used(_usage(shapes, limits, architecture))


def _reductions(shapes: Shapes) -> list[int]:
    return [reduction for reduction in REDUCTIONS if reduction == 1 or shapes.side / reduction >= 6]


def _nearest_width(width: float) -> int:
    return min(WIDTHS, key=lambda allowed: abs(math.log(allowed / width)))


def _regular(shapes: Shapes, reduction: int, width: float, growth: float, depth: int) -> Architecture:
    """Return plain stages down to a side of about four, each `growth` times as wide as the one before."""
    count = max(2, 1 + math.floor(math.log2(max(shapes.side / reduction, 3) / 3)))
    values: dict[str, Any] = {"stem.reduction": reduction, "stem.stride": strides(reduction)[0]}
    values["stem.width"] = _nearest_width(width)
    for index in range(count):
        stage = {"block": "plain", "width": _nearest_width(width * growth**index), "depth": depth, "kernel": 3}
        if depth > 1 and index == count - 1:
            stage["depth"] = depth - 1
        if index > 0:
            stage["pool"] = "before"
        values |= {f"stage{index + 1}.{key}": value for key, value in stage.items()}
    return Architecture(values, head="direct")


def _thrifty(shapes: Shapes, reduction: int, width: float) -> Architecture:
    """Return a network with many MACs for each weight.

    It lacks the usual last stage, which has the most weights and the smallest feature maps. Its first stage is a single
    layer, since that is where the RAM and the time go, and the others are residual.
    """
    regular = _regular(shapes, reduction, width, _THRIFTY_GROWTH, depth=2)
    *kept, last = stages(regular)
    values = {label: value for label, value in regular.items() if not label.startswith(f"{last}.")}
    values |= {f"{name}.block": "residual" for name in kept[1:]}
    return Architecture(values | {"stage1.depth": 0})


def smallest(shapes: Shapes) -> list[Architecture]:
    """Return the least network of each stem. Which is least of all depends on what is counted."""
    return [_regular(shapes, r, WIDTHS[0], growth=1, depth=0) | {"stem.stride": r} for r in _reductions(shapes)]


def _least(shapes: Shapes, limits: Limits) -> Architecture:
    return min(smallest(shapes), key=lambda net: fraction_used(shapes, limits, net))


def require_reachable(shapes: Shapes, limits: Limits) -> None:
    """Refuse limits that no network meets, and say which can be met."""
    least = _least(shapes, limits)
    if fraction_used(shapes, limits, least) <= 1:
        return
    low = cost(least, *shapes)
    if limits.fraction_used(low._asdict()) <= 1:  # so only the latency or the footprint is out of reach
        raise InputError(
            f"No network fits within {limits}. On this data the least has "
            f"{limits.describe_need(_usage(shapes, limits, least))}. Raise the limit, or lower --image-size."
        )
    high = cost(_regular(shapes, 1, WIDTHS[-1], growth=1, depth=DEPTHS[-1]), *shapes)
    ranges = [
        f"{format_count(getattr(low, key), up=True)} to {format_count(getattr(high, key))} {name} (--max-{key})"
        for key, name in (("macs", "MACs"), ("params", "parameters"))
        if getattr(limits, key)
    ]
    raise InputError(
        f"No network fits within {limits}. For {'x'.join(map(str, shapes.input_shape))} inputs and {shapes.classes} "
        f"classes the reachable range is {' and '.join(ranges)}. Raise the limit, or lower --image-size."
    )


def reference(shapes: Shapes, limits: Limits) -> Architecture:
    """Return the centre of the space: a sound network that fills the limits, or else the least there is.

    Under a tight limit on flash it is the thrifty network, if that has more MACs than the usual one.
    """
    usual = _usual(shapes, limits)
    thrifty = _thrifty_in_flash(shapes, limits) if limits.flash and limits.flash < _TIGHT_FLASH else None
    if thrifty and cost(thrifty, *shapes).macs > cost(usual, *shapes).macs:
        return _styled(thrifty, limits)
    return usual


def _thrifty_in_flash(shapes: Shapes, limits: Limits) -> Architecture | None:
    """Return the thrifty network with the largest maps that fills the flash, if the other limits allow any."""
    flash_alone = Limits(flash=limits.flash, footprint_scales=limits.footprint_scales)
    for reduction in _reductions(shapes):
        if not _THRIFTY_SIDES[0] <= shapes.side / reduction <= _THRIFTY_SIDES[1]:
            continue
        net = _widest(shapes, limits, functools.partial(_thrifty, shapes, reduction))
        if net:
            net = _top_up(shapes, limits, net)
            if fraction_used(shapes, flash_alone, net) >= _LEAST_FLASH_SHARE:
                return net
    return None


def _usual(shapes: Shapes, limits: Limits) -> Architecture:
    reductions = _reductions(shapes)
    for reduction in reductions:
        if reduction == reductions[-1]:
            least_width, depths = 0, [2, 1, 0]
        else:
            least_width = next((width for side, width in _WIDTH_FOR_SIDE if shapes.side / reduction > side), 8)
            depths = [2, 1] if least_width <= 8 else [2]
        for depth in depths:
            net = _fill(shapes, limits, reduction, depth)
            if net and net["stem.width"] >= max(least_width, 8 if depth else 0):
                return _styled(_top_up(shapes, limits, net), limits)
    return _styled(_least(shapes, limits), limits)


def _widest(shapes: Shapes, limits: Limits, of_width: Callable[[float], Architecture]) -> Architecture | None:
    best = None
    for eighths in range(8 * 8):  # of a doubling
        candidate = of_width(WIDTHS[0] * 2 ** (eighths / 8 - 0.5))
        fraction = fraction_used(shapes, limits, candidate)
        if fraction > 2:  # a wider network can be the quicker one, but not by much
            break
        if fraction <= 1:
            best = candidate
    return best


def _fill(shapes: Shapes, limits: Limits, reduction: int, depth: int) -> Architecture | None:
    """Return the widest network of the steepest growth that keeps half of the MACs that any growth reaches."""
    # Widths that double cost parameters late in the network, so a limit on those flattens them.
    regular = functools.partial(_regular, shapes, reduction, depth=depth)
    nets = [_widest(shapes, limits, functools.partial(regular, growth=growth)) for growth in (2, 1.5, 1.2, 1)]
    macs = {net: cost(net, *shapes).macs for net in nets if net}
    return next((net for net in macs if macs[net] >= 0.5 * max(macs.values())), None)


def _top_up(shapes: Shapes, limits: Limits, net: Architecture) -> Architecture:
    """Use what the steps between widths leave: widen each stage by one more, from the last, where that fits."""
    for name in reversed(["stem", *stages(net)]):
        label = f"{name}.width"
        wider = net | {label: next((width for width in WIDTHS if width > net[label]), net[label])}
        if fraction_used(shapes, limits, wider) <= 1:
            net = wider
    return net


def options_around(centre: Values) -> dict[str, Sequence[Any]]:
    """Return each label's values: every block, depth and stem, at widths from half to 1.5 times the centre's."""
    reduction = centre["stem.reduction"]
    fixed: dict[str, Sequence[Any]] = {"reduction": (reduction,), "stride": strides(reduction), "head": HEADS}
    fixed |= {"block": BLOCKS, "depth": DEPTHS, "kernel": (3, 5), "pool": POOLS, "style": STYLES}
    options: dict[str, Sequence[Any]] = {}
    for label, value in centre.items():
        if label.endswith(".width"):
            options[label] = tuple(width for width in WIDTHS if value / 2 <= width <= 1.5 * value)
        else:
            options[label] = fixed[label.rpartition(".")[2]]
    return options
