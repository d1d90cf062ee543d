"""A world of hosts and racks: the live discovery maps it, the live planner plans and prices each arm."""

from collections import Counter
from functools import cache, lru_cache

from dynamiccl.network.discovery import Flow, Pair, discover
from dynamiccl.network.scenario import Scenario
from dynamiccl.network.topology import Topology
from dynamiccl.observe.wording import network_text
from dynamiccl.plans import Planner
from dynamiccl.simulation.world import Probe, World
from dynamiccl.tuning.surveyor import CONNECT_SECONDS, TEST_SECONDS

# A planner's memory grows with the square of the ranks, so only its answers are kept for good.
KEPT_PLANNERS = 4


class NetworkWorld(World):
    def __init__(self, scenario: Scenario, start: Topology) -> None:
        """`start` is the network before any drift."""
        super().__init__(scenario)
        self.topologies = [scenario.drifted(start, moment) for moment in self.moments]
        self.hosts = tuple(start.host_names[host] for host in start.host_of_rank)
        self.description = network_text(self.topologies[0])
        self._collective = scenario.workload.collective
        self._planner = lru_cache(KEPT_PLANNERS)(Planner)
        self._probe = cache(lambda state: _probe(self.topologies[state]))
        self._arms = cache(lambda nbytes, planned: self._planned(planned).arms(self._collective, nbytes))
        self._seconds = cache(self._price)

    def arms(self, nbytes: int, planned: int) -> dict[str, float]:
        return self._arms(nbytes, planned)

    def seconds(self, arm: str, nbytes: int, planned: int, state: int) -> float:
        return self._seconds(arm, nbytes, planned, state)

    def least_seconds(self, nbytes: int, state: int) -> float:
        """The oracle may also plan on the true network, which a probe does not always find."""
        informed = self._planner(self.topologies[state]).arms(self._collective, nbytes)
        return min(super().least_seconds(nbytes, state), *informed.values())

    def probe(self, state: int) -> Probe:
        return self._probe(state)

    def _planned(self, state: int) -> Planner:
        return self._planner(self.probe(state).topology)

    def _price(self, arm: str, nbytes: int, planned: int, state: int) -> float:
        return self._planned(planned).seconds(arm, self._collective, nbytes, self.topologies[state])


def _probe(network: Topology) -> Probe:
    tests: list[list[Flow]] = []

    def measure(pairs: list[Pair], precise: bool) -> list[Flow]:
        tests.append(share_links(network, pairs))
        return tests[-1]

    found = discover(network.host_of_rank, network.host_names, measure)
    nbytes = 2 * TEST_SECONDS * sum(flow.rate for flows in tests for flow in flows)
    return Probe(found, CONNECT_SECONDS + TEST_SECONDS * len(tests), round(nbytes))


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
