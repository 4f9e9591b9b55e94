"""Splits a run's data, the same way whenever the run comes back to it."""

from netcarve.data.dataset import Dataset, Source
from netcarve.data.splits import make_splits
from netcarve.job import paper_protocol
from netcarve.job.request import Request


def split(source: Source, request: Request) -> Dataset:
    if request.paper:
        return paper_protocol.split(source, request)
    return make_splits(source, request.seed, request.group, request.no_test)
