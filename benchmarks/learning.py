"""Policies in the live tuner, as the cost model's error grows: `python -m benchmarks.learning`

Each figure is simulated: the job's time over the oracle's, probes included, as a mean over seeds.
"""

import argparse
from statistics import fmean

from benchmarks.harness import show
from dynamiccl import simulate
from dynamiccl.network.scenario import load_scenario

POLICIES = {
    "adaptive": "adaptive",
    "ucb": "ucb",
    "epsilon-decay": "epsilon-decay",
    "trust the model": "dynamiccl.simulation.baselines:TrustModel",
}
SCENARIOS = ("even", "two-racks", "two-zones", "moving-uplink", "failing-link", "noisy-neighbour")
ERRORS = {"none": (0.0, None), "30%": (0.3, None), "30%, drifting": (0.3, 1 / 3)}


def losses(name, error, redrawn_share, seeds, policies):
    """For each policy, the share by which its job is longer than the oracle's."""
    scenario = load_scenario(name)
    every = redrawn_share and redrawn_share * scenario.workload.duration
    noise = scenario.noise.model_copy(update={"model_error": error, "model_error_every": every})
    results = [
        simulate(scenario.model_copy(update={"noise": noise}), policies, seed=seed, runs=1) for seed in seeds
    ]
    return [
        fmean(each.policies[n].regret_seconds / each.oracle_seconds for each in results)
        for n in range(len(policies))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--policy", action="append", choices=POLICIES)
    args = parser.parse_args()
    names, seeds = args.policy or list(POLICIES), range(args.first_seed, args.first_seed + args.seeds)
    rows = []
    for label, error in ERRORS.items():
        columns = [losses(name, *error, seeds, [POLICIES[each] for each in names]) for name in SCENARIOS]
        for name, row in zip(names, zip(*columns, strict=True), strict=True):
            rows.append([label, name, *(f"{100 * loss:.1f}" for loss in (*row, fmean(row)))])
    show("% over the oracle", ["model's error", "policy", *SCENARIOS, "mean"], rows)


if __name__ == "__main__":
    main()
