"""Judges the plans by the job's own progress: winning the collective is no use if the step gets longer."""

from collections import deque
from math import log, sqrt
from statistics import fmean, stdev

LEAST_TRIALS = 3
LEAST_GAIN = 0.01
SHORTEST_GAP, LONGEST_GAP = 2, 64


class Pace:
    """Now and then runs a whole epoch the other way (stock for plans, or back), and compares step times."""

    def __init__(self) -> None:
        self.vetoed = False
        """The job runs faster on stock, whatever the collectives' own times say."""
        self._gains: deque[float] = deque(maxlen=10)
        self._usual: float | None = None
        self._gap = self._due_in = SHORTEST_GAP

    @property
    def trial_due(self) -> bool:
        return self._due_in <= 0 and self._usual is not None

    def begin_trial(self) -> None:
        self._due_in = self._gap + 1

    def record_usual(self, seconds_per_byte: float) -> None:
        self._usual = seconds_per_byte
        self._due_in -= 1

    def record_trial(self, seconds_per_byte: float) -> float:
        """Returns the share of the trial's time that was lost."""
        usual, self._usual = self._usual or seconds_per_byte, None
        self._gains.append(log(usual / seconds_per_byte))
        if len(self._gains) >= LEAST_TRIALS:
            gain, error = fmean(self._gains), stdev(self._gains) / sqrt(len(self._gains))
            if gain > max(LEAST_GAIN, 2.5 * error):
                self.vetoed = not self.vetoed
                self._gains.clear()
                self._gap = SHORTEST_GAP
            elif gain + error < LEAST_GAIN:
                self._gap = min(2 * self._gap, LONGEST_GAP)
        return max(0.0, 1 - usual / seconds_per_byte)
