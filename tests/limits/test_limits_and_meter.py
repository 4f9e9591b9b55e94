import pytest

from netcarve import InputError
from netcarve.limits import Limits, Meter, Predictor
from netcarve.space import Architecture, Cost
from netcarve.space.blocks import Block

PREDICTOR = Predictor(lanes=1, rates={"relu.calls": 2.0}, headroom=0.8)


class Chain:
    """Each layer costs 10 parameters, 1,000 MACs and 2 ms. Resolving doubles the layers."""

    def __init__(self, limits):
        self.limits = limits
        self.traces = 0

    def cost(self, architecture):
        return Cost(10 * architecture["layers"], 1000 * architecture["layers"])

    def blocks(self, architecture):
        self.traces += 1
        return [Block("relu", 1, 1, 1)] * architecture["layers"]

    def resolve(self, choices):
        return Architecture(layers=2 * choices["layers"])


def test_the_tightest_limit_counts():
    limits = Limits(1000, 50, 10, PREDICTOR)
    assert limits.fraction_used({"macs": 500, "params": 10}) == 0.5
    assert limits.fraction_used({"macs": 500, "params": 100}) == 2
    assert limits.fraction_used({"macs": 500, "latency_ms": 8}) == 1  # a prediction may fill only the headroom
    assert limits.but(predictor=None).fraction_used({"latency_ms": 80}) == 0
    assert limits.fraction_used({}) == Limits().fraction_used({"macs": 1, "params": 1}) == 0


def test_limits_as_text_and_as_a_condition():
    assert str(Limits(2_000_000, 50_000, 1.5)) == "2M MACs and 50k parameters and 1.5 ms"
    assert str(Limits()) == "none"
    assert Limits(latency_ms=1) and not Limits(predictor=PREDICTOR)


def test_a_latency_is_predicted_once_until_a_measurement_replaces_it():
    space = Chain(Limits(latency_ms=10, predictor=PREDICTOR))
    meter = Meter(space)
    assert meter.latency({"layers": 2}) == 4 and meter.fraction_used({"layers": 2}) == 0.5
    assert space.traces == 1
    meter.record_latency({"layers": 2}, 16)
    assert meter.fraction_used({"layers": 2}) == 2 and meter.latency({"layers": 3}) == 6


@pytest.mark.parametrize(
    ("limits", "expected"),
    [(Limits(), 3000), (Limits(params=1), 30), (Limits(1, 1), 3000), (Limits(1, 1, 1, PREDICTOR), 6)],
)
def test_the_limited_cost_is_in_the_measure_of_the_limit(limits, expected):
    assert Meter(Chain(limits)).limited_cost({"layers": 3}) == expected


def test_choices_are_resolved_before_they_are_measured():
    meter = Meter(Chain(Limits(macs=4000)))
    assert meter.fits({"layers": 2}) and not meter.fits({"layers": 3})


def test_a_refusal_says_what_is_needed():
    meter = Meter(Chain(Limits(latency_ms=5, predictor=PREDICTOR)))
    assert meter.needs({"layers": 4}) == "4k MACs and 40 parameters, and needs about 10.5 ms"
    assert meter.require_fit({"layers": 2}) == {"layers": 2}
    with pytest.raises(InputError, match="3,000 MACs and 30 parameters on this data and takes about 6 ms, over the"):
        meter.require_fit({"layers": 3})
