"""What a probe measures, and the bandwidth tests that it has run."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Pair = tuple[int, int]


class Flow(NamedTuple):
    """Bytes per second each way between a pair, while both ways were busy."""

    there: float
    back: float
    core_limited: bool = False
    """An end could not keep up with the links."""

    @property
    def rate(self) -> float:
        """Acknowledgements queue behind the other direction's data, so only the faster way is full."""
        return max(self.there, self.back)


Measure = Callable[[list[Pair]], list[Flow]]
"""Runs a flow between each pair, all at once."""
Test = tuple[list[Pair], list[Flow]]


class Meter(Protocol):
    def latencies(self, pairs: list[Pair]) -> list[float]:
        """One way, between each pair of hosts."""

    def flows(self, pairs: list[Pair], one_way: bool = False) -> list[list[Flow]]:
        """Runs a flow between each pair of hosts, all at once. Returns their rates at one or more times."""


class Readings:
    """Tests as arrays, with an entry for each direction of each flow."""

    def __init__(self, tests: Sequence[Test]) -> None:
        rows = [
            (source, sink, number, rate, flow.core_limited)
            for number, (pairs, flows) in enumerate(tests)
            for (a, b), flow in zip(pairs, flows, strict=True)
            for source, sink, rate in ((a, b, flow.there), (b, a, flow.back))
        ]
        self.sources, self.sinks, self.tests, self.rates, self.limited = map(
            np.array, zip(*rows, strict=True)
        )
        self.count = len(tests)

    def loads(self, labels: NDArray, only: NDArray | int = 1) -> NDArray:
        """loads[direction, label, test]: what left the ends with each label, and what came to them."""
        rates, size = self.rates * (labels[self.sources] != labels[self.sinks]) * only, labels.max() + 1
        cells = labels[self.sources] * self.count + self.tests, labels[self.sinks] * self.count + self.tests
        return np.array([np.bincount(each, rates, size * self.count) for each in cells]).reshape(2, size, -1)


def round_robin(members: Sequence[int]) -> Iterator[list[Pair]]:
    """Every pair once, in tests where no member is used twice."""
    seats: list[int | None] = [*members, None] if len(members) % 2 else [*members]
    for _ in range(len(seats) - 1):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        yield [(min(a, b), max(a, b)) for a, b in facing if a is not None and b is not None]
        seats.insert(1, seats.pop())
