"""Whatever an architecture or a latency table holds, reading it gives a result or an InputError."""

import json
import math
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import set_field

import netcarve
from netcarve import InputError
from netcarve.display import summaries
from netcarve.latency import fitting, tables, timing
from netcarve.models.catalogue import NAMED, read_architecture
from netcarve.models.darts.published import PUBLISHED

GENOTYPE = str(PUBLISHED["PDARTS"])
ODD_VALUES = st.sampled_from([0, -1, 2, 2.0, True, None, "", "x", [], [[]], {}, 10**400, 1e-320, math.nan, math.inf])
BLOCKS = [["dense", 8, 4, 4, 72, 8, 1], ["relu", 8, 4, 4, 1, 0, 1]]
TABLE = timing.table([{"blocks": BLOCKS, "whole": True}] * 50, [1.0] * 50, "onnxruntime", 1)


def places(value):
    """Yield the keys that lead to each part of a JSON value."""
    if isinstance(value, dict | list | tuple):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield [key]
            yield from ([key, *rest] for rest in places(value[key]))


def inspect(target):
    with suppress(InputError):
        summaries.inspection(netcarve.inspect(target, progress=False), target)


@pytest.mark.parametrize("name", ["PDARTS", "SPOS", "CapsNet"])
@given(data=st.data(), value=ODD_VALUES)
def test_an_architecture_with_any_value_anywhere(name, data, value):
    content = {"format": 1, "input_shape": [3, 32, 32], "classes": 10, "choices": dict(NAMED[name])}
    Path("a.json").write_text(json.dumps(content))
    set_field("a.json", data.draw(st.sampled_from(list(places(content)))), value)
    inspect("a.json")


@given(st.integers(0, len(GENOTYPE)), st.integers(0, 9), st.text("()[],'#*-\0\n19e") | st.just("range(9**99)"))
def test_a_genotype_with_any_text_anywhere(start, length, text):
    Path("log.txt").write_text(GENOTYPE[:start] + text + GENOTYPE[start + length :])
    inspect("log.txt")


@given(st.sampled_from(list(places(TABLE | {"rows": TABLE["rows"][:1]}))), ODD_VALUES)
def test_a_latency_table_with_any_value_anywhere(keys, value):
    Path("table.json").write_text(json.dumps(TABLE))
    set_field("table.json", keys, value)
    with suppress(InputError):
        predictor = fitting.fit_predictor(tables.read_table(Path("table.json")))
        assert all(0 < rate < math.inf for rate in predictor.rates.values())


def test_a_genotype_is_found_after_a_long_word_in_a_log():
    Path("log.txt").write_text(f"{'a' * 100_000}\n{GENOTYPE}")
    assert read_architecture("log.txt")["normal"] == PUBLISHED["PDARTS"].normal


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": ' + "[" * 900 + "]" * 900 + "}", "nested too deeply|not valid JSON"),
        ('{"LayerChoice' + "9" * 5000 + '": 1}', "characters"),
    ],
    ids=["deep", "long"],
)
def test_an_architecture_that_is_too_deep_or_too_long_is_refused(text, message):
    Path("a.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_architecture("a.json")
