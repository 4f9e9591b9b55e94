"""The cells that the papers report: NASNet-A (Zoph et al., 2018), AmoebaNet-A (Real et al., 2019), DARTS (Liu et
al., 2019), P-DARTS (Chen et al., 2019) and PC-DARTS (Xu et al., 2020), under the names that their code uses.
"""

from netcarve.models.darts.genotype import Gene, Genotype
from netcarve.models.darts.operations import SKIP

_SHORT = {"skip": SKIP, "max": "max_pool_3x3", "avg": "avg_pool_3x3", "flat7": "conv_7x1_1x7"}
_SHORT |= {f"{kind}{size}": f"{kind}_conv_{size}x{size}" for kind in ("sep", "dil") for size in (3, 5, 7)}


def _gene(text: str) -> Gene:
    pairs = (word.split(":") for word in text.split())
    return tuple((_SHORT[operation], int(source)) for operation, source in pairs)


def _cells(normal: str, reduce: str, normal_concat: str = "2345", reduce_concat: str = "2345") -> Genotype:
    return Genotype(_gene(normal), tuple(map(int, normal_concat)), _gene(reduce), tuple(map(int, reduce_concat)))


PUBLISHED = {
    "NASNet": _cells(
        "sep5:1 sep3:0  sep5:0 sep3:0  avg:1 skip:0  avg:0 avg:0  sep3:1 skip:1",
        "sep5:1 sep7:0  max:1 sep7:0  avg:1 sep5:0  skip:3 avg:2  sep3:2 max:1",
        "23456",
        "456",
    ),
    "AmoebaNet": _cells(
        "avg:0 max:1  sep3:0 sep5:2  sep3:0 avg:3  sep3:1 skip:1  skip:0 avg:1",
        "avg:0 sep3:1  max:0 sep7:2  sep7:0 avg:1  max:0 max:1  flat7:0 sep3:5",
        "456",
        "346",
    ),
    "DARTS_V1": _cells(
        "sep3:1 sep3:0  skip:0 sep3:1  skip:0 sep3:1  sep3:0 skip:2",
        "max:0 max:1  skip:2 max:0  max:0 skip:2  skip:2 avg:0",
    ),
    "DARTS_V2": _cells(
        "sep3:0 sep3:1  sep3:0 sep3:1  sep3:1 skip:0  skip:0 dil3:2",
        "max:0 max:1  skip:2 max:1  max:0 skip:2  skip:2 max:1",
    ),
    "PDARTS": _cells(
        "skip:0 dil3:1  skip:0 sep3:1  sep3:1 sep3:3  sep3:0 dil5:4",
        "avg:0 sep5:1  sep3:0 dil5:2  max:0 dil3:1  dil3:1 dil5:3",
    ),
    "PC_DARTS_cifar": _cells(
        "sep3:1 skip:0  sep3:0 dil3:1  sep5:0 sep3:1  avg:0 dil3:1",
        "sep5:1 max:0  sep5:1 sep5:2  sep3:0 sep3:3  sep3:1 sep3:2",
    ),
    "PC_DARTS_image": _cells(
        "skip:1 sep3:0  sep3:0 skip:1  sep3:1 sep3:3  sep3:1 dil5:4",
        "sep3:0 skip:1  dil5:2 max:1  sep3:2 sep3:1  sep5:0 sep3:3",
    ),
}
PUBLISHED |= {"DARTS": PUBLISHED["DARTS_V2"], "PCDARTS": PUBLISHED["PC_DARTS_cifar"]}
