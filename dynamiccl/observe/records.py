"""The log's format: one JSON object a line. A record covers the events of about a second."""

from dataclasses import dataclass
from operator import add
from typing import Literal, Self

from dynamiccl.network.topology import Topology
from dynamiccl.tuning.events import Measured, Round

FORMAT = "dynamiccl-log"
VERSION = 1
STOCK = "stock"  # Not imported from plans, which would load numpy.


@dataclass
class Header:
    """The first line of each process's file."""

    job: str
    """The same for every process of a launch. Later launches may repeat it."""
    rank: int
    started: float
    format: str = FORMAT
    version: int = VERSION


@dataclass
class Members:
    time: float
    group: str
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    backend: str
    mode: str
    policy: str
    kind: Literal["members"] = "members"


@dataclass
class Probe:
    time: float
    group: str
    topology: Topology
    seconds: float
    nbytes: int
    kind: Literal["probe"] = "probe"

    def absorb(self, earlier: Self) -> None:
        self.seconds += earlier.seconds
        self.nbytes += earlier.nbytes


@dataclass
class Calls:
    """Sums over some calls of one collective and size, with the tuner's view after the last of them."""

    time: float
    group: str
    collective: str
    size: int
    arm: str
    calls: int
    nbytes: int
    seconds: float
    """The bytes over the arm's estimate. Durations would count overlapping calls twice."""
    saved_seconds: float
    uncompared_nbytes: int
    """Left out of `saved_seconds`, because stock or the arm had no measurement to go by."""
    exploration_seconds: float
    best: str
    best_throughput: float | None
    stock_throughput: float | None
    stock_stale: bool
    """The network has moved since stock was measured."""
    kind: Literal["calls"] = "calls"

    @classmethod
    def of(cls, event: Measured, stock_stale: bool) -> Self:
        own = event.estimates.get(event.arm)
        stock = None if event.stock_time is None else event.estimates.get(STOCK)
        seconds = event.nbytes / own if own else 0.0
        saved_seconds = event.nbytes / stock - seconds if own and stock and not stock_stale else None
        return cls(
            event.time,
            event.group,
            event.collective,
            event.size,
            event.arm,
            event.calls,
            event.nbytes,
            seconds,
            saved_seconds or 0.0,
            event.nbytes if saved_seconds is None and event.arm != STOCK else 0,
            event.exploration_seconds,
            event.best,
            event.estimates.get(event.best) or None,
            stock or None,
            stock_stale,
        )

    def absorb(self, earlier: Self) -> None:
        self.calls += earlier.calls
        self.nbytes += earlier.nbytes
        self.seconds += earlier.seconds
        self.saved_seconds += earlier.saved_seconds
        self.uncompared_nbytes += earlier.uncompared_nbytes
        self.exploration_seconds += earlier.exploration_seconds

    @property
    def speedup(self) -> float | None:
        if self.best_throughput and self.stock_throughput and not self.stock_stale:
            return self.best_throughput / self.stock_throughput
        return None


@dataclass
class Waits:
    """Sums over some rounds."""

    time: float
    group: str
    rounds: int
    seconds: float
    waits: list[float]
    last: list[int]
    """For each member, the rounds in which it was the one most waited for."""
    kind: Literal["waits"] = "waits"

    @classmethod
    def of(cls, event: Round) -> Self:
        longest = max(event.waits, default=0.0)
        last = [int(0 < wait == longest) for wait in event.waits]
        return cls(event.time, event.group, 1, event.seconds, list(event.waits), last)

    def absorb(self, earlier: Self) -> None:
        self.rounds += earlier.rounds
        self.seconds += earlier.seconds
        self.waits = list(map(add, self.waits, earlier.waits))
        self.last = list(map(add, self.last, earlier.last))


@dataclass
class Switch:
    time: float
    group: str
    collective: str
    size: int
    old: str
    new: str
    count: int = 1
    kind: Literal["switch"] = "switch"

    def absorb(self, earlier: Self) -> None:
        self.old, self.count = earlier.old, self.count + earlier.count


@dataclass
class Change:
    time: float
    group: str
    collective: str
    size: int
    arm: str
    before: float
    after: float
    count: int = 1
    kind: Literal["change"] = "change"

    def absorb(self, earlier: Self) -> None:
        self.before, self.count = earlier.before, self.count + earlier.count


@dataclass
class Suspension:
    time: float
    group: str
    reason: str
    kind: Literal["suspension"] = "suspension"


@dataclass
class End:
    """The process closed its log."""

    kind: Literal["end"] = "end"


Record = Members | Probe | Calls | Waits | Switch | Change | Suspension
