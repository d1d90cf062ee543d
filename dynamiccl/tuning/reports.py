"""What the tuner is told each round, and how the ranks' clock readings become a time for each call."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple

from dynamiccl.constants import TUNING
from dynamiccl.tuning.intervals import Counted, Sample


class Report(NamedTuple):
    time: float
    calls: list[Counted]
    timed: list[Sample]
    """The last of them. Each has the last start and the last finish over all ranks, on one clock."""
    waits: tuple[float, ...] = ()
    round_seconds: float = 0.0
    """What one round costs."""
    round_trip_seconds: float = 0.0
    """To the farthest rank."""
    depth: int = 1
    """See `Batch.depth`."""
    deterministic: bool = False
    halted: str | None = None
    """Why an operator wants stock for now."""


def durations(calls: list[Sample], expected: Callable[[Sample], float]) -> Iterator[tuple[Sample, float]]:
    """Each timed call's seconds. Calls that overlap split their busy time by their expected seconds."""
    for burst, busy_seconds in _bursts(calls):
        weights = [expected(call) for call in burst]
        by_key: dict[tuple, float] = defaultdict(float)
        for call, weight in zip(burst, weights, strict=True):
            by_key[call.key] += weight
        for call, weight in zip(burst, weights, strict=True):
            if by_key[call.key] >= TUNING.minor_overlap_share * max(by_key.values()):
                yield call, busy_seconds * weight / sum(by_key.values())


def _bursts(calls: list[Sample]) -> Iterator[tuple[list[Sample], float]]:
    timed = [(call.start, call.finish, call) for call in calls if call.start is not None and call.finish]
    burst: list[Sample] = []
    opened = closed = -inf
    for start, finish, call in sorted(timed, key=lambda entry: entry[0]):
        if start >= closed:
            if burst:
                yield burst, closed - opened
            burst, opened = [], start
        burst.append(call)
        closed = max(closed, finish, start + 1e-7)
    if burst:
        yield burst, closed - opened
