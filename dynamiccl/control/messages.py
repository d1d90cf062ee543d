"""The control messages, and their encoding as JSON. docs/architecture.md shows their order."""

import json
from dataclasses import dataclass
from typing import Any, dataclass_transform

from dynamiccl.network.topology import Machine, Topology, Uplink

_KINDS: dict[str, type] = {kind.__name__: kind for kind in (Topology, Uplink, Machine)}


@dataclass_transform()
class Sendable:
    """A subclass is a dataclass that can cross a control connection. Its sequences arrive as tuples."""

    def __init_subclass__(cls) -> None:
        _KINDS[cls.__name__] = dataclass(cls)


def encode(inbox: int, message: Sendable) -> bytes:
    return json.dumps([inbox, message], default=_tagged).encode() + b"\n"


def decode(line: bytes) -> tuple[int, Sendable]:
    inbox, message = json.loads(line, object_hook=_untagged)
    return inbox, message


def _tagged(value: Any) -> dict[str, Any]:
    if _KINDS.get(name := type(value).__name__) is not type(value):
        raise TypeError(f"a control message cannot hold a {name}")
    return {"": name, **{field: getattr(value, field) for field in vars(type(value))["__dataclass_fields__"]}}


def _untagged(fields: dict[str, Any]) -> Any:
    if "" not in fields:
        return fields
    return _KINDS[fields.pop("")](**{name: _tuples(value) for name, value in fields.items()})


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if type(value) is list else value


class Fallback(Sendable):
    """Why a process wants every group back on stock. It spreads from rank to rank in the groups' rounds."""

    reason: str
    announced: bool = False
    """Some rank has told the user."""


class Disconnected(Sendable):
    """To every inbox of a process, when one of its connections closes."""


# Joining, and requests. `rank` is always the sender's position among the members.


class Join(Sendable):
    rank: int
    settings: dict[str, Any]
    host: str


class Joined(Sendable):
    pass


class Leave(Sendable):
    """The member has stopped waiting for `Joined`."""

    rank: int


class Request(Sendable):
    number: int
    body: Sendable


class Answer(Sendable):
    """It holds a value, or else why there is none."""

    rank: int
    number: int
    value: Any = None
    failure: "Fallback | Lost | None" = None


class ReadClock(Sendable):
    asked: float


class ClockReading(Sendable):
    """The member's `perf_counter`, in answer to the coordinator's."""

    rank: int
    asked: float
    reading: float


class Stop(Sendable):
    """The coordinator has given up. A group stays on stock."""

    fallback: Fallback | None


class Lost(Sendable):
    """These members have gone, so no decision will follow."""

    peers: tuple[int, ...]
    problem: str


# Rounds


class RankStatus(Sendable):
    deterministic: bool
    """The rank has asked torch for deterministic algorithms."""
    stopped: bool
    """Its host has the stop file."""
    backend: Sendable | None


class RankReport(Sendable):
    """An interval's timed calls have ended on this rank."""

    rank: int
    digest: int
    times: tuple[tuple[float | None, float | None, float | None], ...]
    """Each call's arrival, start and finish."""
    clock: str | None
    """Ranks with the same one read the same clock."""
    status: RankStatus | None
    """None only with a fallback."""
    fallback: Fallback | None


class Fence(Sendable):
    """A request: say how many calls overran, and let no more pass."""


class LiftFence(Sendable):
    pass


class Overrun(Sendable):
    """The next interval starts after exactly this many calls have overrun."""

    calls: int


class Decided(Sendable):
    """A `Decision`."""

    timed: tuple[int, int]
    untimed: tuple[int, int]
    arms: tuple[tuple[str, int, str, str], ...]
    """A collective, a size class, and the arms of its timed and of its untimed calls."""
    default: str


# Failures


class Abort(Sendable):
    """Plans fail from this call on. A member sends it, and the coordinator passes it to all."""

    rank: int
    index: int
    text: str
    disconnect: bool
    """Stock's calls fail too."""


class Waiting(Sendable):
    """The member has waited long for this call. It starts a roll call."""

    rank: int
    index: int
    expired: bool


class CountCalls(Sendable):
    """The roll call's question. `count` is how many calls the coordinator's rank has made."""

    number: int
    count: int


class Present(Sendable):
    rank: int
    number: int
    made: int
    at: int
    digest: int | None
    """Of its first `at` calls."""


class Absent(Sendable):
    """The answer to `Waiting`: who has not made the call, and how many calls every rank has."""

    index: int
    peers: tuple[int, ...]
    made: int | None
    expired: bool
