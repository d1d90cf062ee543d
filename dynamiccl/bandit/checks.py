"""Checks on the numbers that users give to controllers, policies and estimators."""

import math
from numbers import Real

from dynamiccl.errors import InputError


def number(name: str, value: object, low: float = 0, high: float = math.inf, *, above: bool = False) -> float:
    """`value` as a finite float in [low, high], or in (low, high] if `above`."""
    if isinstance(value, Real) and math.isfinite(result := float(value)):
        if low < result <= high or (result == low and not above):
            return result
    interval = f"{'(' if above else '['}{low:g}, {high:g}{')' if high == math.inf else ']'}"
    raise InputError(f"{name}={value!r}: expected a number in {interval}")


def count(name: str, value: object, high: float = math.inf) -> int:
    result = number(name, value, 1, high)
    if not result.is_integer():
        raise InputError(f"{name}={value!r}: expected a whole number")
    return int(result)
