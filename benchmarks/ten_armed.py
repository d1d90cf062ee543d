"""Sutton and Barto's 10-armed testbed, 2,000 runs of 1,000 steps for each ε, on the live policies."""

import argparse
import time
from dataclasses import dataclass

import numpy as np

from dynamiccl.bandit import EpsilonGreedy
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


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 6), layout="constrained")
    reward, optimal = figure.subplots(2, sharex=True)
    for epsilon, curves in results.items():
        reward.plot(curves.reward, label=f"ε = {epsilon}", linewidth=0.8)
        optimal.plot(100 * curves.optimal, linewidth=0.8)
    reward.set(ylabel="mean reward")
    optimal.set(ylabel="optimal arm, %", xlabel="step", ylim=(0, 100))
    reward.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="draw the curves here")
    args = parser.parse_args()
    start = time.perf_counter()
    results = {epsilon: ten_armed(EpsilonGreedy(epsilon)) for epsilon in (0, 0.01, 0.1)}
    seconds = time.perf_counter() - start
    print("| ε | reward, last 100 steps | optimal arm |\n|---|---|---|")
    for epsilon, curves in results.items():
        print(f"| {epsilon} | {curves.reward[-100:].mean():.2f} | {curves.optimal[-100:].mean():.0%} |")
    print(f"\n{seconds:.1f} s")
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
