"""Sutton and Barto's 10-armed testbed, 2,000 runs of 1,000 steps for each ε, on the live policies."""

import argparse
import time

from dynamiccl.bandit import EpsilonGreedy
from dynamiccl.bandit.gaussian import ten_armed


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
