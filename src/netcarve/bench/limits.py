"""Finds the architectures of a table that are within the limits that were typed."""

from netcarve.bench.table import Column, Table
from netcarve.errors import InputError
from netcarve.space import Architecture
from netcarve.units import format_count, parse_count, parse_milliseconds


def within(
    table: Table,
    max_macs: str | float | None = None,
    max_params: str | float | None = None,
    max_latency: str | float | None = None,
    latency: Column | None = None,
) -> set[Architecture]:
    """Return the architectures within the limits. One whose size is unknown is not within a limit on it."""
    allowed = set(table.validation)
    prefix = f"{table.dataset}_" if table.dataset else ""
    for flag, limit, sizes, needed in (
        ("--max-macs", max_macs, table.macs, f"a column {prefix}macs in the table"),
        ("--max-params", max_params, table.params, f"a column {prefix}params in the table"),
        ("--max-latency", max_latency, latency, "--latency-table PATH"),
    ):
        if limit is None:
            continue
        maximum = parse_milliseconds(limit, flag) if sizes is latency else parse_count(limit, flag)
        known = {architecture: size for architecture, size in (sizes or {}).items() if architecture in allowed}
        if not known:
            raise InputError(f"{flag} needs {needed}. Add that, or leave the limit out.")
        allowed = {architecture for architecture, size in known.items() if size <= maximum}
        if not allowed:
            least = min(known.values())
            shown = f"{least}ms" if sizes is latency else format_count(least, up=True)
            raise InputError(f"No architecture is within {flag} {limit}. Raise it to at least {shown}.")
    return allowed
