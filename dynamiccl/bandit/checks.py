"""Checks on the numbers that users give to controllers, policies and estimators."""

import math
from typing import Any

from dynamiccl.errors import InputError


def number(name: str, value: Any, low: float = 0, high: float = math.inf, *, above: bool = False) -> float:
    """`value` as a finite float in [low, high], or in (low, high] if `above`."""
    try:
        # Not text, but whatever else converts: NumPy scalars, decimals, tensors of one element.
        result = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if math.isfinite(result) and low <= result <= high and not (above and result == low):
        return result
    interval = f"{'(' if above else '['}{low:g}, {high:g}{')' if high == math.inf else ']'}"
    raise InputError(f"{name}={value!r}: expected a number in {interval}")


def count(name: str, value: Any, high: float = math.inf) -> int:
    result = number(name, value, 1, high)
    if not result.is_integer():
        raise InputError(f"{name}={value!r}: expected a whole number")
    return int(result)
