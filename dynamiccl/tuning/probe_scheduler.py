"""Decides when probing the network is worth its time, and whether a new map calls for new plans."""

from dynamiccl.constants import TUNING
from dynamiccl.network import revision
from dynamiccl.network.discovery import expected_seconds
from dynamiccl.network.topology import Topology
from dynamiccl.tuning.budget import Budget
from dynamiccl.tuning.events import Changed


class ProbeScheduler:
    def __init__(self, budget: Budget, hosts: int, pinned: bool) -> None:
        self.topology: Topology | None = None
        self._budget, self._hosts, self._pinned = budget, hosts, pinned
        self._cost_seconds = expected_seconds(hosts)
        self._time = self._busy_seconds = self._gap = 0.0
        """As of the last probe."""
        self._patience = self._false_alarms = 1
        self._doubted = False
        self.against_map = 1.0, 1.0
        """Of the job's heaviest calls: their time over the model's, and their rate over the map's."""

    @property
    def round_trip_seconds(self) -> float:
        """The map's longest."""
        return 2 * self.topology.longest_latency if self.topology else 0.0

    def corrected_map(self) -> Topology | None:
        mapped = None if self._pinned else self.topology
        return mapped and revision.corrected(mapped, excess=self.against_map[1])

    def due(
        self, now: float, busy_seconds: float, changes: list[Changed], round_trip_seconds: float = 0.0
    ) -> str | None:
        """The reason to probe now, if there is one. `busy_seconds` is the collectives' time so far."""
        budget, cost = self._budget, self._cost_seconds
        if self.topology is None:
            cost = expected_seconds(self._hosts, round_trip_seconds)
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
        contradicted = max(self.against_map) > TUNING.map_doubt_ratio
        if contradicted and budget.seconds > self._false_alarms * cost:
            self._doubted = True
            return "the job's traffic contradicts the map"
        worth = now - self._time > self._gap * self._patience * cost and budget.affords(cost)
        return "a link may have recovered" if worth else None

    def record(self, now: float, busy_seconds: float, topology: Topology, cost_seconds: float) -> bool:
        """Returns whether to plan anew."""
        self._time, self._busy_seconds, doubted, self._doubted = now, busy_seconds, self._doubted, False
        self.against_map = 1.0, 1.0
        if cost_seconds:
            self._cost_seconds = cost_seconds
            # The first leaves no debt, since only looks can make use of it.
            self._budget.spend(
                cost_seconds if self.topology else min(cost_seconds, max(0, self._budget.seconds))
            )
        if self.topology is not None and revision.is_alike(self.topology, topology):
            self._patience = min(4 * self._patience, TUNING.most_probe_patience)
            self._false_alarms = min(4**doubted * self._false_alarms, TUNING.most_probe_patience)
            return False
        self.topology, self._patience, self._false_alarms = topology, 1, 1
        self._gap = TUNING.uneven_probe_gap if revision.has_slow_link(topology) else TUNING.even_probe_gap
        return True
