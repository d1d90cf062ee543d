"""The log's format: one JSON object a line. A record covers the events of about a second.

Every event but `Measured` is its own record.
"""

from dataclasses import dataclass
from typing import Literal, Self

from dynamiccl.tuning.events import Changed, Measured, Probed, Started, Suspended, Switched, Waits

FORMAT = "dynamiccl-log"
VERSION = 2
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
    stock_cold: bool = False
    """Stock's only measurement is of the size's first call, which may have been slower than its others."""
    kind: Literal["calls"] = "calls"

    @classmethod
    def of(cls, event: Measured) -> Self:
        own = event.estimates.get(event.arm)
        stock = None if event.stock_time is None else event.estimates.get(STOCK)
        seconds = event.nbytes / own if own else 0.0
        sound = not (event.stock_stale or event.stock_cold)
        saved_seconds = event.nbytes / stock - seconds if own and stock and sound else None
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
            event.stock_stale,
            event.stock_cold,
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
        if self.best_throughput and self.stock_throughput and not (self.stock_stale or self.stock_cold):
            return self.best_throughput / self.stock_throughput
        return None


@dataclass
class End:
    """The process closed its log."""

    kind: Literal["end"] = "end"


Record = Started | Probed | Calls | Waits | Switched | Changed | Suspended
