"""Counts a group's calls into windows and tails. Every rank makes the same calls, so all count alike."""

from dataclasses import dataclass, field
from typing import Any

from dynamiccl.plans import STOCK
from dynamiccl.tuning.messages import Decision, size_class
from dynamiccl.tuning.tuner import FIRST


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
    samples: list[Sample] = field(default_factory=list)
    running: int = 0
    closed: bool = False
    quiet: bool = False
    """No tail follows, so no call runs during the round."""


class Epochs:
    def __init__(self) -> None:
        self.window = Window()
        self._next: tuple[Decision, Any] | None = None
        self._begin(FIRST, None)

    def _begin(self, decision: Decision, context: Any) -> None:
        self.context = context
        """What the backend needs to run this epoch's arms."""
        self._decision: Decision | None = decision
        self._timing = True
        self.coasting = False
        """In a tail in which every arm is stock."""
        self._arms = decision.arms
        self._calls_left, self._nbytes_left = decision.window

    def deliver(self, decision: Decision, context: Any) -> None:
        self._next = decision, context

    def ready(self) -> bool:
        """Whether the next call's arm is known."""
        if self._decision is None and self._next is not None:
            self._begin(*self._next)
            self._next = None
        return self._decision is not None

    def place(self, collective: str, nbytes: int) -> tuple[str, Window, Sample | None]:
        """The next call's arm, the window whose round must wait for it, and its sample if it is timed."""
        decision, window = self._decision, self.window
        assert decision is not None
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
