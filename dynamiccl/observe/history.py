"""Folds a run's records into what the diagnosis and the page need."""

import math
from collections import deque
from dataclasses import dataclass, field

from dynamiccl.errors import InputError
from dynamiccl.observe.records import Calls, End, Record
from dynamiccl.observe.runs import LoggedRun, read_records
from dynamiccl.tuning.events import Changed, Probed, Started, Suspended, Switched, Waits

KEPT_EVENTS = 50
# A rank that lags for a stretch this long would vanish in the sums of a long job.
STRETCH_SECONDS = 60.0


@dataclass
class Series:
    """One collective at one size class in one group, with a point for each record."""

    total: Calls
    times: list[float] = field(default_factory=list)
    arms: list[str] = field(default_factory=list)
    throughputs: list[float] = field(default_factory=list)
    stock_throughputs: list[float] = field(default_factory=list)

    def plot(self, calls: Calls) -> None:
        self.times.append(calls.time)
        self.arms.append(calls.best)
        self.throughputs.append(calls.best_throughput or math.nan)
        self.stock_throughputs.append(calls.stock_throughput or math.nan)


class History:
    def __init__(self, run: LoggedRun) -> None:
        self.run = run
        self.start, self.end = math.inf, -math.inf
        self.members: dict[tuple[str, int], Started] = {}
        """By the group's name and size, as are the stretches."""
        self.stretches: dict[tuple[str, int], list[Waits]] = {}
        self.series: dict[tuple[str, str, int], Series] = {}
        self.change_times: dict[tuple[str, str, int], list[float]] = {}
        self.probes: dict[str, list[Probed]] = {}
        self.changes: list[Changed] = []
        self.suspensions: dict[str, Suspended] = {}
        self.change_count = self.switch_count = self.damaged_count = self.unfinished_count = 0
        self.first_damage = ""
        for _, path in run.files:
            finished = False
            latest_changes: deque[Changed] = deque(maxlen=KEPT_EVENTS)
            for number, record in read_records(path):
                if isinstance(record, End):
                    finished = True
                elif record is None or not self._add(record):
                    self.damaged_count += 1
                    self.first_damage = self.first_damage or f"{path.name}:{number}"
                elif isinstance(record, Changed):
                    latest_changes.append(record)
            self.unfinished_count += not finished
            self.changes = sorted([*self.changes, *latest_changes], key=lambda c: c.time)[-KEPT_EVENTS:]
        if not self.members:
            cause = f"; {self.first_damage} is damaged" if self.first_damage else ""
            raise InputError(f"{run.files[0][1]} ends before any group had started{cause}")

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def widest(self) -> Started:
        return max(self.members.values(), key=lambda members: len(members.ranks))

    @property
    def widest_probes(self) -> list[Probed]:
        """Groups share one map of the network, and the group on the most hosts sees the most of it."""
        return max(self.probes.values(), key=lambda probes: len(probes[-1].topology.host_names), default=[])

    @property
    def heaviest(self) -> list[Series]:
        return sorted(self.series.values(), key=lambda s: (s.total.seconds, s.total.nbytes), reverse=True)

    def _add(self, record: Record) -> bool:
        """False for a record that contradicts itself."""
        match record:
            case Calls():
                key = (record.group, record.collective, record.size)
                if series := self.series.get(key):
                    record.absorb(series.total)
                    series.total = record
                else:
                    series = self.series[key] = Series(record)
                series.plot(record)
            case Waits():
                if len(record.waits) != len(record.last):
                    return False
                stretches = self.stretches.setdefault((record.group, len(record.waits)), [])
                if stretches and stretches[-1].seconds < STRETCH_SECONDS:
                    record.absorb(stretches.pop())
                stretches.append(record)
            case Switched():
                self.switch_count += record.count
            case Changed():
                self.change_count += record.count
                self.change_times.setdefault((record.group, record.collective, record.size), []).append(
                    record.time
                )
            case Started():
                if len(record.ranks) != len(record.hosts):
                    return False
                self.members[record.group, len(record.ranks)] = record
            case Probed():
                self.probes.setdefault(record.group, []).append(record)
            case Suspended():
                self.suspensions[record.group] = record
        if record.time < self.start:
            self.start = record.time
        if record.time > self.end:
            self.end = record.time
        return True
