"""Running totals of a process's events, in bounded memory, for the summary and the metrics."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field, replace

from dynamiccl.network.topology import Topology
from dynamiccl.observe.records import STOCK, Calls
from dynamiccl.tuning.events import Changed, Event, Measured, Probed, Started, Suspended, Switched, Waits

MAX_GROUPS = 32
MAX_WORKLOADS = 256
MAX_ARMS = 16
OTHER = "other"
DURATION_BOUNDS_SECONDS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


@dataclass
class GroupTally:
    time: float = 0.0
    members: Started | None = None
    topology: Topology | None = None
    probe_seconds: float = 0.0
    waits: Waits | None = None
    suspensions: int = 0
    suspension_reason: str = ""


@dataclass
class WorkloadTally:
    """One collective at one size class in one group."""

    latest: Measured | None = None
    total: Calls | None = None
    exploring_calls: int = 0
    switches: int = 0
    changes: int = 0
    pulls: Counter[str] = field(default_factory=lambda: Counter({STOCK: 0}))
    duration_counts: list[int] = field(default_factory=lambda: [0] * (len(DURATION_BOUNDS_SECONDS) + 1))
    duration_seconds: float = 0.0

    def add(self, event: Measured) -> None:
        total = Calls.of(event)
        if self.total:
            total.absorb(self.total)
        self.latest, self.total = event, total
        self.exploring_calls += event.calls if event.exploring else 0
        self.pulls[event.arm if event.arm in self.pulls or len(self.pulls) < MAX_ARMS else OTHER] += 1
        for seconds in event.durations:
            self.duration_counts[bisect_left(DURATION_BOUNDS_SECONDS, seconds)] += 1
        self.duration_seconds += sum(event.durations)


class Tally:
    """Takes one writer at a time. A reader needs no lock if it copies a dict before it iterates."""

    def __init__(self) -> None:
        self.groups: dict[str, GroupTally] = {}
        self.workloads: dict[tuple[str, str, str], WorkloadTally] = {}
        """By group, collective and size. Past the limits, calls are counted under `OTHER`."""

    def add(self, event: Event) -> None:
        # A group past the limit gets a record that is thrown away.
        group = self.groups.get(event.group) or GroupTally()
        if len(self.groups) < MAX_GROUPS:
            self.groups[event.group] = group
        group.time = event.time
        match event:
            case Measured():
                self._workload(event).add(event)
            case Waits():
                waits = replace(event)
                if group.waits:
                    waits.absorb(group.waits)
                group.waits = waits
            case Switched():
                self._workload(event).switches += 1
            case Changed():
                self._workload(event).changes += 1
            case Started():
                # 'world' can come back with other members.
                if group.members and group.members.ranks != event.ranks:
                    group.waits = None
                group.members = event
            case Probed():
                group.topology = event.topology
                group.probe_seconds += event.seconds
            case Suspended():
                group.suspensions += 1
                group.suspension_reason = event.reason

    def _workload(self, event: Measured | Switched | Changed) -> WorkloadTally:
        key = (event.group, event.collective, str(event.size))
        full = len(self.workloads) >= MAX_WORKLOADS or event.group not in self.groups
        if full and key not in self.workloads:
            key = (OTHER, event.collective, OTHER)
        if key not in self.workloads:
            self.workloads[key] = WorkloadTally()
        return self.workloads[key]
