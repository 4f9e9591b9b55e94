"""The choice of a winner by its measured latency, under a limit of 100 ms."""

from types import SimpleNamespace

from netcarve.limits import Limits, Meter, Predictor
from netcarve.methods.latency_limit import first_within_latency
from netcarve.space import Architecture
from netcarve.training.context import Supervisor


class Timings:
    """A space whose networks are the milliseconds that they measure. All are predicted to take 50."""

    limits = Limits(latency_ms=100, predictor=Predictor(lanes=1, rates={}, headroom=1))

    def __init__(self):
        self.meter = Meter(self)
        self.meter.latency = lambda architecture: 50

    def resolve(self, choices):
        return choices

    def network(self, architecture):
        return architecture["ms"]

    def baseline(self):
        return Architecture(ms=10)


def winner_among(*latencies):
    context = SimpleNamespace(timer=float, supervisor=Supervisor())
    return first_within_latency(context, Timings(), [Architecture(ms=ms) for ms in latencies])["ms"]


def test_the_best_candidate_that_leaves_a_margin_wins():
    assert winner_among(101, 99, 95, 60) == 95


def test_the_baseline_wins_if_every_candidate_is_too_slow():
    assert winner_among(120, 110) == 10
