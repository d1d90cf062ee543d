"""Times calls on the GPU with events that are read later, and puts those times on the host's clock."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, sleep
from typing import Any

import torch

from dynamiccl.control.clocks import DRIFT
from dynamiccl.runtime.nccl import gpu
from dynamiccl.runtime.torch_api import Boxed

SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 1e-4, 1e-3
POLL_SHARE = 1 / 16
"""Of the time waited so far, which bounds the error of an asynchronous call's time."""
# Some of torch's Works never report completion, and a round cannot end while one is being read.
DEADLINE_SECONDS = 5.0
# The time between two events is a float32, which is good to a tenth of a microsecond over this long.
ANCHOR_SECONDS = 1.0


class Mark:
    """A point in the current stream."""

    def __init__(self, device: torch.device) -> None:
        self.recorded = self.not_before = perf_counter()
        """When it was recorded, and the latest time at which the GPU is known not to have reached it."""
        self.event = gpu.record_event(device)

    def reached(self) -> bool:
        now = perf_counter()
        if not (reached := self.event.query()):
            self.not_before = now
        return reached


@dataclass(slots=True)
class Timing:
    """A synchronous call runs on the current stream, between two marks. Any other has a Work.

    torch can time a Work, but only for all of a group's calls, and that can stop them from overlapping.
    """

    device: torch.device
    before: Mark
    after: Mark | None = None
    work: Boxed = None


class Reader:
    """Reads one group's timings, in order. It polls, and so adds nothing for the GPU to wait on."""

    def __init__(self, cancelled: Callable[[], Any]) -> None:
        self._cancelled = cancelled
        self._anchor: tuple[Mark, torch.device] | None = None
        self._anchor_time = self._stream_free = -math.inf

    def read(self, timing: Timing) -> tuple[float, float, float] | None:
        """Waits for the call to end. Returns its arrival, start and finish, or None if those are unknown."""
        gpu.prepare_reader(timing.device)
        if timing.after:
            if self._poll(timing, timing.after.reached) is None:
                return None
            self._place(timing.after, timing.device)
            start = self._place(timing.before, timing.device)
            return start, start, start + _seconds(timing.before, timing.after)
        try:
            seen = self._poll(timing, lambda: gpu.is_completed(timing.work))
        finally:
            timing.work = None
        if seen is None or not timing.before.reached():
            return None
        running, ended = seen
        arrival = self._place(timing.before, timing.device)
        start, self._stream_free = max(arrival, self._stream_free), ended
        # It ended between two looks, and is timed only if those are close beside its length.
        finish = (running + ended) / 2
        return (arrival, start, finish) if ended - running < (finish - start) / 2 else None

    def _poll(self, timing: Timing, done: Callable[[], bool]) -> tuple[float, float] | None:
        """The last time at which it was not done, and the first at which it was."""
        began, pending = perf_counter(), -math.inf
        while not self._cancelled():
            now = perf_counter()
            timing.before.reached()  # each look tightens the bound on its time
            if done():
                return pending, perf_counter()
            if now - timing.before.recorded > DEADLINE_SECONDS:
                break
            pending = now
            sleep(min(max(SHORTEST_POLL_SECONDS, POLL_SHARE * (now - began)), LONGEST_POLL_SECONDS))
        return None

    def _place(self, mark: Mark, device: torch.device) -> float:
        """When the GPU reached the mark. Each mark bounds the clocks' offset, and the tightest bound wins."""
        if self._anchor is None or self._anchor[1] != device:
            self._anchor, self._anchor_time = (mark, device), mark.not_before
        seconds = _seconds(self._anchor[0], mark)
        if seconds > ANCHOR_SECONDS:
            self._anchor, self._anchor_time = (mark, device), self._anchor_time + seconds * (1 - DRIFT)
            seconds = 0.0
        self._anchor_time = max(self._anchor_time, mark.not_before - seconds)
        return self._anchor_time + seconds


def _seconds(first: Mark, second: Mark) -> float:
    return first.event.elapsed_time(second.event) / 1000
