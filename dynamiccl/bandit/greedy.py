"""Greedy: always the highest estimate."""

import numpy as np

from dynamiccl.bandit.policy import ScoringPolicy


class Greedy(ScoringPolicy):
    def scores(self) -> np.ndarray:
        return self.ledger.estimates
