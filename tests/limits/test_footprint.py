"""The predicted RAM and flash, against the real file in the real interpreter."""

import random

import pytest

from netcarve.job.footprint_checks import measure_footprint
from netcarve.limits import Limits, footprint
from netcarve.models import elastic
from netcarve.models.elastic.space import ElasticSpace
from netcarve.models.space import Shapes
from netcarve.space.blocks import traced

pytest.importorskip("tflite_micro")


@pytest.mark.parametrize(("shape", "ram"), [((3, 32, 32), 60_000), ((1, 48, 40), 30_000), ((3, 64, 64), 120_000)])
def test_a_network_of_the_micro_style_is_predicted_within_a_twentieth(shape, ram):
    space = ElasticSpace(Shapes(shape, 10), Limits(ram=ram, flash=ram))
    rng = random.Random(ram)
    options = elastic.options_around(space.baseline())
    architecture = elastic.canonical({label: rng.choice(values) for label, values in options.items()})
    network = space.network(architecture)
    assert space.blocks(architecture) == traced(network, shape)
    predicted = footprint.predict(space.blocks(architecture))
    assert list(predicted) == pytest.approx(list(measure_footprint(network, shape)), rel=0.05)


@pytest.mark.parametrize("flash", [49_000, 98_000])
def test_under_little_flash_each_weight_works_as_hard_as_in_mlperfs_resnet8(flash):
    space = ElasticSpace(Shapes((3, 32, 32), 10), Limits(80_000_000, ram=56_000, flash=flash))
    centre = space.baseline()
    measured = measure_footprint(space.network(centre), (3, 32, 32))
    assert measured.ram <= 56_000 and 0.75 * flash <= measured.flash <= flash
    assert space.cost(centre).macs / space.cost(centre).params > 12_500_000 / 78_000
