"""The space of Single Path One-Shot (Guo et al., 2020): twenty ShuffleNetV2 layers, each one of four blocks."""

import bisect
import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.models.elastic import shrunk
from netcarve.models.space import Space, Values
from netcarve.space import Architecture, Cost, LayerChoice
from netcarve.space.numbering import relabelled
from netcarve.space.paths import check
from netcarve.space.readers import one_of

BLOCKS = ("k3", "k5", "k7", "xcep")
LABELS = tuple(f"layer_{number}" for number in range(1, 21))
PUBLISHED = dict(zip(LABELS, (BLOCKS[int(digit)] for digit in "21012020202300003233")))
_DEPTHS, _CHANNELS = (4, 4, 8, 4), (16, 64, 160, 320, 640, 1024)  # of the stem, the stages and the head
_WIDTHS = [sixteenths / 16 for sixteenths in range(1, 33)]
# The order in which the stem (0) and the stages give up their strides, to keep detail or to save arithmetic.
_DETAILED, _FRUGAL = (0, 1, 4, 2, 3), (1, 4, 0, 2, 3)
# To try in turn: an order, how many more halvings than the input calls for, and the least width that will do.
_SHAPES = ((_DETAILED, 0, 0.75), (_FRUGAL, 0, 0.25), (_FRUGAL, 1, 0.25), (_FRUGAL, 5, 0))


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
        given, middle = self.inputs if self.first else self.inputs // 2, self.outputs // 2
        kernel, made = 3 if block == "xcep" else int(block[1]), self.outputs - given
        if block == "xcep":
            main = [Conv(given, given, 3, self.stride), Conv(given, middle), Conv(middle, middle, 3)]
            main += [Conv(middle, middle), Conv(middle, middle, 3), Conv(middle, made)]
        else:
            main = [Conv(given, middle), Conv(middle, middle, kernel, self.stride), Conv(middle, made)]
        return [Conv(given, given, kernel, self.stride), Conv(given, given)] * self.first, main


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


def strides_for(input_shape: Sequence[int], order: Sequence[int] = _DETAILED, more: int = 0) -> tuple[int, ...]:
    """Of the stem and each stage: as many twos as leave a side of about four, or more."""
    halvings = min(5, more + max(0, math.floor(math.log2(math.sqrt(input_shape[1] * input_shape[2]) / 3.5))))
    return tuple(1 if place in order[: 5 - halvings] else 2 for place in range(5))


def _layers(conv: nn.Conv2d, affine: bool, deviation: float | None = None) -> list[nn.Module]:
    nn.init.normal_(conv.weight, std=deviation or 1 / conv.weight.shape[1])
    norm = nn.BatchNorm2d(conv.out_channels, affine=affine)
    if affine:
        nn.init.constant_(norm.bias, 1e-4)
    return [conv, norm, *[nn.ReLU()] * (conv.groups == 1)]


def _branch(convs: Sequence[Conv], affine: bool) -> nn.Sequential:
    def made(conv: Conv) -> nn.Conv2d:
        return nn.Conv2d(*conv, conv.kernel // 2, groups=conv.inputs if conv.kernel > 1 else 1, bias=False)

    return nn.Sequential(*(layer for conv in convs for layer in _layers(made(conv), affine)))


class Block(nn.Module):
    def __init__(self, slot: Slot, block: str, affine: bool) -> None:
        super().__init__()
        projection, main = slot.branches(block)
        self.projection, self.main = _branch(projection, affine) if projection else None, _branch(main, affine)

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
    """The supernet or, with twenty `blocks`, one network. Only that has batch norms that learn a scale."""
    _check_size(width, strides := strides or strides_for(input_shape))
    channels, affine, slots = _channels(width), blocks is not None, _slots(width, strides)
    stem = _layers(nn.Conv2d(input_shape[0], channels[0], 3, strides[0], 1, bias=False), affine, 0.01)
    if blocks is None:
        layers = [LayerChoice({b: Block(slot, b, False) for b in BLOCKS}, label) for label, slot in zip(LABELS, slots)]
    else:
        named = ShuffleNetSpace.checked({f"layer_{number}": block for number, block in enumerate(blocks, 1)})
        layers = [Block(slot, named[label], True) for label, slot in zip(LABELS, slots)]  # type: ignore[misc]
    nn.init.normal_((linear := nn.Linear(channels[-1], classes, bias=False)).weight, std=0.01)
    head = [_branch([Conv(*channels[-2:])], affine), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), linear]
    parts = {"stem": nn.Sequential(*stem), **dict(zip(LABELS, layers)), "head": nn.Sequential(*head)}
    network = nn.Sequential()
    for name, part in parts.items():
        network.add_module(name, part)
    return network


@functools.lru_cache(128)
def _costs(
    input_shape: tuple[int, ...], classes: int, width: float, strides: tuple
) -> tuple[Cost, list[dict[str, Cost]]]:
    """Of the stem and the head together, and of each block in each layer."""

    def of(branches: Sequence[Sequence[Conv]], sides: Sequence[int]) -> Cost:
        macs = 0
        for branch in branches:
            size = sides
            macs += sum(conv.weights * math.prod(size := shrunk(size, conv.stride)) for conv in branch)
        return Cost(sum(conv.weights + 2 * conv.outputs for branch in branches for conv in branch), macs)

    channels, sides, table = _channels(width), shrunk(input_shape[1:], strides[0]), []
    stem = of([[Conv(9 * input_shape[0], channels[0])]], sides)
    for slot in _slots(width, strides):
        table.append({block: of(slot.branches(block), sides) for block in BLOCKS})
        sides = shrunk(sides, slot.stride)
    head, linear = of([[Conv(*channels[-2:])]], sides), channels[-1] * classes
    return Cost(stem.params + head.params + linear, stem.macs + head.macs + linear), table


