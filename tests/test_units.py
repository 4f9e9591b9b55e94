import pytest
from hypothesis import given
from hypothesis import strategies as st

from netcarve import InputError
from netcarve.units import format_count, format_seconds, parse_bytes, parse_count, parse_seconds, parse_size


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


@given(st.integers(1, 10**12), st.integers(1, 3599))
def test_what_is_printed_can_be_typed(count, seconds):
    assert count <= parse_count(format_count(count, up=True), "") <= 1.01 * count
    assert parse_seconds(format_seconds(seconds), "") == seconds
