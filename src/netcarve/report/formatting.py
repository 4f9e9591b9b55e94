"""Formats numbers for the report."""

from collections.abc import Sequence

from netcarve.units import format_seconds


def percent(fraction: float) -> str:
    return f"{fraction:.1%}"


def percent_range(interval: Sequence[float]) -> str:
    return f"{100 * interval[0]:.1f}\N{NO-BREAK SPACE}to\N{NO-BREAK SPACE}{percent(interval[1])}"


def milliseconds(amount: float) -> str:
    return f"{amount:.3g} ms" if amount < 100 else f"{amount:,.0f} ms"


def duration(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds < 10 else format_seconds(seconds)


def plural(count: int, noun: str, irregular: str = "") -> str:
    """Return a count with its noun, as in "1 class" and "3 classes"."""
    nouns = irregular or f"{noun}s"
    return f"{count:,} {noun if count == 1 else nouns}"
