"""What a group's tuner tells its observers. Events come from the group's first rank only.

Every `time` is seconds since the epoch in a live job, and since the start in a simulation. A `size` is
a size class: the power of two that the message's bytes round up to. A throughput is message bytes per
second, which nccl-tests calls algorithm bandwidth.
"""

from collections.abc import Callable
from dataclasses import dataclass

from dynamiccl.network.topology import Topology


@dataclass(frozen=True)
class Event:
    time: float
    group: str
    """Names the group by its members, so that a re-created group keeps its name: 'world', '0,2'."""


@dataclass(frozen=True)
class Started(Event):
    """A group's ranks have met."""

    ranks: tuple[int, ...]
    """The global rank of each member. Other events index members by their position here."""
    hosts: tuple[str, ...]
    """The host name of each member."""
    backend: str
    """'gloo', 'nccl' or 'simulated'."""
    mode: str
    policy: str


@dataclass(frozen=True)
class Probed(Event):
    """The network was measured."""

    topology: Topology
    seconds: float
    nbytes: int


@dataclass(frozen=True)
class Measured(Event):
    """What one collective at one size class did since the last round, all on one arm."""

    collective: str
    size: int
    arm: str
    calls: int
    nbytes: int
    durations: tuple[float, ...]
    """Seconds taken by each call that was timed. May be empty, and is a sample when calls are small."""
    exploring: bool
    exploration_seconds: float
    """Time lost to not running the best arm."""
    best: str
    """The arm in use when not exploring."""
    estimates: dict[str, float]
    """The EWMA of throughput, for each arm that has been measured."""
    stock_time: float | None
    """When stock was last measured at this size, if ever."""


@dataclass(frozen=True)
class Round(Event):
    """An agreement round ended. It follows the round's `Measured` events."""

    seconds: float
    """Wall time since the last round."""
    waits: tuple[float, ...]
    """For each member, the seconds that the others spent waiting because it arrived last."""


@dataclass(frozen=True)
class Switched(Event):
    """The best arm changed."""

    collective: str
    size: int
    old: str
    new: str


@dataclass(frozen=True)
class Changed(Event):
    """An arm's throughput moved by more than noise explains."""

    collective: str
    size: int
    arm: str
    before: float
    after: float


@dataclass(frozen=True)
class Suspended(Event):
    """The group went back to stock."""

    reason: str


Sink = Callable[[Event], None]
