"""ε-greedy: a random arm with probability ε, which is constant or falls on one of three schedules."""

import math

import numpy as np

from dynamiccl.bandit.checks import number
from dynamiccl.bandit.policy import ScoringPolicy


class EpsilonGreedy(ScoringPolicy):
    def __init__(self, epsilon: float = 0.1):
        self.epsilon = number("epsilon", epsilon, 0, 1)

    def rate(self, t: int) -> float:
        """ε at step t ≥ 1."""
        return self.epsilon

    def scores(self) -> np.ndarray:
        explore = self.rng.random((*self.ledger.shape[:-1], 1)) < self.rate(self.t)
        # When all arms tie, the choice is uniform.
        return np.where(explore, 0.0, self.ledger.estimates)


class DecayingEpsilonGreedy(EpsilonGreedy):
    """ε = min(1, ε0 / t), where `epsilon` is ε0."""

    def __init__(self, epsilon: float = 5.0):
        self.epsilon = number("epsilon", epsilon)

    def rate(self, t: int) -> float:
        return min(1.0, self.epsilon / t)


class LogEpsilonGreedy(EpsilonGreedy):
    """ε = min(1, 1 / log t)."""

    def __init__(self) -> None:
        super().__init__(1.0)

    def rate(self, t: int) -> float:
        return self.epsilon / max(1.0, math.log(t))


class GapEpsilonGreedy(DecayingEpsilonGreedy):
    """ε = min(1, c / (t Δ²)), where the `gap` Δ is a fraction of the best throughput."""

    def __init__(self, c: float = 0.2, gap: float = 0.1):
        gap = number("gap", gap, 0, 1, above=True)
        super().__init__(number("c", c) / gap / gap)
