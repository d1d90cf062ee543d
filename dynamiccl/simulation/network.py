"""A world of hosts and switches: the live discovery maps it, the live planner plans and prices each arm."""

from collections import Counter
from dataclasses import replace
from functools import cache, lru_cache
from random import Random

from dynamiccl.constants import TUNING
from dynamiccl.network.discovery import bandwidth_test_seconds, discover
from dynamiccl.network.flows import Flow, Pair
from dynamiccl.network.scenario import Scenario
from dynamiccl.network.topology import Topology
from dynamiccl.observe.wording import network_text
from dynamiccl.plans import Planner
from dynamiccl.plans.arms import family_of
from dynamiccl.plans.candidates import Candidate
from dynamiccl.simulation.world import Probe, World
from dynamiccl.tuning.intervals import size_class

# A planner's memory grows with the square of the ranks, so only its answers are kept for good.
KEPT_PLANNERS = 4


class NetworkWorld(World):
    """A call's true time is the cost model's on the true network, and then an error that no planner sees."""

    def __init__(self, scenario: Scenario, start: Topology, seed: int) -> None:
        """`start` is the network before any drift."""
        super().__init__(scenario)
        self.topologies = [scenario.drifted(start, moment) for moment in self.moments]
        self.hosts = tuple(start.host_names[host] for host in start.host_of_rank)
        self.description = network_text(self.topologies[0])
        self._collective, self._seed = scenario.workload.collective, seed
        self._planner = lru_cache(KEPT_PLANNERS)(Planner)
        self._probe = cache(_probe)
        self._arms = cache(
            lambda nbytes, network: self._planner(network).candidates(self._collective, nbytes)
        )
        self._seconds = cache(self._price)

    def arms(self, nbytes: int, planned: int) -> dict[str, Candidate]:
        return self._arms(nbytes, self.probe(planned).topology)

    def seconds(self, arm: str, nbytes: int, planned: int, state: int) -> float:
        return self._seconds(arm, nbytes, planned, state)

    def least_seconds(self, nbytes: int, state: int) -> float:
        """The oracle may also plan on the true network, which a probe does not always find."""
        informed = self._arms(nbytes, self.topologies[state]).values()
        seconds = [(each.seconds or 0) * self._error(each.family, nbytes, state) for each in informed]
        return min(super().least_seconds(nbytes, state), *seconds)

    def probe(self, state: int) -> Probe:
        return self._probe(self.topologies[state])

    def _price(self, arm: str, nbytes: int, planned: int, state: int) -> float:
        planner = self._planner(self.probe(planned).topology)
        modelled = planner.seconds(arm, self._collective, nbytes, self.topologies[state])
        return modelled * self._error(family_of(arm), nbytes, state)

    def _error(self, family: str, nbytes: int, state: int) -> float:
        """The true time over the model's. The model is the best case, so no call beats the wire."""
        noise = self.scenario.noise
        draw = int(self.moments[state] // noise.model_error_every) if noise.model_error_every else 0
        return 1 / (
            1 - Random(f"{self._seed} {family} {size_class(nbytes)} {draw}").uniform(0, noise.model_error)
        )


class SimulatedMeter:
    def __init__(self, network: Topology) -> None:
        self._network = network
        self.tests: list[list[Pair]] = []
        self.seconds, self.nbytes = TUNING.connect_seconds, 0.0

    def latencies(self, pairs: list[Pair]) -> list[float]:
        return [self._network.path_latency(*pair) for pair in pairs]

    def flows(self, pairs: list[Pair], one_way: bool = False) -> list[list[Flow]]:
        self.tests.append(pairs)
        flows = share_links(self._network, pairs, one_way)
        self.seconds += (seconds := bandwidth_test_seconds(2 * max(self.latencies(pairs))))
        self.nbytes += seconds * sum(flow.there + flow.back for flow in flows)
        return [flows]


def _probe(network: Topology) -> Probe:
    found = discover(network.host_of_rank, network.host_names, meter := SimulatedMeter(network))
    found = replace(found, interfaces=network.interfaces, machine=network.machine)
    return Probe(found, meter.seconds, round(meter.nbytes))


def share_links(network: Topology, pairs: list[Pair], one_way: bool = False) -> list[Flow]:
    """What simultaneous flows get when each link is shared fairly among those that can use their share."""
    spare = [rate for link in network.uplinks for rate in (link.up, link.down)]
    routes = (network.route(*way) for a, b in pairs for way in ((a, b), (b, a)))
    paths = dict(enumerate([2 * n for n in ups] + [2 * n + 1 for n in downs] for ups, downs in routes))
    rates = dict.fromkeys(paths, 0.0)
    paths = {number: path for number, path in paths.items() if not (one_way and number % 2)}
    while paths:
        users = Counter(link for path in paths.values() for link in path)
        shares = {link: spare[link] / count for link, count in users.items()}
        rate = min(shares.values())
        for number, path in list(paths.items()):
            if any(shares[link] == rate for link in path):
                rates[number] = rate
                for link in paths.pop(number):
                    spare[link] -= rate
    return [Flow(rates[2 * number], rates[2 * number + 1]) for number in range(len(pairs))]
