"""Optimistic initial values: greedy, on estimates that start too high and sink as arms are tried."""

import numpy as np

from dynamiccl.bandit.checks import number
from dynamiccl.bandit.policy import ScoringPolicy


class Optimistic(ScoringPolicy):
    """Each arm starts at `initial` times the best estimate; each pull takes `fade` of that start's weight."""

    def __init__(self, initial: float = 2.0, fade: float = 0.3):
        self.initial = number("initial", initial, 1)
        self.fade = number("fade", fade, 0, 1, above=True)

    def scores(self) -> np.ndarray:
        weight = (1 - self.fade) ** self.ledger.pulls
        return weight * self.initial + (1 - weight) * self.ledger.normalised
