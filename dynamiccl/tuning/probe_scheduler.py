"""Decides when probing the network is worth its time, and whether a new map calls for new plans."""

from dataclasses import replace

from dynamiccl.constants import TUNING
from dynamiccl.network.discovery import expected_tests
from dynamiccl.network.topology import Topology
from dynamiccl.tuning.budget import Budget
from dynamiccl.tuning.events import Changed


def bandwidth_test_seconds(round_trip_seconds: float) -> float:
    """With the round trips that it takes to ask for a bandwidth test, to connect, and to drain."""
    return max(TUNING.test_seconds, (TUNING.test_round_trips + 4) * round_trip_seconds)


class ProbeScheduler:
    def __init__(self, budget: Budget, hosts: int, pinned: bool) -> None:
        self.topology: Topology | None = None
        self._budget, self._pinned = budget, pinned
        self._cost_seconds = TUNING.connect_seconds + TUNING.test_seconds * expected_tests(hosts)
        self._time = self._busy_seconds = 0.0
        """At the last probe."""
        self._patience = self._false_alarms = 1
        self._doubted = False
        self._slowdown = self._excess = 1.0

    @property
    def round_trip_seconds(self) -> float:
        """The map's longest."""
        return 2 * self.topology.longest_latency if self.topology else 0.0

    def check(self, slowdown: float, excess: float) -> None:
        """Given the job's heaviest calls: their time over the model's, and their rate over the map's."""
        self._slowdown, self._excess = slowdown, excess

    def corrected_map(self) -> Topology | None:
        """A test is too short to fill a link that is both long and fast, but the job's calls are not."""
        if not (topology := self.topology) or self._pinned or self._excess < TUNING.least_change_ratio:
            return None
        links, excess, self._excess = topology.uplinks, self._excess, 1.0
        is_long = [bandwidth_test_seconds(4 * link.latency) > TUNING.test_seconds for link in links]
        if not is_long[min(range(len(links)), key=lambda node: links[node].rate)]:
            return None
        raised = (
            replace(link, up=link.up * excess, down=link.down * excess) if long else link
            for link, long in zip(links, is_long, strict=True)
        )
        return replace(topology, uplinks=tuple(raised))

    def due(
        self, now: float, busy_seconds: float, changes: list[Changed], round_trip_seconds: float = 0.0
    ) -> str | None:
        """The reason to probe now, if there is one. `busy_seconds` is the collectives' time so far."""
        budget, cost = self._budget, self._cost_seconds
        if self.topology is None:
            cost += 2 * (bandwidth_test_seconds(round_trip_seconds) - TUNING.test_seconds)  # with linking
            worth = self._pinned or busy_seconds >= TUNING.first_probe_share * cost
            return "there is no map" if worth else None
        # A pinned arm keeps its plan, or its bits would depend on when the network changed.
        if self.topology.hosts == 1 or self._pinned:
            return None
        self._doubted |= any(change.size >= TUNING.least_telling_nbytes for change in changes)
        if self._doubted:
            waited = busy_seconds - self._busy_seconds > TUNING.changed_probe_gap * self._false_alarms * cost
            worth = waited or budget.seconds + TUNING.overdraft_seconds > cost
            return "throughput has changed" if worth else None
        contradicted = max(self._slowdown, self._excess) > TUNING.map_doubt_ratio
        if contradicted and budget.seconds > self._false_alarms * cost:
            self._doubted = True
            return "the job's traffic contradicts the map"
        rates = [link.rate for link in self.topology.uplinks]
        even = len(rates) == self.topology.hosts and max(rates) < TUNING.host_change_ratio * min(rates)
        gap_seconds = (TUNING.even_probe_gap if even else TUNING.uneven_probe_gap) * self._patience * cost
        worth = now - self._time > gap_seconds and budget.affords(cost)
        return "a link may have recovered" if worth else None

    def record(self, now: float, busy_seconds: float, topology: Topology, cost_seconds: float) -> bool:
        """Returns whether to plan anew."""
        self._time, self._busy_seconds, doubted, self._doubted = now, busy_seconds, self._doubted, False
        if cost_seconds:
            self._cost_seconds = cost_seconds
            if self.topology is not None:  # the first is the price of starting, and is paid once
                self._budget.spend(cost_seconds)
        if self.topology is not None and _alike(self.topology, topology):
            self._patience = min(4 * self._patience, TUNING.most_probe_patience)
            self._false_alarms = min(4**doubted * self._false_alarms, TUNING.most_probe_patience)
            return False
        self.topology, self._patience, self._false_alarms = topology, 1, 1
        return True


def _alike(old: Topology, new: Topology) -> bool:
    return old.parents == new.parents and all(
        max(this.up / that.up, that.up / this.up, this.down / that.down, that.down / this.down)
        < (TUNING.host_change_ratio if node < old.hosts > 2 or this.at_least else TUNING.least_change_ratio)
        for node, (this, that) in enumerate(zip(old.uplinks, new.uplinks, strict=True))
    )
