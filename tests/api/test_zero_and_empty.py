"""Zero, an empty text and a bool are values, and are never taken for a flag that was left out."""

from pathlib import Path

import pytest

import netcarve
from netcarve import InputError
from netcarve.job.request import make_request


@pytest.mark.parametrize(
    "flags",
    [
        *[{name: ""} for name in ("out", "task", "label", "unlabelled")],
        *[{name: 0} for name in ("resize", "metric", "runtime", "options", "devices", "memory")],
        *[{name: True} for name in ("epochs", "seed", "devices", "latency_threads")],
        *[{name: 10**30} for name in ("epochs", "seed", "devices", "time", "max_macs")],
        {"max_latency": 1e-12},
        {"memory": 0.1},
    ],
    ids=str,
)
def test_search_refuses_it_by_name(flags):
    (name,) = flags
    with pytest.raises(InputError, match=f"{name.replace('_', '-')} (is|must)"):
        netcarve.search("demo", **flags)
    assert not any(Path().iterdir())


@pytest.mark.parametrize("flags", [{"epochs": 0}, {"time": 0}, {"time": ""}, {"data": ""}], ids=str)
def test_export_refuses_it_even_for_the_point_that_is_trained(flags, finished):
    (name,) = flags
    picked = next(point["id"] for point in finished.front if point["picked"])
    with pytest.raises(InputError, match=f"--{name} is"):
        netcarve.export_run(finished, pick=picked, **flags)


def test_the_other_commands_refuse_it(finished):
    with pytest.raises(InputError, match="Leave out --searcher, --out and the limits"):
        netcarve.benchmark("table.csv", run=finished, max_macs=0)
    with pytest.raises(InputError, match="--out is empty"):
        netcarve.profile("")
    with pytest.raises(InputError, match="--devices is True"):
        netcarve.resume(finished, devices=True)


@pytest.mark.parametrize("name", ["device", "group", "metric", "resize", "runtime"])
def test_an_empty_text_is_the_default_where_the_release_took_it_so(name):
    assert make_request("demo", **{name: ""}) == make_request("demo")
