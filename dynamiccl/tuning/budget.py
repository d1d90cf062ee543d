"""The cap on time spent exploring and probing."""

INITIAL_SECONDS = 0.02
WALL_SHARE = 0.005
SAVINGS_SHARE = 0.025
# Quiet hours must not pay for a burst that a user would notice.
CAP_SECONDS = 2.0
CAP_WALL_SHARE = 0.001


class Budget:
    """Seconds that may still be lost. It grows with the job's age and with the time that tuning saved.

    The groups that a process leads share one, so that together they cost no more than one would.
    """

    def __init__(self) -> None:
        self.seconds = INITIAL_SECONDS
        self.age_seconds = 0.0
        self._now: float | None = None
        self._dearest_seconds = 0.0

    def earn(self, now: float, saved_seconds: float) -> None:
        elapsed = 0.0 if self._now is None else max(0.0, now - self._now)
        self._now = max(now, self._now or now)
        self.age_seconds += elapsed
        cap = max(CAP_SECONDS, CAP_WALL_SHARE * self.age_seconds, 2 * self._dearest_seconds)
        self.seconds = min(cap, self.seconds + WALL_SHARE * elapsed + SAVINGS_SHARE * saved_seconds)

    def affords(self, seconds: float) -> bool:
        self._dearest_seconds = max(self._dearest_seconds, seconds)
        return seconds <= max(0.0, self.seconds)

    def spend(self, seconds: float) -> None:
        self.seconds -= seconds
