"""Counts a group's calls into intervals. Every rank makes the same calls, so all count alike.

An interval opens with *timed* calls, which may explore. When they have ended a round runs in the background,
while the *untimed* calls go on, on the best arms. The round's decision is for the next interval.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dynamiccl.plans import STOCK
from dynamiccl.plans.plan import ROOTED

Key = tuple[str, int]
"""A collective and a size class. Each has its own controller."""
Counted = tuple[str, int, str]
"""A call's collective, the bytes of its whole message, and its arm."""

SMALLEST_CLASS = 1024
# The end of a rooted call does not show that every rank has made it, so the first timed call is a later one.
UNTIMED_ROOTED_CALLS = 8


def size_class(nbytes: int) -> int:
    """The power of two that a message rounds up to. Below 1 KiB, size makes no difference."""
    return SMALLEST_CLASS if nbytes <= SMALLEST_CLASS else 1 << (nbytes - 1).bit_length()


class Span(NamedTuple):
    """A run of calls that ends on reaching either limit."""

    calls: int
    nbytes: int


class Decision(NamedTuple):
    """One interval. A call whose key is not listed runs `default`, is timed, and ends its span."""

    timed: Span
    untimed: Span
    arms: dict[Key, str]
    best: dict[Key, str]
    """`arms` are for the timed calls, and these for the untimed."""
    default: str = STOCK

    @property
    def mixes_stock(self) -> bool:
        """Whether a size goes from a plan to stock or back. Gloo's calls do not queue behind ours."""
        return any((arm == STOCK) != (self.best[key] == STOCK) for key, arm in self.arms.items())


@dataclass(slots=True)
class Sample:
    """One timed call. Its moments stay None if its time says nothing of its arm."""

    collective: str
    nbytes: int
    arm: str
    arrival: float | None = None
    start: float | None = None
    """`arrival` is when the job made the call, and this when it stopped waiting behind our earlier ones."""
    finish: float | None = None

    @property
    def key(self) -> Key:
        return self.collective, size_class(self.nbytes)


@dataclass(slots=True)
class Batch:
    """The calls that one round covers: the untimed ones since the last round, then the timed ones."""

    calls: list[Counted] = field(default_factory=list)
    timed: list[Sample] = field(default_factory=list)
    running: int = 0
    closed: bool = False
    depth: int = 0
    """The most of the group's calls that were seen under way at once."""
    paused: bool = False
    """No untimed calls follow, so none runs during the round, unless it overruns."""
    digest: int = 0
    """Of the group's calls up to its last."""


class Intervals:
    def __init__(self) -> None:
        self.batch = Batch()
        self.started = False
        """A decision has come."""
        self._next: tuple[Decision, Any] | None = None
        self._rooted_calls = UNTIMED_ROOTED_CALLS
        self._begin(Decision(Span(1, 1), Span(0, 0), {}, {}), None)

    def _begin(self, decision: Decision, setup: Any) -> None:
        self.setup = setup
        """What the backend needs to run this interval's arms."""
        self._decision: Decision | None = decision
        self.overrun = 0
        """How many calls have gone to stock since the interval ended, because no decision had come."""
        self.allowed: float = 0
        """How many may. The next interval starts after exactly that many, on every rank."""
        self.fast_path = False
        """The calls are untimed, and every arm is stock."""
        self.isolating = decision.mixes_stock
        """The next call is the first of a look that must not share the links with earlier calls."""
        self._timing, self._arms = True, decision.arms
        self._calls_left, self._nbytes_left = decision.timed

    def deliver(self, decision: Decision, setup: Any = None) -> None:
        self._next, self.started = (decision, setup), True

    def end_overrun(self) -> None:
        """No more decisions will come, so calls past the last need not be counted."""
        if self._next is None:
            self.allowed = 0

    def ready(self) -> bool:
        """Whether the next call's arm is known."""
        if self._decision is None and self._next is not None and self.overrun >= self.allowed:
            self._begin(*self._next)
            self._next = None
        return self._decision is not None or self.overrun < self.allowed

    @property
    def spent(self) -> bool:
        """Whether every decision that has come is used up."""
        return self._decision is None and self._next is None

    def lists(self, collective: str, nbytes: int) -> bool:
        return (collective, size_class(nbytes)) in self._arms

    def place(self, collective: str, nbytes: int) -> tuple[str, Batch, Sample | None]:
        """The next call's arm, the batch whose round must wait for it, and its sample if it is timed."""
        decision, batch, self.isolating = self._decision, self.batch, False
        if decision is None or (self._rooted_calls and collective in ROOTED):
            self.overrun += decision is None
            self._rooted_calls -= decision is not None
            batch.calls.append((collective, nbytes, STOCK))
            return STOCK, batch, None
        listed = self._arms.get((collective, size_class(nbytes)))
        batch.calls.append((collective, nbytes, arm := listed or decision.default))
        self._calls_left, self._nbytes_left = self._calls_left - 1, self._nbytes_left - nbytes
        ended = not listed or self._calls_left <= 0 or self._nbytes_left <= 0
        if ended and not self._timing:
            self._decision, self.fast_path = None, False
        if listed and not self._timing:
            return arm, batch, None

        batch.timed.append(sample := Sample(collective, nbytes, arm))
        if ended and self._timing:
            batch.closed, batch.paused, self._rooted_calls = True, not (listed and decision.untimed.calls), 0
            self.batch, self._timing, self._arms = Batch(), False, decision.best
            self._calls_left, self._nbytes_left = decision.untimed
            self._decision = None if batch.paused else decision
            self.fast_path = not batch.paused and {decision.default, *self._arms.values()} == {STOCK}
        return arm, batch, sample
