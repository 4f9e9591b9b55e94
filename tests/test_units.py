import pytest
from hypothesis import given
from hypothesis import strategies as st

from netcarve import InputError
from netcarve.units import (
    format_bytes,
    format_count,
    format_seconds,
    parse_bytes,
    parse_count,
    parse_milliseconds,
    parse_seconds,
    parse_size,
)


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        *[(parse_count, text, 4_100_000) for text in ("4.1M", "4.1m", "4100k", "4.1e6", "4,100,000", 4.1e6, " 4.1 M")],
        *[(parse_seconds, text, 5400) for text in ("90m", "1.5h", "1h30m", "1h 30 min", "5400", 5400)],
        *[(parse_bytes, text, 2 * 10**9) for text in ("2GB", "2g", "2000MB", 2e9)],
        (parse_bytes, "2GiB", 2**31),
        (parse_size, "48x64", (48, 64)),
        (parse_size, 32, (32, 32)),
    ],
)
def test_amounts(parse, text, value):
    assert parse(text, "--flag") == value


@pytest.mark.parametrize("parse", [parse_count, parse_seconds, parse_bytes, parse_size])
@pytest.mark.parametrize("text", ["", "0", "-5", "nan", "inf", "1e999", "1,5", "5 5", "ten", "5x", "1.2.3", True])
def test_nonsense_is_refused_by_name(parse, text):
    with pytest.raises(InputError, match="--flag"):
        parse(text, "--flag")


@pytest.mark.parametrize("parse", [parse_count, parse_seconds, parse_bytes, parse_milliseconds])
@pytest.mark.parametrize(
    "text", ["0,500", "0,500M", "1,500m", "1234,567", "1,00,000", "1.000,500", "0_500", "1,000_000"]
)
def test_a_decimal_comma_or_a_wrong_grouping_is_refused(parse, text):
    with pytest.raises(InputError, match="--flag"):
        parse(text, "--flag")


def test_a_comma_groups_thousands_only_where_it_cannot_be_decimal():
    assert parse_count("200,000", "") == parse_count("200_000", "") == 200_000
    assert parse_count("1,500.5k", "") == 1_500_500
    assert parse_milliseconds("1,000,000us", "") == 1000
    with pytest.raises(InputError, match="without commas"):
        parse_milliseconds("1,500", "")


@pytest.mark.parametrize("parse", [parse_count, parse_seconds, parse_bytes, parse_milliseconds])
@pytest.mark.parametrize(("amount", "advice"), [(1e-12, "far larger"), (1e300, "far smaller")])
def test_an_amount_that_would_vanish_or_overflow_is_refused(parse, amount, advice):
    with pytest.raises(InputError, match=advice):
        parse(amount, "--flag")


def test_a_size_is_written_in_a_unit_that_it_fills():
    sizes = [0, 12, 4200, 999_600, 1_250_000, 52e6, 3e9]
    assert [format_bytes(size) for size in sizes] == ["0B", "12B", "4kB", "1.00MB", "1.25MB", "52MB", "3.00GB"]


@given(st.integers(1, 10**12), st.integers(1, 3599))
def test_what_is_printed_can_be_typed(count, seconds):
    assert count <= parse_count(format_count(count, up=True), "") <= 1.01 * count
    assert parse_seconds(format_seconds(seconds), "") == seconds
