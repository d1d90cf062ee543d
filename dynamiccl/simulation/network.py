"""A world of hosts and racks: the live discovery maps it, the live planner plans and prices each arm."""

from collections import Counter
from functools import cache, lru_cache
from random import Random

from dynamiccl.constants import TUNING
from dynamiccl.network.discovery import Flow, Pair, discover
from dynamiccl.network.scenario import Scenario
from dynamiccl.network.topology import Topology
from dynamiccl.observe.wording import network_text
from dynamiccl.plans import Planner
from dynamiccl.plans.candidates import Candidate
from dynamiccl.plans.planner import family_of
from dynamiccl.simulation.world import Probe, World
from dynamiccl.tuning.intervals import size_class
from dynamiccl.tuning.probe_scheduler import probe_seconds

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


def _probe(network: Topology) -> Probe:
    tests: list[list[Flow]] = []

    def measure(pairs: list[Pair], precise: bool) -> list[Flow]:
        tests.append(share_links(network, pairs))
        return tests[-1]

    found = discover(network.host_of_rank, network.host_names, measure)
    nbytes = 2 * TUNING.test_seconds * sum(flow.rate for flows in tests for flow in flows)
    return Probe(found, probe_seconds(len(tests)), round(nbytes))


def share_links(network: Topology, pairs: list[Pair]) -> list[Flow]:
    """What simultaneous flows get when each link is shared fairly among those that can use their share."""
    spare = [*network.host_rates, *network.uplink_rates]
    paths = {}
    for number, pair in enumerate(pairs):
        uplinks = {len(network.host_rates) + network.rack_of_host[host] for host in pair}
        paths[number] = [*pair, *uplinks] if len(uplinks) > 1 else [*pair]
    flows = {}
    while paths:
        users = Counter(link for path in paths.values() for link in path)
        shares = {link: spare[link] / count for link, count in users.items()}
        rate = min(shares.values())
        for number, path in list(paths.items()):
            if any(shares[link] == rate for link in path):
                flows[number] = Flow(rate, rate, network.cross_latency if len(path) > 2 else network.latency)
                for link in paths.pop(number):
                    spare[link] -= rate
    return [flows[number] for number in range(len(pairs))]
