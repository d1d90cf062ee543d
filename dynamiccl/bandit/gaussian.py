"""Many Gaussian bandits played side by side, such as Sutton and Barto's 10-armed testbed."""

from dataclasses import dataclass

import numpy as np

from dynamiccl.bandit.estimators import Estimator, SampleMean
from dynamiccl.bandit.ledger import Ledger
from dynamiccl.bandit.policy import ScoringPolicy
from dynamiccl.errors import InputError


@dataclass(frozen=True)
class Curves:
    """Means over the runs, one for each step."""

    reward: np.ndarray
    optimal: np.ndarray
    regret: np.ndarray


def play(
    policy: ScoringPolicy,
    means: np.ndarray,
    steps: int,
    *,
    noise: float = 1.0,
    drift: float = 0.0,
    estimator: Estimator | None = None,
    prior: float | None = 0.0,
    seed: int = 0,
) -> Curves:
    """Plays a run for each row of `means`, which take a random step of deviation `drift` after each pull."""
    if type(policy).update is not ScoringPolicy.update:
        raise InputError(f"{type(policy).__name__} keeps its own statistics, so it plays one run at a time")
    rng = np.random.default_rng(seed)
    runs, arms = means.shape
    ledger = Ledger(estimator or SampleMean(), [prior] * arms, runs)
    policy.start(ledger, rng)
    rows = np.arange(runs)
    curves = np.empty((3, steps))
    for step in range(steps):
        chosen = rows, policy.choose()
        rewards = rng.normal(means[chosen], noise)
        ledger.record(chosen, rewards)
        gaps = means.max(axis=1) - means[chosen]
        curves[:, step] = rewards.mean(), (gaps == 0).mean(), gaps.mean()
        if drift:
            means = rng.normal(means, drift)
    return Curves(*curves)


def ten_armed(policy: ScoringPolicy, runs: int = 2000, steps: int = 1000, seed: int = 0) -> Curves:
    """Ten means drawn from N(0, 1), noise of deviation 1, and sample means that start at 0."""
    return play(policy, np.random.default_rng([seed, 1]).normal(size=(runs, 10)), steps, seed=seed)
