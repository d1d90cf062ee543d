"""Decides when probing the network is worth its time, and whether a new map calls for new plans."""

from dynamiccl.constants import TUNING
from dynamiccl.network.discovery import expected_tests
from dynamiccl.network.topology import Topology
from dynamiccl.tuning.budget import Budget
from dynamiccl.tuning.events import Changed


def probe_seconds(tests: int) -> float:
    return TUNING.connect_seconds + TUNING.test_seconds * tests


class ProbeScheduler:
    def __init__(self, budget: Budget, hosts: int, pinned: bool) -> None:
        self.topology: Topology | None = None
        self._budget, self._pinned = budget, pinned
        self._cost_seconds = probe_seconds(expected_tests(hosts))
        self._time = self._busy_seconds = 0.0
        """At the last probe."""
        self._patience = self._false_alarms = 1
        self._doubted = False

    def due(self, now: float, busy_seconds: float, changes: list[Changed]) -> str | None:
        """The reason to probe now, if there is one. `busy_seconds` is the collectives' time so far."""
        budget, cost = self._budget, self._cost_seconds
        if self.topology is None:
            worth = self._pinned or busy_seconds >= TUNING.first_probe_share * cost
            return "there is no map" if worth else None
        # A pinned arm keeps its plan, or its bits would depend on when the network changed.
        if len(self.topology.host_names) == 1 or self._pinned:
            return None
        self._doubted |= any(change.size >= TUNING.least_telling_nbytes for change in changes)
        if self._doubted:
            waited = busy_seconds - self._busy_seconds > TUNING.changed_probe_gap * self._false_alarms * cost
            worth = waited or budget.seconds + TUNING.overdraft_seconds > cost
            return "throughput has changed" if worth else None
        rates = self.topology.host_rates
        even = len(self.topology.uplink_rates) == 1 and max(rates) < TUNING.host_change_ratio * min(rates)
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
    def close(these: tuple[float, ...], those: tuple[float, ...], ratio: float) -> bool:
        return all(1 / ratio < this / that < ratio for this, that in zip(these, those, strict=True))

    one_rack = len(old.uplink_rates) == 1
    return (
        old.rack_of_host == new.rack_of_host
        and close(old.host_rates, new.host_rates, TUNING.host_change_ratio)
        and (one_rack or close(old.uplink_rates, new.uplink_rates, TUNING.least_change_ratio))
    )
