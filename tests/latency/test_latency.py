"""Limits on latency. No test here depends on how fast the machine is: where time decides, a formula stands for it."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
from support import fresh_python, weights

import netcarve
from netcarve import InputError
from netcarve.job import latency_checks
from netcarve.latency import fitting, measure, samples, tables, timing
from netcarve.latency.measure import Deployment
from netcarve.limits import Limits
from netcarve.models import elastic
from netcarve.models.catalogue import SPACES
from netcarve.models.elastic import scaling
from netcarve.models.space import Shapes
from netcarve.space.blocks import traced
from netcarve.units import parse_milliseconds

SMALL = {  # options that leave fewer layers, or fewer sizes, to trace
    "darts": {"nodes": 2, "operations": ["skip_connect", "dil_conv_3x3"]},
    "shufflenet": {"strides": (2, 2, 2, 1, 1)},
    "nb201": {"channels": 4, "cells": 1},
    "macro": {"channels": 4},
}


def slow_device(blocks):
    """Milliseconds on a device where a depthwise multiplication costs ten dense ones."""
    rates = {"depthwise": 1e-5, "dense": 1e-6, "pointwise": 1e-6}
    return sum(0.001 + rates.get(b.kind, 0) * b.channels * b.height * b.width * b.reads for b in blocks)


@pytest.fixture(scope="module")
def stored():
    rows = [
        {"blocks": traced(sample.network, sample.input_shape), "whole": sample.whole} for sample in samples.samples()
    ]
    assert len(rows) == samples.COUNT
    return timing.table(rows, [slow_device(row["blocks"]) for row in rows], "onnxruntime", 1)


@pytest.fixture
def table(stored):
    (path := Path("table.json").absolute()).write_text(json.dumps(stored))
    return path


@pytest.fixture
def few_samples(monkeypatch):
    every = samples.samples
    monkeypatch.setattr(samples, "samples", lambda: itertools.islice(every(), 0, 160, 13))
    monkeypatch.setattr(tables, "_FEWEST_ROWS", 10)


def truth(run):
    return slow_device(traced(run.model, (1, 12, 12)))


@pytest.mark.parametrize("seed", range(8))
def test_blocks_by_arithmetic_are_those_of_a_trace(seed):
    rng = random.Random(seed)
    task = Shapes((rng.choice([1, 3]), rng.randint(9, 40), rng.randint(9, 40)), 5)
    options = scaling.options_around(scaling.reference(task, Limits(rng.choice([300_000, 3_000_000]))))
    resnets = SPACES["resnet"](task, Limits())
    spaces = {SPACES["elastic"](task, Limits()): options}
    if seed < 2:
        spaces[resnets] = resnets.values
    for space, values in spaces.items():
        path = {label: rng.choice(choices) for label, choices in values.items()}
        assert space.blocks(path) == traced(space.network(path), task.input_shape)


def test_the_fit_predicts_networks_that_it_has_not_seen_despite_disturbed_rows(stored):
    rows = [row | {"ms": row["ms"] * (3 if index % 25 == 0 else 1)} for index, row in enumerate(stored["rows"])]
    Path("noisy.json").write_text(json.dumps(stored | {"rows": rows}))
    predictor, rng, task = (
        fitting.fit_predictor(tables.read_table(Path("noisy.json"))),
        random.Random(0),
        Shapes((3, 48, 40), 7),
    )
    options = scaling.options_around(scaling.reference(task, Limits(9_000_000)))
    for _ in range(20):
        blocks = elastic.blocks({label: rng.choice(v) for label, v in options.items()}, task.input_shape, 7)
        assert predictor(blocks) == pytest.approx(slow_device(blocks), rel=0.03)


@pytest.mark.parametrize("seed", range(10))
def test_the_non_negative_fit_meets_the_conditions_of_an_optimum(seed):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(30, 12)), random.normal(size=30)
    x = fitting.non_negative_fit(a, b)
    slopes = a.T @ (a @ x - b)
    assert (x >= 0).all() and (slopes > -1e-6).all() and np.abs(slopes * x).max() < 1e-6


def test_a_measurement_outlasts_a_busy_spell(monkeypatch):
    clock = [0.0]

    def run():
        clock[0] += 0.003 if clock[0] < 0.3 else 0.001

    monkeypatch.setattr(measure.time, "perf_counter", lambda: clock[0])
    assert measure.latency(run, 1, 0.1).best == pytest.approx(3)
    clock[0] = 0
    assert measure.latency(run, 1, 0.1, limit=2) == pytest.approx((1, 3))


@pytest.mark.usefixtures("method_alone")
def test_another_devices_table_limits_a_search_that_resumes_without_it(shapes_npz, quick, table, broken_up):
    arguments = quick | {"max_macs": None, "max_latency": "250us", "latency_table": table, "epochs": 3}
    run = netcarve.search(shapes_npz, **arguments)
    assert 0.12 < truth(run) <= 0.25 and run.result["predicted_latency_ms"] == pytest.approx(truth(run), rel=0.05)
    latencies = [point["latency_ms"] for point in run.front]
    assert latencies == sorted(latencies) and latencies[0] < latencies[-1] / 2 and latencies[-1] <= 0.25

    def go():
        if not Path("again").exists():
            return netcarve.search(shapes_npz, out="again", **arguments)
        table.unlink(missing_ok=True)
        return netcarve.resume("again", progress=False)

    assert weights(broken_up(25, go)[0].path) == weights(run.path)
    moved = run.path.rename("moved")
    cheapest, _ = broken_up(25, netcarve.export_run, moved, pick=run.front[0]["id"], epochs=1, progress=False)
    assert truth(cheapest) == pytest.approx(latencies[0], rel=0.1)


@pytest.mark.parametrize("name", ["darts", "shufflenet", "capsnet", "resnet", "nb201", "macro"])
def test_every_space_keeps_to_a_limit_or_says_what_it_needs(name, table):
    predictor, task = fitting.fit_predictor(tables.read_table(table)), Shapes((1, 12, 12), 3)
    with pytest.raises(InputError, match=r"needs about ([\d.]+) ms") as refusal:
        SPACES[name](task, Limits(latency_ms=0.001, predictor=predictor), SMALL.get(name)).baseline()
    limit = float(str(refusal.value).split("needs about ")[1].split()[0])
    space = SPACES[name](task, Limits(latency_ms=limit, predictor=predictor), SMALL.get(name))
    assert slow_device(traced(space.network(space.baseline()), task.input_shape)) <= limit


@pytest.fixture
def here(stored, monkeypatch, tmp_path):
    """Makes this machine the slow device, but for a `surprise` that its table does not show."""
    facts = {"profiles": 0, "surprise": lambda blocks: 1}

    def profiled(*_):
        facts["profiles"] += 1
        return stored

    def measured(self, network, input_shape, *_):
        blocks = traced(network, input_shape)
        return facts["surprise"](blocks) * slow_device(blocks)

    monkeypatch.setenv("NETCARVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tables, "_profile", profiled)
    monkeypatch.setattr(Deployment, "measure", measured)
    monkeypatch.setattr(measure, "latency", lambda *_: measure.Latency(0.01, 0.01))  # of the exported file
    return facts


def test_the_winner_is_measured_and_under_epochs_its_first_measurement_stands(shapes_npz, quick, here):
    arguments = quick | {"max_macs": None, "max_latency": 0.3, "epochs": 3, "method": "carve"}
    favourite = []

    def surprise(blocks):
        """All are slower than the table says, and the search's favourite much more so."""
        if not favourite and list(Path().rglob("supernet.pt")):
            favourite.append(blocks)
        return 4 if blocks in favourite else 1.5

    here["surprise"] = surprise
    run = netcarve.search(shapes_npz, **arguments)
    events = [json.loads(line) for line in (run.path / "events.jsonl").read_text().splitlines()]
    first, *_, last = (event for event in events if event["event"] == "confirmed")
    assert not first["within"] and last["within"] and 1.5 * truth(run) <= 0.3
    assert first["architecture"] != last["architecture"] == dict(run.architecture)
    here["surprise"] = lambda blocks: 0.5
    assert weights(netcarve.search(shapes_npz, **arguments).path) == weights(run.path) and here["profiles"] == 1


