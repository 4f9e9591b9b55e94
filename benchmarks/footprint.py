"""How well RAM and flash are predicted, against the int8 file in LiteRT for Microcontrollers.

python benchmarks/footprint.py [--count 40] [--seed 0]
"""

import argparse
import random
from collections.abc import Iterator

import numpy as np
from measuring import print_row
from torch import nn

from netcarve.job.footprint_checks import measure_footprint
from netcarve.limits import Limits, footprint
from netcarve.models import elastic
from netcarve.models.cuts.labels import END, RESOLUTION
from netcarve.models.cuts.original import Original
from netcarve.models.cuts.space import CutSpace
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.pretrained import backbone_source, load_backbone
from netcarve.models.space import Shapes
from netcarve.space.blocks import Block

Case = tuple[nn.Module, list[Block]]


def from_scratch(rng: random.Random) -> Iterator[Case]:
    while True:
        side = rng.choice([24, 32, 48, 64, 96])
        shapes = Shapes((rng.choice([1, 3]), side, side), rng.choice([2, 10, 80]))
        ram = max(rng.choice([20_000, 55_000, 100_000, 256_000]), 12 * side**2)
        space = ElasticSpace(shapes, Limits(50_000_000, ram=ram, flash=rng.choice([30_000, 100_000, 500_000])))
        options = elastic.options_around(space.baseline())
        architecture = elastic.canonical({label: rng.choice(values) for label, values in options.items()})
        yield space.network(architecture), space.blocks(architecture)


def cuts(name: str, rng: random.Random) -> Iterator[Case]:
    space = CutSpace(Shapes((3, 128, 128), 10), Limits(), None, Original(load_backbone(backbone_source(name), 3)))
    space.resizes_outside = True
    while True:
        choices = {RESOLUTION: rng.choice([64, 80, 96, 128]), END: rng.choice(list(space.trace().heads)[:2])}
        if rng.random() < 0.7:
            choices |= {label: rng.choice(values[len(values) // 3 :]) for label, values in space.inner_values.items()}
        cut = space.canonical(space.whole | choices)
        yield space.network(cut)[-2:], space.blocks(cut)


def families(rng: random.Random) -> dict[str, Iterator[Case]]:
    backbones = ("mobilenetv4_conv_small", "lite0", "resnet18")
    return {"from scratch": from_scratch(rng), **{f"cuts of {name}": cuts(name, rng) for name in backbones}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=40, help="networks from scratch; each backbone has a quarter")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print_row("networks", "count", "arena: mean error", "worst", "within 5%", "flash: mean error", "worst", "within 5%")
    for name, cases in families(random.Random(args.seed)).items():
        count = args.count if name == "from scratch" else args.count // 4
        errors = []
        for _, (network, blocks) in zip(range(count), cases):
            errors.append(np.divide(footprint.predict(blocks), measure_footprint(network, blocks[0][1:4])) - 1)
        cells = [
            (f"{abs(x).mean():.1%}", f"{max(x, key=abs):+.1%}", (abs(x) <= 0.05).sum()) for x in np.transpose(errors)
        ]
        print_row(name, count, *cells[0], *cells[1])


if __name__ == "__main__":
    main()
