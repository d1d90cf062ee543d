"""What a group's tuner tells its observers. Events come from the group's first rank only.

Those with a `kind` are also the log's records, so their fields are part of its format. The log sums a
second's events of one kind with `absorb`.

Every `time` is seconds since the epoch in a live job, and since the start in a simulation. A `size` is a size
class. A throughput is message bytes per second, which nccl-tests calls algorithm bandwidth.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add
from typing import Literal, Self

from dynamiccl.network.topology import Topology


@dataclass
class Event:
    time: float
    group: str
    """Names the group by its members, so that a re-created group keeps its name: 'world', '0,2'."""


@dataclass
class Started(Event):
    """A group's ranks have met. Other events index its members by their position here."""

    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    backend: str
    """'gloo', 'nccl' or 'simulated'."""
    mode: str
    policy: str
    kind: Literal["members"] = "members"


@dataclass
class Probed(Event):
    topology: Topology
    seconds: float
    nbytes: int
    kind: Literal["probe"] = "probe"

    def absorb(self, earlier: Self) -> None:
        self.seconds, self.nbytes = self.seconds + earlier.seconds, self.nbytes + earlier.nbytes


@dataclass
class Measured(Event):
    """What one collective at one size class did since the last round, all on one arm."""

    collective: str
    size: int
    arm: str
    calls: int
    nbytes: int
    durations: tuple[float, ...]
    """Of the calls that were timed."""
    exploring: bool
    exploration_seconds: float
    """Time lost to not running the best arm."""
    best: str
    estimates: dict[str, float]
    """The controller's, for each arm that has been measured in this run."""
    stock_time: float | None
    stock_stale: bool = False
    """Throughput has changed much since `stock_time`, when stock was last measured."""
    stock_cold: bool = False
    """Stock's only measurement is of the size's first call."""


@dataclass
class Waits(Event):
    """How long the others waited for each member because it arrived last, over `seconds` of wall time."""

    rounds: int
    seconds: float
    waits: list[float]
    last: list[int]
    """For each member, the rounds in which it was the one most waited for."""
    kind: Literal["waits"] = "waits"

    @classmethod
    def of(cls, time: float, group: str, seconds: float, waits: Sequence[float], scale: float = 1) -> Self:
        longest, last = max(waits), [0] * len(waits)
        last[waits.index(longest)] = int(longest > 0)
        return cls(time, group, 1, seconds, [wait * scale for wait in waits], last)

    def absorb(self, earlier: Self) -> None:
        self.rounds, self.seconds = self.rounds + earlier.rounds, self.seconds + earlier.seconds
        self.waits = list(map(add, self.waits, earlier.waits))
        self.last = list(map(add, self.last, earlier.last))


@dataclass
class Switched(Event):
    """The best arm changed."""

    collective: str
    size: int
    old: str
    new: str
    count: int = 1
    kind: Literal["switch"] = "switch"

    def absorb(self, earlier: Self) -> None:
        self.old, self.count = earlier.old, self.count + earlier.count


@dataclass
class Changed(Event):
    """An arm's throughput moved by more than noise explains."""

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
class Suspended(Event):
    """The group went back to stock."""

    reason: str
    kind: Literal["suspension"] = "suspension"


Sink = Callable[[Event], None]
