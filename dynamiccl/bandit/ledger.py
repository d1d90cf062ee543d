"""The books that every policy reads: each arm's estimate and count, for one bandit or many side by side."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dynamiccl.bandit.change_detector import ChangeDetector
from dynamiccl.bandit.estimators import Estimator


class Ledger:
    """Arms are numbered from 0 and lie along the last axis. Rewards may have any sign.

    `priors` has a guess, or None, for each arm. With `runs`, arrays have a row for each of that many
    independent bandits, and `record` takes an index (rows, arms) and a reward for each row.
    """

    def __init__(self, estimator: Estimator, priors: Sequence[float | None], runs: int | None = None):
        self.estimator = estimator
        self.priors = list(priors)
        self.shape = (len(priors),) if runs is None else (runs, len(priors))
        self.means: Any = np.zeros(self.shape)
        self.counts: Any = np.zeros(self.shape, int)
        if runs is None:
            # A single element of a list is several times quicker to update.
            self.means, self.counts = self.means.tolist(), self.counts.tolist()
        self.detector = ChangeDetector(len(priors))

    def observe(self, arm: int, reward: float) -> None:
        """Records the throughput of a single bandit, and shows it to the change detector."""
        step = self.estimator.step(count := self.counts[arm] + 1)
        if count > 1:
            self.detector.observe(arm, reward, self.means, step)
        else:
            self.detector.start(arm, reward)
        self.record(arm, reward, step)

    def record(self, arm: Any, reward: Any, step: Any = None) -> None:
        self.counts[arm] = n = self.counts[arm] + 1
        self.means[arm] += (step or self.estimator.step(n)) * (reward - self.means[arm])

    @property
    def pulls(self) -> np.ndarray:
        return np.asarray(self.counts)

    @property
    def known(self) -> np.ndarray:
        """Whether each arm has a measurement or a prior."""
        return (self.pulls > 0) | [prior is not None for prior in self.priors]

    @property
    def estimates(self) -> np.ndarray:
        """An arm not yet measured stands at its prior, or else at 0."""
        return np.where(self.pulls > 0, self.means, [prior or 0.0 for prior in self.priors])

    @property
    def normalised(self) -> np.ndarray:
        """Estimates as fractions of the largest, for formulas that expect rewards of order 1."""
        estimates = self.estimates
        scale = np.abs(estimates).max(axis=-1, keepdims=True)
        return estimates / np.where(scale > 0, scale, 1)
