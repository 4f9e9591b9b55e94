"""The space of Single Path One-Shot (Guo et al., 2020): twenty ShuffleNetV2 layers, each one of four blocks."""

import bisect
import functools
import itertools
import math
import re
import statistics
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.models.elastic import shrunk
from netcarve.models.space import Space, SpaceInfo, Values, total_cost
from netcarve.space import Architecture, Cost, LayerChoice
from netcarve.space.numbering import relabelled
from netcarve.space.paths import check
from netcarve.space.readers import one_of

BLOCKS = ("k3", "k5", "k7", "xcep")
LABELS = tuple(f"layer_{number}" for number in range(1, 21))
PUBLISHED = dict(zip(LABELS, (BLOCKS[int(digit)] for digit in "21012020202300003233")))
_DEPTHS = (4, 4, 8, 4)
_CHANNELS = (16, 64, 160, 320, 640, 1024)  # of the stem, the stages and the head
_PUBLISHED_SIZE: dict[str, Any] = {"width": 1.0, "strides": (2, 2, 2, 2, 2)}
_WIDTHS = [sixteenths / 16 for sixteenths in range(1, 33)]
# The order in which the stem (0) and the stages give up their strides, to keep detail or to save arithmetic.
_DETAILED = (0, 1, 4, 2, 3)
_FRUGAL = (1, 4, 0, 2, 3)
# To try in turn: an order, how many more halvings than the input calls for, and the least width that will do.
_STRIDE_PLANS = ((_DETAILED, 0, 0.75), (_FRUGAL, 0, 0.25), (_FRUGAL, 1, 0.25), (_FRUGAL, 5, 0))


class Conv(NamedTuple):
    """A convolution and its batch norm. A kernel above one is depthwise, and has no ReLU."""

    inputs: int
    outputs: int
    kernel: int = 1
    stride: int = 1

    @property
    def weights(self) -> int:
        return self.outputs * (self.inputs if self.kernel == 1 else self.kernel**2)


class Slot(NamedTuple):
    """A layer's place. The first of a stage has a projection, and any stride."""

    inputs: int
    outputs: int
    stride: int
    first: bool

    def branches(self, block: str) -> tuple[list[Conv], list[Conv]]:
        """Return the projection, which may be empty, and the main branch."""
        inputs = self.inputs if self.first else self.inputs // 2
        middle = self.outputs // 2
        outputs = self.outputs - inputs
        kernel = 3 if block == "xcep" else int(block[1])
        if block == "xcep":
            main = [Conv(inputs, inputs, 3, self.stride), Conv(inputs, middle), Conv(middle, middle, 3)]
            main += [Conv(middle, middle), Conv(middle, middle, 3), Conv(middle, outputs)]
        else:
            main = [Conv(inputs, middle), Conv(middle, middle, kernel, self.stride), Conv(middle, outputs)]
        projection = [Conv(inputs, inputs, kernel, self.stride), Conv(inputs, inputs)] if self.first else []
        return projection, main


def _channels(width: float) -> list[int]:
    counts: list[int] = []
    for published in _CHANNELS:
        step = 16 if published * width >= 24 else 8
        counts.append(max(step * round(published * width / step), counts[-1] + 8 if counts else 8))
    return counts


def _slots(width: float, strides: Sequence[int]) -> Iterator[Slot]:
    channels = _channels(width)
    for depth, inputs, outputs, stride in zip(_DEPTHS, channels, channels[1:], strides[1:]):
        yield Slot(inputs, outputs, stride, True)
        yield from [Slot(outputs, outputs, 1, False)] * (depth - 1)


def strides_for(input_shape: Sequence[int], order: Sequence[int] = _DETAILED, extra: int = 0) -> tuple[int, ...]:
    """Return the strides of the stem and each stage: as many twos as leave a side of about four, and `extra` more."""
    side = math.sqrt(input_shape[1] * input_shape[2])
    halvings = min(5, extra + max(0, math.floor(math.log2(side / 3.5))))
    return tuple(1 if place in order[: 5 - halvings] else 2 for place in range(5))


def _unit(conv: nn.Conv2d, affine: bool, std: float | None = None) -> list[nn.Module]:
    nn.init.normal_(conv.weight, std=std or 1 / conv.weight.shape[1])
    norm = nn.BatchNorm2d(conv.out_channels, affine=affine)
    if affine:
        nn.init.constant_(norm.bias, 1e-4)
    return [conv, norm, nn.ReLU()] if conv.groups == 1 else [conv, norm]


def _branch(convs: Sequence[Conv], affine: bool) -> nn.Sequential:
    layers = []
    for inputs, outputs, kernel, stride in convs:
        groups = inputs if kernel > 1 else 1
        layers += _unit(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), affine)
    return nn.Sequential(*layers)