class ShuffleNetSpace(Space):
    name = "shufflenet"
    published_for: Values = {"input_shape": [3, 224, 224], "classes": 1000}
    defaults: Values = {"width": 1.0, "strides": (2, 2, 2, 2, 2)}

    def _fitted(self, blocks: Values | None = None) -> dict[str, Any]:
        """The size at which these blocks fill the limits, or else at which the mean network does."""

        def fits(size: Values) -> bool:
            _check_size(**size)
            paths = [blocks] if blocks else [dict.fromkeys(LABELS, block) for block in BLOCKS]
            return statistics.fmean(self.use({**path, **size}) for path in paths) <= 1

        widths = _WIDTHS if self.limits else [1.0]
        for order, more, least in _SHAPES:
            sizes = [
                {"width": w, "strides": strides_for(self.task.input_shape, order, more), **self.options} for w in widths
            ]
            size = sizes[max(0, bisect.bisect_left(sizes, True, key=lambda size: not fits(size)) - 1)]
            if fits(size) and size["width"] >= least:
                break
        return size

    @functools.cached_property
    def _size(self) -> dict[str, Any]:
        return self._fitted()

    def supernet(self, **changes: Any) -> nn.Module:
        return shufflenet(self.task.input_shape, self.task.classes, **self._size | changes)

    def network(self, architecture: Values) -> nn.Module:
        blocks, size = [architecture[label] for label in LABELS], {key: architecture[key] for key in self.defaults}
        return shufflenet(self.task.input_shape, self.task.classes, blocks=blocks, **size)

    def _table(self, size: Values) -> tuple[Cost, list[dict[str, Cost]]]:
        return _costs(tuple(self.task.input_shape), self.task.classes, size["width"], tuple(size["strides"]))

    def cost(self, architecture: Values) -> Cost:
        fixed, table = self._table(architecture)
        return Cost(*map(sum, zip(fixed, *(row[architecture[label]] for label, row in zip(LABELS, table)))))

    def settle(self, pick: Values) -> Architecture:
        return Architecture(pick) | self._size

    def typical(self) -> Architecture:
        rows = self._table(self._size)[1]
        least = {
            label: min(BLOCKS, key=lambda block: (self.limits.use(row[block]), row[block].macs))
            for label, row in zip(LABELS, rows)
        }
        if found := next(filter(self.feasible, (PUBLISHED, least)), None):
            return self.settle(found)
        raise InputError(
            f"No ShuffleNet fits within {self.limits}. On this data the least has {self.needs(self.settle(least))}. "
            "Raise the limit, or lower --image-size."
        )

    @torch.no_grad()
    def start_alike(self, supernet: nn.Module) -> float:
        """Twenty random blocks in a row scramble their input anew on every path, and a short run learns nothing."""
        for label in LABELS:
            for weight in supernet.get_submodule(label).parameters():
                outputs, inputs, kernel, _ = weight.shape
                identity, places = torch.zeros_like(weight), torch.arange(outputs)
                identity[places, places % inputs, kernel // 2, kernel // 2] = weight.norm() / math.sqrt(outputs)
                weight.mul_(0.03).add_(identity)
        return 0.25

    def heaviest_pick(self) -> Architecture:
        return Architecture({label: "k7" if label in ("layer_1", "layer_5") else "xcep" for label in LABELS})

    def adopt(self, architecture: Values) -> Architecture:
        """Of the size asked for, else its own, else the published width. Only the last two shrink to a limit."""
        sized = self.checked(
            {"width": 1.0, "strides": strides_for(self.task.input_shape), **architecture, **self.options}
        )
        return super().adopt(sized if self.use(sized) <= 1 else sized | self._fitted(sized))

    @staticmethod
    def checked(architecture: Values) -> Architecture:
        size = {key: architecture[key] for key in ShuffleNetSpace.defaults if key in architecture}
        _check_size(**{**ShuffleNetSpace.defaults, **size})
        given = relabelled({key: value for key, value in architecture.items() if key not in size}, LABELS)
        blocks = {label: one_of(int(v) if v in tuple("0123") else v, BLOCKS) for label, v in given.items()}
        check(dict.fromkeys(LABELS, BLOCKS), blocks)
        return Architecture({label: blocks[label] for label in LABELS}, **size)

    @staticmethod
    def spelling(architecture: Values) -> dict[str, str]:
        return {"blocks": " ".join(str(BLOCKS.index(architecture[label])) for label in LABELS)}

    @staticmethod
    def describe(architecture: Values) -> list[tuple[str, str]]:
        blocks = iter(architecture[label] for label in LABELS)
        rows = ["3x3", *(" ".join(next(blocks) for _ in range(depth)) for depth in _DEPTHS)]
        if {"width", "strides"} <= set(architecture):
            sizes = zip(rows, _channels(architecture["width"]), architecture["strides"])
            rows = [f"{row}, {channels} channels, stride {stride}" for row, channels, stride in sizes]
        return list(zip(["stem", *(f"stage{number}" for number in range(1, 5))], rows))
