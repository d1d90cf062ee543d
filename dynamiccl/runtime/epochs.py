"""Counts a group's calls into windows and tails. Every rank makes the same calls, so all count alike."""

from array import array
from dataclasses import dataclass, field
from typing import Any

from dynamiccl.plans import STOCK
from dynamiccl.tuning.messages import Decision, size_class
from dynamiccl.tuning.tuner import FIRST

# More than an epoch's calls, which is the furthest that one rank can be ahead of another.
KEPT_DIGESTS = 1 << 14


@dataclass(slots=True)
class Sample:
    """One timed call, on this rank's `perf_counter`."""

    collective: str
    nbytes: int
    arrival: float | None = None
    """When the job made the call."""
    start: float | None = None
    """When it stopped waiting behind our earlier calls."""
    finish: float | None = None


@dataclass(slots=True)
class Window:
    """The calls that one round covers."""

    tail: list[tuple[str, int]] = field(default_factory=list)
    """The untimed calls since the last window."""
    overrun: list[tuple[str, int]] = field(default_factory=list)
    """The calls after those, which ran on stock because no decision had come."""
    samples: list[Sample] = field(default_factory=list)
    running: int = 0
    closed: bool = False
    quiet: bool = False
    """No tail follows, so no call runs during the round, unless it overruns."""
    digest: int = 0
    """Of the group's calls up to its last."""


class History:
    """Numbers a group's calls, tuned or not, and keeps a digest after each, for ranks to compare."""

    def __init__(self) -> None:
        self.count = self.digest = 0
        self._digests = array("q", [0])

    def add(self, signature: int) -> None:
        self.count += 1
        self.digest = (self.digest * 0x2545F4914F6CDD1D + signature + 1) % (2**61 - 1)
        if (place := self.count % KEPT_DIGESTS) == len(self._digests):
            self._digests.append(self.digest)
        else:
            self._digests[place] = self.digest

    def undo(self) -> None:
        self.count -= 1
        self.digest = self._digests[self.count % KEPT_DIGESTS]

    def digest_after(self, count: int) -> int | None:
        return self._digests[count % KEPT_DIGESTS] if 0 <= self.count - count < KEPT_DIGESTS - 1 else None


class Epochs:
    def __init__(self) -> None:
        self.window = Window()
        self.started = False
        """A decision has come."""
        self._next: tuple[Decision, Any] | None = None
        self._begin(FIRST, None)

    def _begin(self, decision: Decision, context: Any) -> None:
        self.context = context
        """What the backend needs to run this epoch's arms."""
        self._decision: Decision | None = decision
        self.overrun = 0
        """How many calls have gone to stock since the epoch ended."""
        self.allowed: float = 0
        """How many may. The next epoch starts after exactly that many, on every rank."""
        self._timing = True
        self.coasting = False
        """In a tail in which every arm is stock."""
        self._arms = decision.arms
        self._calls_left, self._nbytes_left = decision.window

    def deliver(self, decision: Decision, context: Any) -> None:
        self._next, self.started = (decision, context), True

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

    def place(self, collective: str, nbytes: int) -> tuple[str, Window, Sample | None]:
        """The next call's arm, the window whose round must wait for it, and its sample if it is timed."""
        decision, window = self._decision, self.window
        if decision is None:
            self.overrun += 1
            window.overrun.append((collective, nbytes))
            return STOCK, window, None
        arm = self._arms.get((collective, size_class(nbytes)))
        self._calls_left -= 1
        self._nbytes_left -= nbytes
        ended = arm is None or self._calls_left <= 0 or self._nbytes_left <= 0
        if not self._timing:
            window.tail.append((collective, nbytes))
            if ended:
                self._decision, self.coasting = None, False
            return arm or decision.default, window, None

        window.samples.append(sample := Sample(collective, nbytes))
        if ended:
            window.closed, window.quiet = True, arm is None or not decision.tail.calls
            self.window, self._timing, self._arms = Window(), False, decision.best
            self._calls_left, self._nbytes_left = decision.tail
            if window.quiet:
                self._decision = None
            else:
                self.coasting = {decision.default, *self._arms.values()} == {STOCK}
        return arm or decision.default, window, sample
