"""Replays nccl-tests logs, moving between their loads: the default policy, NCCL's default and the oracle."""

import argparse
import tomllib
from pathlib import Path

from dynamiccl.nccl.replay import import_logs
from dynamiccl.options import Options
from dynamiccl.simulation import simulate
from dynamiccl.units import size_text

CASES = (
    (2**18, 2000),
    (2**20, 2000),
    (2**20, 20000),
    (2**22, 2000),
    (2**24, 2000),
    (2**27, 2000),
    (2**27, 250),
)
"""The message's bytes, and the calls under each load."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path, help="what 'dynamiccl nccl import' takes")
    parser.add_argument("--runs", type=int, default=20)
    args = parser.parse_args()
    scenario = tomllib.loads(import_logs(args.logs, print))

    print("| message | calls per load | NCCL's default | default policy | its worst run | oracle |")
    print("|---|---|---|---|---|---|")
    for nbytes, calls in CASES:
        scenario["workload"] |= {"sizes": [nbytes], "steps": calls * len(scenario["replay"]["seconds"])}
        results = simulate(scenario, Options.policy, runs=args.runs)
        policy, stock = results.policies[0], results.seconds(results.stock)
        worst = results.oracle_seconds + policy.regret[:, -1].max()
        times = results.seconds(policy), worst, results.oracle_seconds
        cells = [f"{seconds:.4g} s ({seconds / stock - 1:+.1%})" for seconds in times]
        print(f"| {size_text(nbytes)} | {calls:,} | {stock:.4g} s | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
