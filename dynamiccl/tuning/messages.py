"""What goes into the tuner each round, and what comes out.

A job's calls fall into epochs. An epoch opens with a *window*, whose calls are timed and may explore.
The round runs in the background once the window's calls end, while the epoch's *tail* goes on, untimed,
on the best arms. The next epoch starts at a call that every rank can tell by counting.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from dynamiccl.plans import STOCK

Key = tuple[str, int]
"""A collective and a size class. Each has its own controller."""

SMALLEST_CLASS = 1024


def size_class(nbytes: int) -> int:
    """The power of two that a message rounds up to. Below 1 KiB, size makes no difference."""
    return SMALLEST_CLASS if nbytes <= SMALLEST_CLASS else 1 << (nbytes - 1).bit_length()


class Call(NamedTuple):
    collective: str
    nbytes: int
    """The whole message: an all-gather's output, a reduce-scatter's input."""
    start: float | None = None
    finish: float | None = None
    """The last start and the last finish over all ranks, on one clock. None if the call was not timed."""

    @property
    def key(self) -> Key:
        return self.collective, size_class(self.nbytes)


@dataclass(frozen=True)
class Report:
    time: float
    window: list[Call]
    """The window that just ended, run as the latest decision said."""
    tail: list[Call] = field(default_factory=list)
    """The tail before that window, run as the decision before it said."""
    waits: tuple[float, ...] = ()
    round_seconds: float = 0.0
    """What one round costs."""
    deterministic: bool = False
    """Some rank asked torch for deterministic algorithms."""
    halted: str | None = None
    """Why an operator wants stock for now."""
    overrun: list[Call] = field(default_factory=list)
    """The calls between that tail and the window, which ran on stock because no decision had come."""


class Span(NamedTuple):
    """A run of calls that ends on reaching either limit."""

    calls: int
    nbytes: int


@dataclass(frozen=True)
class Decision:
    """One epoch. A call whose key is not listed runs `default`, and ends the span that it is in."""

    window: Span
    tail: Span = Span(0, 0)  # noqa: RUF009
    arms: dict[Key, str] = field(default_factory=dict)
    """For the window."""
    best: dict[Key, str] = field(default_factory=dict)
    """For the tail."""
    default: str = STOCK
