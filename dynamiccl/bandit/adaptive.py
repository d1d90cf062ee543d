"""The default policy: use the fastest arm, and try another whenever a look is worth more than it costs."""

from collections.abc import Sequence
from dataclasses import asdict
from math import exp, inf, sqrt
from typing import Any

import numpy as np

from dynamiccl.bandit.ledger import Ledger
from dynamiccl.bandit.policy import Policy
from dynamiccl.bandit.tracker import DEAD, PRIOR_ERROR, Belief, Tracker

# Worth and cost are in steps of the fastest arm. The constants were fitted on simulated worlds.
LEAST_COST = 0.01
DEAD_COST = 20.0

DOUBT_WORTH = 10.0
DOUBT_GROWTH = 6e-6
LARGEST_DOUBT = 0.007

RECOVERY_RATE = 0.11
RECOVERY_STEPS = 200
RECOVERY_MARGIN = 0.03
SHORTEST_CYCLE_STEPS = 30

SILENT_RATE = 1.1e-3
RELIEF_STEPS = 500

LONGEST_PLAN_STEPS = 8
LONGEST_REST_STEPS = 40


class Adaptive(Policy):
    """Needs no settings: it learns the noise, ignores lone spikes, and never stops looking."""

    def start(self, ledger: Ledger, rng: np.random.Generator) -> None:
        super().start(ledger, rng)
        self.tracker = Tracker.from_priors(ledger)
        self.selections = 0
        # Weighing every arm is the slow part, so the leader is kept for a few steps unless there is news.
        self.leader, self.to_beat, self.plan_until = 0, DEAD, 0
        # Nor is an arm that is far from worth a look weighed again soon, while churn and the lead hold still.
        self.rest_until, self.rested_churn, self.rested_lead = [0.0] * len(ledger.priors), 0.0, 0.0
        # For each arm whose probe has had no answer: the selections at which it was first and last asked.
        self.asked: list[list[int] | None] = [None] * len(ledger.priors)
        self.lag = 0.0

    def select(self, among: Sequence[int]) -> int:
        self.selections += 1
        if self.selections < self.plan_until and self.leader in among:
            return self.leader
        levels = self._levels(hopeful=True)
        self.leader = leader = min(among, key=levels.__getitem__)
        self.to_beat = min(levels[leader], DEAD)
        probe = self._probe(among, levels)
        if probe is None:
            steps = min(LONGEST_PLAN_STEPS, self.selections // 40) if levels[leader] == min(levels) else 0
            self.plan_until = self.selections + 1 + steps
            return leader
        self.plan_until = 0
        self.asked[probe] = [(self.asked[probe] or [self.selections])[0], self.selections]
        return probe

    def update(self, arm: int, reward: float) -> None:
        if asked := self.asked[arm]:
            self.lag += 0.3 * (self.selections - asked[1] - self.lag)
            self.asked[arm] = None
        self.rest_until[arm] = 0.0
        tracker = self.tracker
        if tracker.observe(tracker.beliefs[arm], reward, self.to_beat) or arm != self.leader:
            self.plan_until = 0

    def best(self) -> int:
        levels = self._levels(hopeful=False)
        return levels.index(min(levels))

    def _levels(self, hopeful: bool) -> list[float]:
        """Each arm's level. A `hopeful` view takes an unconfirmed improvement at its word, to check it."""
        levels = []
        for belief in self.tracker.beliefs:
            level = belief.level
            if level is None:
                level = inf
            elif not belief.measured:
                level += self.tracker.prior_offset
            elif hopeful and belief.outlier is not None:
                level = min(level, belief.outlier)
            levels.append(level)
        return levels

    def _probe(self, among: Sequence[int], levels: list[float]) -> int | None:
        """The arm most worth a look, if any is."""
        tracker, lead = self.tracker, levels[self.leader]
        if lead == inf:
            return min(among, key=lambda arm: (self.asked[arm] or [0])[-1])
        if tracker.churn != self.rested_churn or abs(lead - self.rested_lead) > RECOVERY_MARGIN:
            self.rest_until, self.rested_churn, self.rested_lead = [0.0] * len(levels), tracker.churn, lead
        beliefs, clock, rest_until = tracker.beliefs, tracker.clock, self.rest_until
        # Until the leader is measured, and while it may be changing, nothing can be compared with it.
        settled = beliefs[self.leader].measured and beliefs[self.leader].outlier is None
        # Routine looks take the same share of time however many arms there are. The share falls, to a limit,
        # as the job ages and as changes prompt looks of their own.
        silent_rate = SILENT_RATE / len(beliefs) ** 2 / (1 + min(clock / 2500 + tracker.churn * 0.7, 3.5))
        probe, highest = None, 1.0
        for arm in among:
            if clock < rest_until[arm] or arm == self.leader:
                continue
            if (asked := self.asked[arm]) and self._awaited(*asked):
                continue
            if levels[arm] == inf:
                return arm
            if not settled:
                continue
            merit = self._merit(beliefs[arm], levels[arm] - lead, lead, silent_rate)
            if merit > highest:
                probe, highest = arm, merit
            elif merit < 0.5:
                rest_until[arm] = clock + min(LONGEST_REST_STEPS, (clock - beliefs[arm].seen) * (0.5 - merit))
        return probe

    def _awaited(self, first: int, last: int) -> bool:
        """Whether an answer may still come. The wait doubles each time that none does."""
        return self.selections - last <= 3 + 2 * self.lag + last - first

    def _merit(self, belief: Belief, gap: float, lead: float, silent_rate: float) -> float:
        """The worth of a look at an arm that seems `gap` slower than the leader, over its cost."""
        tracker = self.tracker
        age, churn = tracker.clock - belief.seen, tracker.churn - belief.churn
        noise = tracker.noise * tracker.noise

        # It may have been the better arm all along: a knowledge gradient, with an exponential tail.
        doubt = DOUBT_GROWTH * age + churn
        if doubt > LARGEST_DOUBT:
            doubt = LARGEST_DOUBT
        doubt += belief.variance * noise if belief.measured else PRIOR_ERROR**2
        shift = doubt / sqrt(doubt + 0.5 * noise)
        worth = DOUBT_WORTH * shift * exp(-2.6 * gap / shift)

        # It may have recovered: likelier if the network has changed, less so the longer it has been slow.
        if (gain := lead + RECOVERY_MARGIN - belief.floor) > 0 and belief.measured:
            away = tracker.clock - belief.at_floor
            odds = RECOVERY_RATE * age / (RECOVERY_STEPS + away)
            if belief.absence > SHORTEST_CYCLE_STEPS and away < 1.6 * belief.absence:
                # Load that came and went is likely to last about as long again.
                odds *= 0.2 if away < 0.8 * belief.absence else 4.5
            odds += 4 * churn
            worth += (gain if gain < 2 else 2) * odds / (1 + odds) * (12 + 1.5 * age)

        # It may have improved unseen. The chance and the time already lost both grow with age, so an arm
        # is revisited at the square root of its cost.
        idle = age + RELIEF_STEPS * (tracker.relief - belief.relief)
        worth += silent_rate * idle * idle * (exp(-1.5 * gap) if gap < 1.2 else 0.165)

        return worth / (exp(gap) - 1 + LEAST_COST if gap < DEAD / 2 else DEAD_COST)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"tracker": asdict(self.tracker)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        beliefs = [Belief(**belief) for belief in state["tracker"]["beliefs"]]
        self.tracker = Tracker(**state["tracker"] | {"beliefs": beliefs})
