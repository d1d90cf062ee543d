"""A policy to measure the others against: `--policy dynamiccl.simulation.baselines:TrustModel`."""

from collections.abc import Sequence

import numpy as np

from dynamiccl.bandit import Ledger, Policy


class TrustModel(Policy):
    """Runs the arm that the cost model thinks best, whatever is measured."""

    reason = "the model thinks it best"

    def start(self, ledger: Ledger, rng: np.random.Generator) -> None:
        super().start(ledger, rng)
        # A copy, because the tuner goes on to correct the priors by what it measures.
        self.modelled = [prior or 0.0 for prior in ledger.priors]

    def select(self, among: Sequence[int]) -> int:
        return max(among, key=self.modelled.__getitem__)

    def best(self) -> int:
        return self.select(range(len(self.modelled)))