def test_a_given_network_is_refused_by_its_measurement(shapes_npz, finished, here):
    here["surprise"] = lambda blocks: 4
    with pytest.raises(InputError, match=r"takes about [\d.]+ ms, over the limit"):
        netcarve.train(shapes_npz, finished.path, max_latency=2 * truth(finished), epochs=1, progress=False)


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_a_real_profile_and_a_real_measurement(runtime, shapes_npz, few_samples, monkeypatch, tmp_path):
    monkeypatch.setenv("NETCARVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(timing, "_PASSES", 1)
    monkeypatch.setattr(latency_checks, "SECONDS", 0.02)
    run = netcarve.train(
        shapes_npz, "default", max_latency="1s", max_macs="100k", runtime=runtime, epochs=1, progress=False
    )
    assert run.result["latency_runtime"] == runtime and 0 < run.latency_ms <= 1000


def test_the_kit_runs_with_onnx_runtime_and_numpy_alone(few_samples):
    tables.write_kit(Path("kit"), 2, lambda _: None)
    bare = "import sys, runpy; sys.modules.update(dict.fromkeys(['torch', 'netcarve', 'onnx', 'PIL'])); "
    done = fresh_python(
        "-c", bare + "sys.argv[1:] = ['--threads', '1']; runpy.run_path('kit/measure.py', run_name='__main__')"
    )
    assert done.returncode == 0, done.stderr
    table = tables.read_table(Path("latency-table.json"))
    assert (
        table.deployment == ("onnxruntime", 1)
        and fitting.fit_predictor(table, winner_is_measured=False).headroom <= 0.9
    )
    with pytest.raises(InputError, match="holds no measurements"):
        tables.read_table(Path("kit/blocks.json"))
    with pytest.raises(InputError, match="in use already"):
        tables.write_kit(Path(), 1, lambda _: None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_latency": "2 parsecs"}, "such as 2ms"),
        ({"max_latency": "1us"}, "needs about"),
        ({"max_latency": None}, "Add one"),
        ({"latency_threads": 4}, "was measured in ONNX Runtime on one CPU thread"),
        ({"runtime": "coreml"}, "onnxruntime.*torch.*litert"),
        ({"latency_table": "missing.json"}, "netcarve profile"),
        ({"latency_table": None, "latency_threads": 1000}, "this machine has"),
    ],
)
def test_refusals(changes, message, shapes_npz, quick, table):
    with pytest.raises(InputError, match=message):
        netcarve.search(shapes_npz, **quick | {"max_latency": "1ms", "latency_table": table} | changes)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "damage", [{"threads": 0}, {"runtime": "tflite"}, {"rows": [{"blocks": [], "whole": 0, "ms": 1}] * 60}, {"rows": 3}]
)
def test_a_table_that_makes_no_sense_is_refused(damage, stored):
    Path("odd.json").write_text(json.dumps(stored | damage))
    with pytest.raises(InputError, match=r"odd\.json"):
        tables.read_table(Path("odd.json"))


def test_latencies_as_people_write_them():
    assert {parse_milliseconds(text, "") for text in (0.5, "0.5", ".5 ms", "500us", "500\u00b5s", "0.0005s")} == {0.5}
