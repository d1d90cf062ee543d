"""Gaussian Thompson sampling: the highest draw from N(Q, σ² / (1 + N)), on normalised estimates."""

import numpy as np

from dynamiccl.bandit.checks import number
from dynamiccl.bandit.policy import ScoringPolicy


class Thompson(ScoringPolicy):
    def __init__(self, sigma: float = 0.3):
        self.sigma = number("sigma", sigma)

    def scores(self) -> np.ndarray:
        return self.rng.normal(self.ledger.normalised, self.sigma / np.sqrt(1 + self.ledger.pulls))
