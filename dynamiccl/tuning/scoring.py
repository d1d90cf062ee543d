"""Turns every rank's clock readings into a time for each call."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from dynamiccl.tuning.messages import Call

MINOR_SHARE = 0.2


def waits(arrivals: NDArray) -> tuple[float, ...]:
    """Given arrivals[rank, call], how long each rank kept the others waiting by being last."""
    ordered = np.sort(arrivals, axis=0)
    late_by = ordered[-1] - ordered[max(-2, -len(ordered))]
    return tuple(np.bincount(arrivals.argmax(axis=0), late_by, len(arrivals)).tolist())


def durations(calls: list[Call], expected_seconds: Callable[[Call], float]) -> Iterator[tuple[Call, float]]:
    """Each timed call's seconds. Calls that overlap split their busy time by what each was expected to take.

    A key with a minor part in an overlap is left out: its share would say more of the others than of it.
    """
    for burst, busy_seconds in _bursts(calls):
        expected = [expected_seconds(call) for call in burst]
        total = sum(expected)
        by_key: dict[tuple, float] = {}
        for call, seconds in zip(burst, expected, strict=True):
            by_key[call.key] = by_key.get(call.key, 0) + seconds
        for call, seconds in zip(burst, expected, strict=True):
            if by_key[call.key] >= MINOR_SHARE * max(by_key.values()):
                yield call, busy_seconds * seconds / total


def _bursts(calls: list[Call]) -> Iterator[tuple[list[Call], float]]:
    timed = sorted(
        (
            (call.start, call.finish, call)
            for call in calls
            if call.start is not None and call.finish is not None
        ),
        key=lambda entry: entry[0],
    )
    burst: list[Call] = []
    opened = closed = 0.0
    for start, finish, call in timed:
        if burst and start >= closed:
            yield burst, closed - opened
            burst = []
        if not burst:
            opened = closed = start
        burst.append(call)
        closed = max(closed, finish, start + 1e-7)
    if burst:
        yield burst, closed - opened
