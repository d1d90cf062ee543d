"""Keeps track of how far each rank's clock is from the first rank's."""

import math
from functools import cache
from pathlib import Path

from dynamiccl.debug import log_error

DRIFT = 50e-6


@cache
def machine(namespace: str) -> str | None:
    """Equal for two processes that run on one kernel and share this kind of namespace.

    None where that cannot be told, as in some sandboxes.
    """
    link = Path("/proc/self/ns", namespace)
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {link.readlink() if link.exists() else ''}" if boot else None
    except OSError as error:
        log_error(error)
        return None


class Clocks:
    def __init__(self, size: int) -> None:
        self.offsets = [0.0] * size
        self.round_trips = [0.0] * size
        self._errors = [math.inf] * size
        self._times = [0.0] * size

    def record(self, rank: int, asked: float, reading: float, answered: float) -> None:
        """Keeps the reading unless an earlier one, allowing for drift since, was tighter."""
        error = (answered - asked) / 2
        if error <= self._errors[rank] + DRIFT * (answered - self._times[rank]):
            self.offsets[rank] = reading - (asked + answered) / 2
            self.round_trips[rank], self._errors[rank], self._times[rank] = 2 * error, error, answered
