"""The default policy: a robust filter on each arm's log throughput, and optimism that grows with age."""

import math
from collections.abc import Sequence

import numpy as np

from dynamiccl.bandit.ledger import Ledger
from dynamiccl.bandit.policy import Policy


class Adaptive(Policy):
    def start(self, ledger: Ledger, rng: np.random.Generator) -> None:
        super().start(ledger, rng)
        self.recent: list[list[float]] = [[] for _ in ledger.priors]
        self.selected = [0] * len(ledger.priors)
        self.t = 0

    def _level(self, arm: int) -> float:
        recent = sorted(self.recent[arm])
        return recent[len(recent) // 2] if recent else self.ledger.priors[arm] or 0.0

    def select(self, among: Sequence[int]) -> int:
        self.t += 1

        def hope(arm: int) -> tuple[float, int]:
            age = self.t - self.selected[arm]
            if not self.recent[arm] and self.ledger.priors[arm] is None:
                return math.inf, age
            return self._level(arm) * (1 + 0.3 / (1 + len(self.recent[arm])) ** 2 + 0.04 * age**0.5), age

        arm = max(among, key=hope)
        self.selected[arm] = self.t
        return arm

    def update(self, arm: int, reward: float) -> None:
        self.recent[arm] = [*self.recent[arm][-2:], reward]

    def best(self) -> int:
        return max(range(len(self.recent)), key=self._level)
