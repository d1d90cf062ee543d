"""What a simulated job runs in: the arms on offer, and each arm's true seconds at each step."""

from abc import ABC, abstractmethod
from itertools import chain
from typing import NamedTuple

import numpy as np

from dynamiccl.errors import InputError
from dynamiccl.network.scenario import Scenario
from dynamiccl.network.topology import Topology
from dynamiccl.plans.candidates import Candidate

MAX_STATES = 1000


class Probe(NamedTuple):
    topology: Topology
    seconds: float
    nbytes: int


class World(ABC):
    """Drift takes the world through *states*, numbered from 0. Within one, nothing changes but noise.

    An arm's plan depends on the network as it was last probed, so `planned` is the state of that time.
    """

    hosts: tuple[str, ...]
    """The host name of each rank."""
    description: str

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.state_of_step, self.moments = _states(scenario)
        self.sizes = [scenario.sizes(moment) for moment in self.moments]
        """The bytes of each call in a step, for each state."""

    @abstractmethod
    def arms(self, nbytes: int, planned: int) -> dict[str, Candidate]:
        """The arms on offer, as the tuner sees them."""

    @abstractmethod
    def seconds(self, arm: str, nbytes: int, planned: int, state: int) -> float:
        """What a call truly takes, before noise."""

    def least_seconds(self, nbytes: int, state: int) -> float:
        """What the oracle takes."""
        return min(
            self.seconds(arm, nbytes, planned, state)
            for planned in {0, state}
            for arm in self.arms(nbytes, planned)
        )

    def probe(self, state: int) -> Probe | None:
        """What probing finds and costs. None in a world without a network."""
        return None


def _states(scenario: Scenario) -> tuple[list[int], list[float]]:
    """The state of each step, and a moment at which each state holds."""
    steps = scenario.workload.steps
    moments = np.arange(steps) * scenario.workload.duration / steps
    labels, firsts = np.zeros(steps, int), np.zeros(1, int)
    draws = (
        [moments // every / (1 + moments[-1] // every)] if (every := scenario.noise.model_error_every) else []
    )
    for strength in chain((change.strength(moments) for change in scenario.drift), draws):
        # Strengths lie in [0, 1], so two steps stay alike only if both label and strength are.
        _, firsts, labels = np.unique(2 * labels + strength, True, True)
        if len(firsts) > MAX_STATES:
            raise InputError(
                f"{scenario.name}: drift: expected changes that combine in at most {MAX_STATES} ways"
            )
    order_of_appearance = np.argsort(np.argsort(firsts))
    return order_of_appearance[labels].tolist(), moments[np.sort(firsts)].tolist()