class Block(nn.Module):
    def __init__(self, slot: Slot, block: str, affine: bool) -> None:
        super().__init__()
        projection, main = slot.branches(block)
        self.projection = _branch(projection, affine) if projection else None
        self.main = _branch(main, affine)

    def forward(self, x: Tensor) -> Tensor:
        if self.projection is not None:
            return torch.cat([self.projection(x), self.main(x)], 1)
        # The even channels pass and the odd ones are worked on. In this form the gradient keeps the layout.
        even, odd = x.movedim(1, -1).unflatten(-1, (-1, 2)).unbind(-1)
        return torch.cat([even.movedim(-1, 1), self.main(odd.movedim(-1, 1))], 1)


def _check_size(width: Any, strides: Any) -> None:
    if not (type(width) in (int, float) and 0 < width <= 4):
        raise InputError(f"The width is {width!r}, but must be a factor from above 0 to 4.")
    if not (isinstance(strides, tuple | list) and len(strides) == 5 and all(s in (1, 2) for s in strides)):
        raise InputError(f"The strides are {strides!r}, but must be five ones or twos: the stem's and each stage's.")


def shufflenet(
    input_shape: Sequence[int] = (3, 224, 224),
    classes: int = 1000,
    *,
    blocks: Sequence[int | str] | None = None,
    width: float = 1.0,
    strides: Sequence[int] | None = None,
) -> nn.Sequential:
    """Build the supernet of Single Path One-Shot, or one of its networks.

    Args:
        input_shape: A picture's channels, height and width.
        classes: The number of outputs.
        blocks: Twenty of "k3", "k5", "k7" and "xcep", or their indices, to build that one network. Only such a
            network has batch norms that learn a scale.
        width: The factor on the published channels, up to 4.
        strides: A 1 or a 2 for the stem and for each of the four stages. By default they suit the input.
    """
    strides = strides or strides_for(input_shape)
    _check_size(width, strides)
    channels = _channels(width)
    affine = blocks is not None
    stem = nn.Conv2d(input_shape[0], channels[0], 3, strides[0], 1, bias=False)
    parts = OrderedDict[str, nn.Module](stem=nn.Sequential(*_unit(stem, affine, std=0.01)))
    chosen = None if blocks is None else _validate({f"layer_{n}": block for n, block in enumerate(blocks, 1)})
    for label, slot in zip(LABELS, _slots(width, strides)):
        if chosen:
            parts[label] = Block(slot, chosen[label], affine)
        else:
            parts[label] = LayerChoice({block: Block(slot, block, affine) for block in BLOCKS}, label)
    linear = nn.Linear(channels[-1], classes, bias=False)
    nn.init.normal_(linear.weight, std=0.01)
    widen = _branch([Conv(*channels[-2:])], affine)
    parts["head"] = nn.Sequential(widen, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), linear)
    return nn.Sequential(parts)


def _branch_cost(convs: Sequence[Conv], size: Sequence[int]) -> Cost:
    macs = 0
    for conv in convs:
        size = shrunk(size, conv.stride)
        macs += conv.weights * math.prod(size)
    return Cost(sum(conv.weights + 2 * conv.outputs for conv in convs), macs)


@functools.lru_cache(128)
def _cost_table(
    input_shape: tuple[int, ...], classes: int, width: float, strides: tuple
) -> tuple[Cost, list[dict[str, Cost]]]:
    """Return the cost of the stem and the head together, and that of each block in each layer."""
    channels = _channels(width)
    size = shrunk(input_shape[1:], strides[0])
    stem = _branch_cost([Conv(9 * input_shape[0], channels[0])], size)  # a 3x3 convolution, counted as a 1x1
    rows = []
    for slot in _slots(width, strides):
        rows.append({b: total_cost(_branch_cost(convs, size) for convs in slot.branches(b)) for b in BLOCKS})
        size = shrunk(size, slot.stride)
    widen = _branch_cost([Conv(*channels[-2:])], size)
    linear = channels[-1] * classes
    return total_cost([stem, widen, Cost(linear, linear)]), rows


def _validate(architecture: Values) -> Architecture:
    size = {key: architecture[key] for key in _PUBLISHED_SIZE if key in architecture}
    _check_size(**_PUBLISHED_SIZE | size)
    layers = relabelled({key: value for key, value in architecture.items() if key not in size}, LABELS)
    blocks = {}
    for label, value in layers.items():
        is_digit = value in ("0", "1", "2", "3")
        blocks[label] = one_of(int(value) if is_digit else value, BLOCKS)
    check(dict.fromkeys(LABELS, BLOCKS), blocks)
    return Architecture({label: blocks[label] for label in LABELS}, **size)


def _recognises(architecture: Values) -> bool:
    return len(set(LABELS) & set(relabelled(architecture, LABELS))) > len(LABELS) // 2


def _from_code(code: str) -> Architecture | None:
    """Read twenty digits, which may be written as a list."""
    if not re.fullmatch(r"[\[(]?(\d[ ,]*){20}[\])]?", code):
        return None
    return Architecture({label: int(digit) for label, digit in zip(LABELS, re.findall(r"\d", code))})


