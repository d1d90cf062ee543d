"""UCB: the highest upper confidence bound, Q + c √(log t / N), on normalised estimates."""

import numpy as np

from dynamiccl.bandit.checks import number
from dynamiccl.bandit.policy import ScoringPolicy


class Ucb(ScoringPolicy):
    """c = 1 is Hoeffding's bound for rewards spread over all of [0, 1]. Timings are steadier than that."""

    def __init__(self, c: float = 0.3):
        self.c = number("c", c)

    def scores(self) -> np.ndarray:
        # A prior counts as one pull.
        return self.ledger.normalised + self.c * np.sqrt(np.log(self.t) / np.maximum(self.ledger.pulls, 1))
