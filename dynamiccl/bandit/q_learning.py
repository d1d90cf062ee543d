"""Q-learning over congestion levels, exploring by the function f(u, n) = u + k / √n."""

import numpy as np

from dynamiccl.bandit.checks import count, number
from dynamiccl.bandit.ledger import Ledger
from dynamiccl.bandit.policy import ScoringPolicy

RECENT_STEP = 0.25
PEAK_TOLERANCE = 2**0.5


class QLearning(ScoringPolicy):
    """The state is how far recent throughput lies below the best seen, in `levels` equal bands.

    Rewards are weighted by 1 − `gamma`, so values are throughputs and `k` is a fraction of the best one.
    """

    def __init__(self, k: float = 0.3, gamma: float = 0.3, levels: int = 3):
        self.k = number("k", k)
        self.gamma = number("gamma", gamma, 0, 0.999)
        self.levels = count("levels", levels, 1000)

    def start(self, ledger: Ledger, rng: np.random.Generator) -> None:
        super().start(ledger, rng)
        self.values = np.zeros((self.levels, *ledger.shape))
        self.visits = np.zeros(self.values.shape, int)
        self.selected_at = np.full(ledger.shape, -1)
        self.recent = self.peak = self.learnt_at_peak = 0.0
        self.level = 0

    def scores(self) -> np.ndarray:
        visits = self.visits[self.level]
        values = np.where(visits > 0, self.values[self.level], np.maximum(self.peak, self._priors()))
        return values + self.k * self.peak / np.sqrt(visits + 1)

    def choose(self, allowed: np.ndarray | bool = True) -> np.ndarray:
        arm = super().choose(allowed)
        # Late feedback belongs to the level at which the arm was chosen.
        self.selected_at[arm] = self.level
        return arm

    def update(self, arm: int, reward: float) -> None:
        before = self.level if self.selected_at[arm] < 0 else self.selected_at[arm], arm
        self.recent += (RECENT_STEP if self.peak else 1) * (reward - self.recent)
        self.peak = max(self.peak, self.recent)
        if self.peak > PEAK_TOLERANCE * self.learnt_at_peak:
            # Levels are measured from the peak, so what was learnt describes other levels now.
            self.learnt_at_peak = self.peak
            self.values[:] = self.visits[:] = 0
        shortfall = 1 - self.recent / self.peak if self.peak else 0
        # Rounded, so that the unit of throughput cannot tip a value on the edge of a band.
        self.level = min(int(round(shortfall * self.levels, 9)), self.levels - 1)
        target = (1 - self.gamma) * reward + self.gamma * self.scores().max()
        self.visits[before] += 1
        self.values[before] += self.ledger.estimator.step(self.visits[before]) * (
            target - self.values[before]
        )

    def best(self) -> int:
        visited = self.visits[self.level] > 0
        if not visited.any():
            return super().best()
        return int(np.where(visited, self.values[self.level], self._priors()).argmax())

    def _priors(self) -> np.ndarray:
        return np.where(self.ledger.pulls > 0, 0.0, self.ledger.estimates)