def _spelling(architecture: Values) -> dict[str, str]:
    return {"blocks": " ".join(str(BLOCKS.index(architecture[label])) for label in LABELS)}


def _describe(architecture: Values) -> list[tuple[str, str]]:
    blocks = iter(architecture[label] for label in LABELS)
    rows = ["3x3", *(" ".join(itertools.islice(blocks, depth)) for depth in _DEPTHS)]
    if {"width", "strides"} <= set(architecture):
        sizes = zip(rows, _channels(architecture["width"]), architecture["strides"])
        rows = [f"{row}, {channels} channels, stride {stride}" for row, channels, stride in sizes]
    return list(zip(("stem", "stage1", "stage2", "stage3", "stage4"), rows))


class ShuffleNetSpace(Space):
    info = SpaceInfo(
        "shufflenet",
        defaults=_PUBLISHED_SIZE,
        published_for={"input_shape": [3, 224, 224], "classes": 1000},
        validate=_validate,
        spelling=_spelling,
        describe=_describe,
        recognises=_recognises,
        from_code=_from_code,
        named={"SPOS": PUBLISHED},
    )

    def _fit_size(self, paths: Sequence[Values]) -> dict[str, Any]:
        """Return the width and strides at which these paths fill the limits on average."""

        def is_over(size: Values) -> bool:
            _check_size(**size)
            return statistics.fmean(self.meter.fraction_used({**path, **size}) for path in paths) > 1

        widths = _WIDTHS if self.limits else [1.0]
        for order, extra_halvings, least_width in _STRIDE_PLANS:
            strides = strides_for(self.shapes.input_shape, order, extra_halvings)
            sizes = [{"width": width, "strides": strides, **self.options} for width in widths]
            first_over = bisect.bisect_left(sizes, True, key=is_over)
            size = sizes[max(0, first_over - 1)]
            if not is_over(size) and size["width"] >= least_width:
                break
        return size

    @functools.cached_property
    def _size(self) -> dict[str, Any]:
        return self._fit_size([dict.fromkeys(LABELS, block) for block in BLOCKS])

    def _cost_table(self, size: Values) -> tuple[Cost, list[dict[str, Cost]]]:
        return _cost_table(tuple(self.shapes.input_shape), self.shapes.classes, size["width"], tuple(size["strides"]))

    def supernet(self, **options: Any) -> nn.Module:
        return shufflenet(*self.shapes, **self._size | options)

    def network(self, architecture: Values) -> nn.Module:
        blocks = [architecture[label] for label in LABELS]
        return shufflenet(*self.shapes, blocks=blocks, width=architecture["width"], strides=architecture["strides"])

    def cost(self, architecture: Values) -> Cost:
        ends, rows = self._cost_table(architecture)
        return total_cost([ends, *(row[architecture[label]] for label, row in zip(LABELS, rows))])

    def canonical(self, choices: Values) -> Architecture:
        return Architecture(choices)

    def resolve(self, choices: Values) -> Architecture:
        return Architecture(choices) | self._size

    def baseline(self) -> Architecture:
        _, rows = self._cost_table(self._size)
        least = {
            label: min(BLOCKS, key=lambda block: (self.limits.fraction_used(row[block]._asdict()), row[block].macs))
            for label, row in zip(LABELS, rows)
        }
        for choices in (PUBLISHED, least):
            if self.meter.fits(choices):
                return self.resolve(choices)
        raise InputError(
            f"No ShuffleNet fits within {self.limits}. On this data the least has "
            f"{self.meter.needs(self.resolve(least))}. Raise the limit, or lower --image-size."
        )

    def adopt(self, architecture: Values) -> Architecture:
        """Use the size in the options, else its own, else the published width. Only the last two shrink to a limit."""
        strides = strides_for(self.shapes.input_shape)
        sized = _validate({"width": 1.0, "strides": strides, **architecture, **self.options})
        if self.meter.fraction_used(sized) > 1:
            sized |= self._fit_size([sized])
        return self.meter.require_fit(sized)

    def heaviest_choices(self) -> Architecture:
        return Architecture({label: "k7" if label in ("layer_1", "layer_5") else "xcep" for label in LABELS})

    @torch.no_grad()
    def start_alike(self, supernet: nn.Module) -> float:
        # Twenty random blocks in a row scramble their input anew on every path, and a short run learns nothing.
        for label in LABELS:
            for weight in supernet.get_submodule(label).parameters():
                outputs, inputs, kernel, _ = weight.shape
                identity = torch.zeros_like(weight)
                channels = torch.arange(outputs)
                identity[channels, channels % inputs, kernel // 2, kernel // 2] = weight.norm() / math.sqrt(outputs)
                weight.mul_(0.03).add_(identity)
        return 0.25
