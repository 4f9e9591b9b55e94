"""Reads and writes the quantities that people type: 15M, 10m, 2GB, 64x48."""

import math
import re

from netcarve.errors import InputError

_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)\s*"
_GROUPED = r"(?<![\d.,_])[1-9]\d{0,2}(?P<separator>[,_])\d{3}(?:(?P=separator)\d{3})*(?:\.\d*)?(?![\d.,_])"
_LARGEST = 1e18  # of any amount, so that it fits in 64 bits
_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9, "t": 1e12}
_SECONDS = {
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
}
_MILLISECONDS = {"": 1, "ms": 1, "us": 1e-3, "s": 1e3}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def _without_grouping(text: str, is_whole: bool) -> str:
    """Remove the separators of thousands. One that is misplaced, or may be a decimal comma, stays.

    `is_whole` says that a number without a unit has no fraction, so that 1,500 cannot mean one and a half.
    """

    def joined(match: re.Match[str]) -> str:
        number = match[0]
        may_be_decimal = number.count(",") == 1 and "." not in number and not (is_whole and number == text)
        return number if may_be_decimal else number.replace(match["separator"], "")

    return re.sub(_GROUPED, joined, text)


def _parse(value: str | float, units: dict, what: str, examples: str, least: float, most_parts: int = 1) -> float:
    """Add up amounts with units, as in 1h30m. `what` names the setting in the error.

    An amount under `least` is refused, since it would be rounded to zero and then read as no limit.
    """
    text = str(value).strip().lower().replace("\u00b5", "u").replace("\u03bc", "u")
    text = _without_grouping(text, is_whole=least == 1)
    refusal = f"{what} is {str(value)!r}, but must be"
    if re.search(r"\d,\d", text):
        raise InputError(f"{refusal} unambiguous. Write it without commas, and with a point for decimals, as in 1.5.")
    parts = re.findall(_NUMBER, text)
    readable = not re.sub(_NUMBER, "", text) and 1 <= len(parts) <= most_parts
    has_units = all(unit in units and (unit or len(parts) == 1) for _, unit in parts)
    total = sum(float(number) * units[unit] for number, unit in parts) if readable and has_units else 0
    if total == 0:
        raise InputError(f"{refusal} an amount above zero, such as {examples}.")
    if not least <= total <= _LARGEST:
        raise InputError(f"{refusal} far {'larger' if total < least else 'smaller'}, such as {examples}.")
    return total


def parse_count(value: str | float, what: str) -> int:
    return math.floor(round(_parse(value, _COUNTS, what, "200k or 15M", least=1), 3))


def parse_seconds(value: str | float, what: str) -> float:
    return _parse(value, _SECONDS, what, "90s, 10m or 1h30m", least=1e-3, most_parts=3)


def parse_milliseconds(value: str | float, what: str) -> float:
    return round(_parse(value, _MILLISECONDS, what, "2ms or 500us", least=1e-9), 9)


def parse_bytes(value: str | float, what: str) -> int:
    return round(_parse(value, _BYTES, what, "800MB or 4GB", least=1))


def parse_size(value: str | int | tuple[int, int], what: str) -> tuple[int, int]:
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    if match := re.fullmatch(r"\s*(\d{1,4})\s*(?:x\s*(\d{1,4})\s*)?", text.lower()):
        size = int(match[1]), int(match[2] or match[1])
        if min(size) >= 1 and max(size) <= 2048:
            return size
    raise InputError(f"{what} is {text!r}, but must be a side or HEIGHTxWIDTH up to 2048, such as 64 or 48x64.")


def format_count(count: float, up: bool = False) -> str:
    """Write a count with three digits. With `up` it is rounded upwards, so that it can be typed as a limit."""
    if up and count >= 1000:
        unit = 10 ** (len(str(math.ceil(count))) - 3)
        count = math.ceil(count / unit) * unit
    count = float(f"{count:.3g}")
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:g}{suffix}"
    return f"{count:g}"


def format_bytes(count: float) -> str:
    """Write a size in the largest unit that it fills."""
    if count >= 1e9:
        return f"{count / 1e9:.2f}GB"
    if count >= 1e7:
        return f"{count / 1e6:.0f}MB"
    if count >= 999_500:
        return f"{count / 1e6:.2f}MB"
    return f"{count / 1e3:.0f}kB" if count >= 1e3 else f"{count:.0f}B"


def format_seconds(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [(hours, "h"), (minutes, "m"), (0 if hours else seconds, "s")]
    return "".join(f"{amount}{unit}" for amount, unit in parts if amount) or "0s"


def counted(count: int, noun: str) -> str:
    """Return "1 epoch" or "2 epochs"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
