"""Notices that a series has moved to a new level."""

from math import exp, log, sqrt

LEAST_SHIFT = log(1.15)
NOISE_MULTIPLE = 4
SMOOTHING = 0.15
LEVEL_VALUES = 8


class Shift:
    """Two values in a row, far from the level and on the same side of it, are a shift. One is a spike.

    The level is the mean of the first few values and then stays put, so that a slow slide shows too.
    """

    def __init__(self, level: float) -> None:
        self._level = self._last = log(level)
        self._count = 1
        self.noise = LEAST_SHIFT / NOISE_MULTIPLE
        """The usual relative error of one value."""
        self._strike = 0.0

    @property
    def suspected(self) -> bool:
        return self._strike != 0

    def record(self, value: float) -> float | None:
        """Returns the old level if this value confirms a shift."""
        deviation, jump, self._last = log(value) - self._level, log(value) - self._last, log(value)
        limit = max(LEAST_SHIFT, NOISE_MULTIPLE * self.noise)
        # From value to value, and clipped, so that neither a slide nor a shift passes for noise.
        self.noise += SMOOTHING * (min(abs(jump), limit) / sqrt(2) - self.noise)
        if abs(deviation) > limit and deviation * self._strike > 0:
            old, self._level, self._count, self._strike = exp(self._level), log(value), 1, 0.0
            return old
        self._strike = deviation if abs(deviation) > limit else 0.0
        if not self._strike and self._count < LEVEL_VALUES:
            self._count += 1
            self._level += deviation / self._count
        return None
