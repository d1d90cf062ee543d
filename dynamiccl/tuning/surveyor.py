"""Decides when probing the network is worth its time, and whether a new map calls for new plans."""

from dynamiccl.network.discovery import expected_tests
from dynamiccl.network.topology import Topology
from dynamiccl.tuning.tuner import Tuner

TEST_SECONDS = 0.04
CONNECT_SECONDS = 0.005
# The first probe waits until collectives have taken this share of its cost.
FIRST_SHARE = 0.25
# A routine probe finds a link that recovered unused. They are this many times their cost apart.
UNEVEN_GAP, EVEN_GAP = 100, 1000
# And up to this many times further, while they find nothing new.
MOST_PATIENCE = 4
OVERDRAFT_SECONDS, OVERDRAFT_SHARE = 0.3, 0.02
LEAST_TELLING_SIZE = 256 << 10
UPLINK_CHANGE, HOST_CHANGE = 1.15, 1.6


class Surveyor:
    def __init__(self, tuner: Tuner, hosts: int) -> None:
        self._tuner = tuner
        self.topology: Topology | None = None
        self._cost_seconds = CONNECT_SECONDS + TEST_SECONDS * expected_tests(hosts)
        self._time = 0.0
        self._doubted = False
        self._patience = 1

    def due(self, now: float) -> bool:
        """Ask once a round, after the tuner has learned from the report."""
        tuner, budget = self._tuner, self._tuner.budget
        if tuner.halted:
            return False
        if self.topology is None:
            return bool(tuner.options.arm) or tuner.busy_seconds >= FIRST_SHARE * self._cost_seconds
        # A pinned arm keeps its plan, or its bits would depend on when the network changed.
        if len(self.topology.host_names) == 1 or tuner.options.arm:
            return False
        self._doubted |= any(change.size >= LEAST_TELLING_SIZE for change in tuner.changes)
        if self._doubted:
            return (
                budget.seconds + max(OVERDRAFT_SECONDS, OVERDRAFT_SHARE * budget.age_seconds)
                > self._cost_seconds
            )
        rates = self.topology.host_rates
        even = len(self.topology.uplink_rates) == 1 and max(rates) < HOST_CHANGE * min(rates)
        gap_seconds = (EVEN_GAP if even else UNEVEN_GAP) * self._patience * self._cost_seconds
        return now - self._time > gap_seconds and budget.affords(self._cost_seconds)

    def record(self, now: float, topology: Topology, cost_seconds: float | None) -> bool:
        """Returns whether to plan anew. `cost_seconds` is None for a map that was not probed just now."""
        self._time, self._doubted = now, False
        if cost_seconds is not None:
            self._cost_seconds = cost_seconds
            if self.topology is not None:  # the first is the price of starting, and is paid once
                self._tuner.budget.spend(cost_seconds)
        if self.topology is not None and _alike(self.topology, topology):
            self._patience = min(2 * self._patience, MOST_PATIENCE)
            return False
        self.topology, self._patience = topology, 1
        return True


def _alike(old: Topology, new: Topology) -> bool:
    def close(these: tuple[float, ...], those: tuple[float, ...], ratio: float) -> bool:
        return all(1 / ratio < this / that < ratio for this, that in zip(these, those, strict=True))

    return (
        old.rack_of_host == new.rack_of_host
        and close(old.host_rates, new.host_rates, HOST_CHANGE)
        and (len(old.uplink_rates) == 1 or close(old.uplink_rates, new.uplink_rates, UPLINK_CHANGE))
    )
