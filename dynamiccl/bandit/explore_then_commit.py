"""Explore-then-commit: try each arm h times, then keep the one with the best mean for good."""

import math

import numpy as np

from dynamiccl.bandit.checks import count, number
from dynamiccl.bandit.ledger import Ledger
from dynamiccl.bandit.policy import ScoringPolicy
from dynamiccl.errors import InputError


class ExploreThenCommit(ScoringPolicy):
    """Give `h` (default 3), or the `gap` Δ, as a fraction of the best throughput, and the `horizon` T.

    >>> ExploreThenCommit(gap=0.5, horizon=1000).h  # ⌈4/Δ² · log(TΔ²/4)⌉
    67
    """

    def __init__(self, h: int | None = None, gap: float | None = None, horizon: int | None = None):
        if gap is None and horizon is None:
            self.h = count("h", 3 if h is None else h)
        elif h is None and gap is not None and horizon is not None:
            quarter = number("gap", gap, 0, 1, above=True) ** 2 / 4
            reach = count("horizon", horizon) * quarter
            self.h = math.ceil(math.log(reach) / quarter) if reach > 1 else 1
        else:
            raise InputError("give either h, or both gap and horizon")

    def start(self, ledger: Ledger, rng: np.random.Generator) -> None:
        super().start(ledger, rng)
        self.totals = np.zeros(ledger.shape)

    def owed(self) -> np.ndarray:
        return self.ledger.pulls < self.h

    def scores(self) -> np.ndarray:
        return self.totals

    def update(self, arm: int, reward: float) -> None:
        self.totals[arm] += reward * (self.ledger.pulls[arm] <= self.h)

    def best(self) -> int:
        return super().best() if self.owed().any() else int(self.totals.argmax())
