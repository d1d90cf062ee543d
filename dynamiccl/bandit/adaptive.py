"""The default policy: use the best arm, and look at another whenever that is worth more than it costs."""

from collections.abc import Sequence
from math import exp, log, sqrt
from typing import Any

import numpy as np

from dynamiccl.bandit.change_detector import log_ratio
from dynamiccl.bandit.ledger import Ledger
from dynamiccl.bandit.policy import Policy
from dynamiccl.constants import FITTED, TUNING


class Adaptive(Policy):
    """It follows the change detector: a spike is taken out of an arm's average, and a change starts it again.

    Worth and cost are in steps of the best arm.
    """

    def start(self, ledger: Ledger, rng: np.random.Generator) -> None:
        super().start(ledger, rng)
        arms = len(ledger.priors)
        self.selections = self.skip_until = self.current = 0
        self.peaks = [0.0] * arms
        """The highest throughput that each arm has had, and so may have again."""
        self.peak_steps = [0] * arms
        self.idle_since = [0.0] * arms
        """The step of its last look, moved by what looks at other arms have said of it."""
        self.current_change, self.lag = [0.0, 0], 0.0
        self.asked: list[list[int] | None] = [None] * arms
        """For each look that has had no answer, the selections at which it was first and last asked."""

    def review(self) -> None:
        corrections = self.ledger.detector.corrections
        while corrections:
            arm, self.ledger.means[arm] = corrections.popitem()

    def select(self, among: Sequence[int]) -> int:
        self.selections += 1
        if self.selections < self.skip_until and self.current in among:
            return self.current
        self.review()
        estimates, self.skip_until = self._estimates(), 0
        self.current = self._best_of(range(len(estimates)), estimates)
        current = self.current if self.current in among else self._best_of(among, estimates)
        arm, self.reason = self._look(among, estimates, current) or (current, "it has the best estimate")
        if arm == self.current and estimates[arm] >= 0:
            self.skip_until = self.selections + 1 + min(TUNING.longest_skip_steps, self.selections // 40)
        else:
            self.asked[arm] = [(self.asked[arm] or [self.selections])[0], self.selections]
        return arm

    def best(self) -> int:
        return self._best_of(range(len(self.peaks)), self._estimates())

    def update(self, arm: int, reward: float) -> None:
        ledger, detector = self.ledger, self.ledger.detector
        if asked := self.asked[arm]:
            self.lag, self.asked[arm] = (self.lag + self.selections - asked[1]) / 2, None
        age, change, held = detector.age, detector.change, detector.outliers[arm]
        if arm != self.current or age != 1 or change or held:
            self.skip_until = 0
        if held or self.selections + 1 < self.skip_until:
            return
        step = detector.step
        estimate = detector.corrections.get(arm, ledger.means[arm])
        above = log_ratio(estimate, self.peaks[arm])
        if ledger.counts[arm] == 1:
            # A spike may have spoilt a first measurement, so a prior far above it counts as a peak.
            spoilt = log_ratio(prior := ledger.priors[arm] or 0.0, reward) > TUNING.least_spike
            self.peaks[arm], detector.shared[arm], above = prior * spoilt, float(spoilt), 0.0
        elif age > TUNING.fresh_steps:
            self._speak_for_others(age, min(max(above, 0), 0.5) * (detector.error > FITTED.surprise_share))
        elif arm == self.current and change:
            self.current_change = [self._current_change() + min(change**2, 2.0), step]
            self.current = (estimates := self._estimates()).index(max(estimates))
        error = 1.5 * detector.noise * sqrt(detector.variances[arm])  # so that luck sets no peak
        self.peaks[arm], self.idle_since[arm] = max(self.peaks[arm], estimate * exp(-error)), step
        if not above or error - above < log(TUNING.least_change_ratio):
            self.peak_steps[arm] = step

    def load_state_dict(self, state: dict[str, Any]) -> None:
        known = {name: value for name, value in state.items() if hasattr(self, name)}
        super().load_state_dict(known | {"selections": state["selections"]})

    def _estimates(self) -> list[float]:
        """-1 for an arm with neither a measurement nor a prior."""
        ledger, level = self.ledger, self.ledger.detector.corrections.get
        books = enumerate(zip(ledger.means, ledger.counts, ledger.priors, strict=True))
        return [level(arm, q) if n else -1.0 if prior is None else prior for arm, (q, n, prior) in books]

    def _best_of(self, among: Sequence[int], estimates: list[float]) -> int:
        """Another arm must be clearly better than the current one, or equal arms would take turns."""
        best, current, detector = max(among, key=estimates.__getitem__), self.current, self.ledger.detector
        if best == current or current not in among or not self.ledger.counts[current]:
            return best
        error = detector.noise * sqrt(detector.variances[best] + detector.variances[current])
        margin = max(TUNING.switch_sigmas * error, TUNING.least_gain)
        return best if log_ratio(estimates[best], estimates[current]) > margin else current

    def _current_change(self) -> float:
        """The squares of the current arm's changes, each fading with its age."""
        total, step = self.current_change
        return total * exp((step - self.ledger.detector.step) / FITTED.routine_fade_steps)

    def _speak_for_others(self, age: int, improvement: float) -> None:
        """An unused arm was looked at. Those that share its links have improved with it, or have not."""
        step = self.ledger.detector.step
        for other, seen in enumerate(self.ledger.detector.seen):
            idle, unseen = step - self.idle_since[other], max(1, step - seen)
            if improvement:
                idle += FITTED.surprise_steps * improvement * min(1.0, unseen / age)
            else:
                idle /= 1 + FITTED.shared_look * min(1.0, age / unseen)
            self.idle_since[other] = step - idle

    def _look(self, among: Sequence[int], estimates: list[float], current: int) -> tuple[int, str] | None:
        """The arm most worth a look, if any is, and why."""
        detector, counts, to_beat = self.ledger.detector, self.ledger.counts, estimates[current]
        if to_beat < 0:
            return min(among, key=lambda arm: (self.asked[arm] or [0])[-1]), "no arm has been measured"
        # Until the current arm is measured, and while it may be changing, nothing can be compared with it.
        settled, step = counts[current] and not detector.outliers[current], detector.step
        fade = min(1 + step / FITTED.routine_fade_steps, 4)
        fade += FITTED.routine_fade_change * self._current_change()
        rate = FITTED.routine_rate / fade / len(estimates)
        look, highest = None, self.look_share
        for arm in among:
            if arm == current or ((asked := self.asked[arm]) and self._awaited(*asked)):
                continue
            if (estimate := estimates[arm]) < 0:
                return arm, "it has no estimate"
            if not settled:
                continue
            held, unsure = detector.outliers[arm], detector.variances[arm] > 1.5 * detector.variances[current]
            if held[-1] > to_beat if held else unsure and estimate > to_beat:
                return arm, "it seems to be better, and needs more measurements"
            # A look loses this much. The chance of an unseen improvement and the time already lost both grow
            # with age, so routine looks come at the square root of their cost.
            slowdown = 1.0 if estimate >= to_beat else to_beat / estimate if estimate * 20 > to_beat else 20.0
            routine = rate * (step - self.idle_since[arm]) ** 2 / sqrt(slowdown)
            if prior := self.ledger.priors[arm]:
                routine *= TUNING.modelled_share * (prior / max(prior, to_beat)) ** 3
            age, worth, why = step - detector.seen[arm], 0.0, "its only measurement may have been a spike"
            if not counts[arm]:  # the expected gain, if a prior's error has an exponential tail
                worth = TUNING.prior_error / 2 * slowdown ** (-1 / TUNING.prior_error)
                worth, why = worth * (FITTED.benefit_steps + age), "its prior is close to the best"
            elif counts[arm] == 1:
                worth = TUNING.second_look_steps
            if (peak := self.peaks[arm]) > to_beat:
                odds = FITTED.recovery_rate * age / (FITTED.recovery_steps + step - self.peak_steps[arm])
                odds += FITTED.shared_odds * detector.shared[arm]
                worth += min(log_ratio(peak, to_beat), 2.0) * odds / (1 + odds) * (FITTED.benefit_steps + age)
                why = "it may have recovered"
            if (merit := (worth + routine) / (slowdown - 1 + TUNING.least_gain)) > highest:
                look, highest = (arm, why if worth > routine else "it may have improved unseen"), merit
        return look

    def _awaited(self, first: int, last: int) -> bool:
        """Whether an answer may still come. The wait doubles each time that none does."""
        return self.selections - last <= 3 + 2 * self.lag + last - first
