"""Times calls on the GPU with events that are read later, and puts those times on the host's clock."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, sleep
from typing import Any

import torch

from dynamiccl.runtime.clocks import DRIFT
from dynamiccl.runtime.nccl import gpu
from dynamiccl.runtime.torch_api import Boxed

SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 1e-4, 4e-3
# The time between two events is a float32, which is good to a tenth of a microsecond over this long.
ANCHOR_SECONDS = 1.0


class Mark:
    """A point in the current stream."""

    def __init__(self, device: torch.device) -> None:
        self.not_before = perf_counter()
        """The latest time at which the GPU is known not to have reached it."""
        self.event = gpu.record_event(device)

    def reached(self) -> bool:
        now = perf_counter()
        if not (reached := self.event.query()):
            self.not_before = now
        return reached


@dataclass(slots=True)
class Timing:
    """A synchronous call runs on the current stream, between two marks. Any other has a Work."""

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
        """Waits for the call to end. Returns its arrival, start and finish, or None if cancelled."""
        gpu.prepare_reader(timing.device)
        if not self._poll(timing.before.reached):
            return None
        if timing.after:
            if not self._poll(timing.after.reached):
                return None
            self._place(timing.after, timing.device)
            start = self._place(timing.before, timing.device)
            return start, start, start + _seconds(timing.before, timing.after)
        if not self._poll(lambda: gpu.work_seconds(timing.work) is not None):
            return None
        arrival = self._place(timing.before, timing.device)
        # Behind an untimed call this is early, but the finish is too, and the last rank's duration stands.
        start = max(arrival, self._stream_free)
        self._stream_free = start + (gpu.work_seconds(timing.work) or 0.0)
        return arrival, start, self._stream_free

    def _poll(self, done: Callable[[], bool]) -> bool:
        seconds = SHORTEST_POLL_SECONDS
        while not self._cancelled():
            if done():
                return True
            sleep(seconds)
            seconds = min(1.5 * seconds, LONGEST_POLL_SECONDS)
        return False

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
