"""Notices that a series has moved to a new level."""

from math import exp, log

LEAST_SHIFT = log(1.15)
NOISE_MULTIPLE = 4
SMOOTHING = 0.2


class Shift:
    """Two values in a row, far from the level and on the same side of it, are a shift. One is a spike."""

    def __init__(self, level: float) -> None:
        self._level = log(level)
        self._noise = LEAST_SHIFT / NOISE_MULTIPLE
        self._strike = 0.0

    @property
    def suspected(self) -> bool:
        return self._strike != 0

    def record(self, value: float) -> float | None:
        """Returns the old level if this value confirms a shift."""
        deviation = log(value) - self._level
        limit = max(LEAST_SHIFT, NOISE_MULTIPLE * self._noise)
        if abs(deviation) > limit and deviation * self._strike > 0:
            old, self._level, self._strike = exp(self._level), log(value), 0.0
            return old
        # Clipped, so that a real shift does not hide itself by passing for noise.
        self._noise += SMOOTHING / 2 * (min(abs(deviation), limit) - self._noise)
        self._strike = deviation if abs(deviation) > limit else 0.0
        if not self._strike:
            self._level += SMOOTHING * deviation
        return None
