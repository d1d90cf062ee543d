"""A backend's part in a round. Data flows one way: it is given a `Review`, and returns an `Update`.

Whatever can fail happens in a request, before the decision, while all ranks can still go to stock.
"""

from typing import Any, NamedTuple, Protocol

from dynamiccl.control.agreement import RoundServer
from dynamiccl.control.coordinator import Coordinator
from dynamiccl.control.messages import Sendable
from dynamiccl.network.topology import Topology
from dynamiccl.plans.candidates import CandidateSource
from dynamiccl.tuning.intervals import Decision, Key
from dynamiccl.tuning.profile import GroupProfile


class Review(NamedTuple):
    statuses: list[Any]
    """What `Backend.status` returned on each rank."""
    paused: bool
    """No call runs until the decision."""
    probe_due: bool
    best: dict[Key, str]
    stock_throughputs: dict[Key, float]
    """Of the keys for which stock has been measured."""


class Map(NamedTuple):
    topology: Topology
    seconds: float = 0.0
    """What the probe took. 0 for a map from a profile or another group."""
    nbytes: int = 0


class Update(NamedTuple):
    map: Map | None = None
    candidates: CandidateSource | None = None
    """From a backend whose arms do not come from a map."""
    pause: bool = False
    """It needs a round during which no call runs."""
    obstacle: str | None = None
    """Why the group can only be observed from now on."""


class Reviewer(Protocol):
    """The first rank's side."""

    least_untimed_ratio: int
    """How many times as many untimed calls as timed ones an interval needs."""

    def review(self, review: Review) -> Update:
        """Before the decision: finds out which arms there are."""

    def prepare(self, decision: Decision, source: CandidateSource | None) -> None:
        """Brings every rank's `setup` up to date for this decision, whose arms are from this source."""


class Backend(RoundServer, Protocol):
    """Every rank's side."""

    def status(self) -> Sendable | None:
        """What this rank adds to its report."""

    def new_reviewer(self, coordinator: Coordinator, stored: GroupProfile | None) -> Reviewer: ...
