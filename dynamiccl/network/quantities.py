"""Field types that read rates, sizes and times as people write them: `10 Gbit`, `25 MiB`, `50us`."""

import re
from functools import cache
from typing import Annotated, Any

import pint
from pydantic import BeforeValidator

from dynamiccl.units import rate_text, size_text, time_text

# Our own short list, because pint's reads `Gb` as the gilbert, `Mb` as the megabarn and `mbit` as a
# thousandth of a bit. `mbps` and `gbps` are left out: tc means bytes by them, and most people bits.
_DEFINITIONS = """
kilo- = 1e3 = k- = K-
mega- = 1e6 = M-
giga- = 1e9 = G-
tera- = 1e12 = T-
kibi- = 2**10 = Ki-
mebi- = 2**20 = Mi-
gibi- = 2**30 = Gi-
tebi- = 2**40 = Ti-
byte = [data] = B = Byte
bit = byte / 8 = b = Bit
mbit = 1e6 * bit
gbit = 1e9 * bit
second = [time] = s = sec
millisecond = 1e-3 * second = ms = msec
microsecond = 1e-6 * second = us = usec = µs = μs
nanosecond = 1e-9 * second = ns
minute = 60 * second = min
hour = 60 * minute = h
bps = bit / second
Bps = byte / second
"""
# pint would evaluate any arithmetic, so it is handed the unit alone.
_QUANTITY = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\W\d]+(?:\s*/\s*[^\W\d]+)?)\s*")
_LONGEST_TEXT = 60

RATE_RANGE = (1e3, 12.5e12)
MAX_NBYTES = 2**40
MAX_SECONDS = 365 * 86400


@cache
def _registry() -> Any:
    return pint.UnitRegistry(_DEFINITIONS.splitlines())


def _read(value: Any, units: tuple[str, ...], expected: str) -> tuple[float, str]:
    """The magnitude in the first of `units` that fits, and the full name of the unit as written."""
    match = isinstance(value, str) and len(value) <= _LONGEST_TEXT and _QUANTITY.fullmatch(value)
    if match:
        for unit in units:
            try:
                quantity = _registry().Quantity(float(match[1]), match[2])
                return quantity.m_as(unit), str(quantity.units)
            except (pint.PintError, ValueError):
                continue
    raise ValueError(f"expected {expected}")


def parse_rate(value: Any) -> float:
    """Bytes per second. The `/s` may be left out, as in '10 Gbit'."""
    rate, _ = _read(value, ("byte/second", "byte"), "a rate with its unit, such as '10 Gbit/s' or '250Mbps'")
    low, high = RATE_RANGE
    if not low <= rate <= high:
        raise ValueError(f"expected a rate from {rate_text(low)} to {rate_text(high)}")
    return rate


def parse_size(value: Any) -> int:
    """Bytes. A bare integer is bytes already."""
    expected = "a size in bytes, such as '25 MiB', '4 MB' or 4096"
    nbytes, unit = (value, "byte") if type(value) is int else _read(value, ("byte",), expected)
    if "bit" in unit:  # '25 Mb' is more often a slip for megabytes than a size in bits.
        raise ValueError(f"expected {expected}")
    if not 1 <= nbytes <= MAX_NBYTES:
        raise ValueError(f"expected a size from 1 byte to {size_text(MAX_NBYTES)}")
    return round(nbytes)


def parse_time(value: Any) -> float:
    """Seconds. Only zero may go without a unit."""
    if type(value) in (int, float) and value == 0:
        return 0.0
    seconds, _ = _read(value, ("second",), "a time with its unit, such as '50us', '20 ms' or '2 min'")
    if seconds > MAX_SECONDS:
        raise ValueError(f"expected a time of at most {time_text(MAX_SECONDS)}")
    return seconds


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Rate = Annotated[float, BeforeValidator(parse_rate)]
Size = Annotated[int, BeforeValidator(parse_size)]
Time = Annotated[float, BeforeValidator(parse_time)]
OneOrMany = BeforeValidator(_listed)
