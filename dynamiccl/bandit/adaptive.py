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
        self.selections = self.plan_until = self.leader = 0
        self.records = [0.0] * arms
        """The highest throughput that each arm has had, and so may have again."""
        self.record_steps = [0] * arms
        self.idle_since = [0.0] * arms
        """The step of its last look, moved by what looks at other arms have said of it."""
        self.leader_change, self.lag = [0.0, 0], 0.0
        self.asked: list[list[int] | None] = [None] * arms
        """For each look that has had no answer, the selections at which it was first and last asked."""

    def review(self) -> None:
        corrections = self.ledger.detector.corrections
        for arm, corrected in enumerate(corrections) if corrections.count(None) < len(corrections) else ():
            if corrected is not None:
                self.ledger.means[arm], corrections[arm] = corrected, None

    def select(self, among: Sequence[int]) -> int:
        self.selections += 1
        if self.selections < self.plan_until and self.leader in among:
            return self.leader
        self.review()
        estimates, self.plan_until = self._estimates(), 0
        self.leader = self._best_of(range(len(estimates)), estimates)
        leader = self.leader if self.leader in among else self._best_of(among, estimates)
        arm, self.reason = self._look(among, estimates, leader) or (leader, "it has the best estimate")
        if arm == self.leader and estimates[arm] >= 0:
            self.plan_until = self.selections + 1 + min(TUNING.longest_plan_steps, self.selections // 40)
        else:
            self.asked[arm] = [(self.asked[arm] or [self.selections])[0], self.selections]
        return arm

    def best(self) -> int:
        return self._best_of(range(len(self.records)), self._estimates())

    def update(self, arm: int, reward: float) -> None:
        ledger, detector = self.ledger, self.ledger.detector
        if asked := self.asked[arm]:
            self.lag, self.asked[arm] = (self.lag + self.selections - asked[1]) / 2, None
        age, change, step = detector.age, detector.change, detector.step
        if arm != self.leader or age != 1 or change or detector.outliers[arm]:
            self.plan_until = 0
        if detector.outliers[arm] or self.selections + 1 < self.plan_until:
            return
        estimate = ledger.means[arm] if (corrected := detector.corrections[arm]) is None else corrected
        above = log_ratio(estimate, self.records[arm])
        if ledger.counts[arm] == 1:
            # A spike may have spoilt a first measurement, so a prior far above it counts as a record.
            spoilt = log_ratio(prior := ledger.priors[arm] or 0.0, reward) > TUNING.least_spike
            self.records[arm], detector.shared[arm], above = prior * spoilt, float(spoilt), 0.0
        elif age > TUNING.fresh_steps:
            self._speak_for_others(age, min(max(above, 0), 0.5) * (detector.error > FITTED.surprise_share))
        elif arm == self.leader and change:
            self.leader_change = [self._leader_change() + min(change**2, 2.0), step]
            self.leader = (estimates := self._estimates()).index(max(estimates))
        error = 1.5 * detector.noise * sqrt(detector.variances[arm])  # so that luck sets no record
        self.records[arm], self.idle_since[arm] = max(self.records[arm], estimate * exp(-error)), step
        if not above or error - above < log(TUNING.least_change_ratio):
            self.record_steps[arm] = step

    def load_state_dict(self, state: dict[str, Any]) -> None:
        known = {name: value for name, value in state.items() if hasattr(self, name)}
        super().load_state_dict(known | {"selections": state["selections"]})

    def _estimates(self) -> list[float]:
        """-1 for an arm with neither a measurement nor a prior."""
        ledger = self.ledger
        return [
            (mean if corrected is None else corrected) if count else -1.0 if prior is None else prior
            for mean, corrected, count, prior in zip(
                ledger.means, ledger.detector.corrections, ledger.counts, ledger.priors, strict=True
            )
        ]

    def _best_of(self, among: Sequence[int], estimates: list[float]) -> int:
        """Another arm must be clearly better than the leader, or equal arms would take turns."""
        best, leader, detector = max(among, key=estimates.__getitem__), self.leader, self.ledger.detector
        if best == leader or leader not in among or not self.ledger.counts[leader]:
            return best
        error = (
            TUNING.switch_sigmas
            * detector.noise
            * sqrt(detector.variances[best] + detector.variances[leader])
        )
        return (
            best if log_ratio(estimates[best], estimates[leader]) > max(error, TUNING.least_gain) else leader
        )

    def _leader_change(self) -> float:
        """The squares of the leader's changes, each fading with its age."""
        total, step = self.leader_change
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

    def _look(self, among: Sequence[int], estimates: list[float], leader: int) -> tuple[int, str] | None:
        """The arm most worth a look, if any is, and why."""
        detector, counts, lead = self.ledger.detector, self.ledger.counts, estimates[leader]
        if lead < 0:
            return min(among, key=lambda arm: (self.asked[arm] or [0])[-1]), "no arm has been measured"
        # Until the leader is measured, and while it may be changing, nothing can be compared with it.
        settled, step = counts[leader] and not detector.outliers[leader], detector.step
        fade = (
            1 + min(step / FITTED.routine_fade_steps, 3) + FITTED.routine_fade_change * self._leader_change()
        )
        rate = FITTED.routine_rate / fade / len(estimates)
        look, highest = None, 1.0
        for arm in among:
            if arm == leader or ((asked := self.asked[arm]) and self._awaited(*asked)):
                continue
            if (estimate := estimates[arm]) < 0:
                return arm, "it has no estimate"
            if not settled:
                continue
            held, unsure = detector.outliers[arm], detector.variances[arm] > 1.5 * detector.variances[leader]
            if held[-1] > lead if held else unsure and estimate > lead:
                return arm, "it seems to be better, and needs more measurements"
            # A look loses this much. The chance of an unseen improvement and the time already lost both grow
            # with age, so routine looks come at the square root of their cost.
            slowdown = max(1.0, lead / estimate) if estimate * 20 > lead else 20.0
            routine = rate * (step - self.idle_since[arm]) ** 2 / sqrt(slowdown)
            if prior := self.ledger.priors[arm]:
                routine *= TUNING.modelled_share * (prior / max(prior, lead)) ** 3
            hope, worth = self.records[arm] if counts[arm] else estimate * exp(TUNING.prior_error), 0.0
            if hope > lead:
                age = step - detector.seen[arm]
                odds = FITTED.recovery_rate * age / (FITTED.recovery_steps + step - self.record_steps[arm])
                odds += FITTED.shared_odds * detector.shared[arm] + (not counts[arm])
                worth = min(log_ratio(hope, lead), 2.0) * odds / (1 + odds) * (FITTED.benefit_steps + age)
            if (merit := (worth + routine) / (slowdown - 1 + TUNING.least_gain)) > highest:
                why = "it may have recovered" if counts[arm] else "its prior is close to the best"
                look, highest = (arm, why if worth > routine else "it may have improved unseen"), merit
        return look

    def _awaited(self, first: int, last: int) -> bool:
        """Whether an answer may still come. The wait doubles each time that none does."""
        return self.selections - last <= 3 + 2 * self.lag + last - first
