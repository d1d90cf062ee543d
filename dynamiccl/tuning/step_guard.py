"""The second guard: an arm that wins the collective is no use if the job's step gets longer."""

from collections import deque
from math import log, sqrt
from statistics import fmean, stdev

from dynamiccl.constants import TUNING
from dynamiccl.debug import logger
from dynamiccl.tuning.reports import Report


class StepGuard:
    """Runs a *trial*, a whole interval the other way (stock for the best arms, or back), and compares it with
    the interval before. Trials grow rarer as the answer grows plainer.
    """

    def __init__(self) -> None:
        self.vetoed = False
        """The job runs faster on stock, whatever the collectives' own times say."""
        self.in_trial = self._was_trial = False
        """Of the interval that was last decided."""
        self._gains: deque[float] = deque(maxlen=TUNING.trials_kept)
        self._due_in = 1.0
        self._usual: float | None = None
        self._opened: tuple[float, int] | None = None

    @property
    def trial_due(self) -> bool:
        return self._due_in <= 0 and self._usual is not None and not (self.in_trial or self._was_trial)

    def skip(self) -> None:
        """The interval under way is no measure of the next: it holds a probe, or ran other arms."""
        self._opened = self._usual = None

    def learn(self, report: Report) -> float:
        """Returns the seconds that a trial lost. An interval is known only once the next has begun."""
        opened, trial, self._was_trial = self._opened, self._was_trial, self.in_trial
        start = report.timed[0].start if report.timed else None
        timed_nbytes = sum(call.nbytes for call in report.timed)
        self._opened = None if start is None else (start, timed_nbytes)
        if opened is None or start is None or start <= opened[0]:
            return 0.0
        seconds = start - opened[0]
        per_byte = seconds / max(1, opened[1] + sum(call[1] for call in report.calls) - timed_nbytes)
        usual, self._usual = self._usual, None if trial else per_byte
        self._due_in -= not trial
        if not (trial and usual):
            return 0.0
        self._judge(log(usual / per_byte))
        return seconds * max(0.0, 1 - usual / per_byte)

    def _judge(self, gain: float) -> None:
        self._gains.append(max(-1.0, min(gain, 1.0)))  # a checkpoint may have fallen in either interval
        count, gain = len(self._gains), fmean(self._gains)
        error = (stdev(self._gains) if count >= TUNING.least_trials else TUNING.first_noise) / sqrt(count)
        other = "the best arms" if self.vetoed else "stock"
        logger.debug("trial %d: steps gain %+.1f%% (error %.1f) on %s", count, 100 * gain, 100 * error, other)
        if count >= TUNING.least_trials and gain > max(error, TUNING.least_gain):
            self.vetoed, gain = not self.vetoed, -gain
            self._gains = deque((-each for each in self._gains), TUNING.trials_kept)
        # While the other way may yet be the faster, trials come often. Then their loss spaces them.
        margin = TUNING.least_gain - gain - 2 * error
        self._due_in = max(margin / TUNING.trial_share, count if margin > 0 else count // TUNING.least_trials)
