"""The first guard: a cap on the time spent exploring and probing."""

from dynamiccl.constants import TUNING


class Budget:
    """Seconds that may still be lost. It grows with the job's age and with the time that tuning saved.

    The groups that a process coordinates share one, so that together they cost no more than one would.
    """

    def __init__(self) -> None:
        self.seconds = TUNING.budget_initial_seconds
        self.age_seconds = self._dearest_seconds = 0.0
        self._now: float | None = None

    def earn(self, now: float, saved_seconds: float) -> None:
        elapsed = 0.0 if self._now is None else max(0.0, now - self._now)
        self._now = max(now, self._now or now)
        self.age_seconds += elapsed
        cap = max(TUNING.budget_cap_seconds, TUNING.budget_cap_share * self.age_seconds)
        earned = TUNING.budget_wall_share * elapsed + TUNING.budget_savings_share * saved_seconds
        # However dear a look is, it must come within reach.
        self.seconds = min(max(cap, 2 * self._dearest_seconds), self.seconds + earned)

    def affords(self, seconds: float) -> bool:
        self._dearest_seconds = max(self._dearest_seconds, seconds)
        return seconds <= max(0.0, self.seconds)

    def spend(self, seconds: float) -> None:
        self.seconds -= seconds
