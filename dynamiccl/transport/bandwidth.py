"""One rank's part in a probe: both ends of each link send as fast as they can, and note what arrives."""

import math
import select
import socket
import time
from collections.abc import Sequence

from dynamiccl.debug import ignored
from dynamiccl.transport.executor import Steps
from dynamiccl.transport.links import LARGEST_CHUNK_NBYTES, SocketLink, Stream

MOST_READINGS = 48
UNSENT_NBYTES = 128 << 10
# A chunk that has begun must be finished, so each is small beside what the link has carried so far.
SMALLEST_CHUNK_NBYTES, CHUNK_SHARE = 16 << 10, 1 / 16
_TCP_NOTSENT_LOWAT = 25  # Linux's number, which conda-forge's Python has no name for

Readings = list[tuple[float, int]]
"""Times on this rank's clock, and the bytes that had come by each."""


class LinkTest:
    """The traffic on one link. An empty chunk ends it."""

    def __init__(self, link: SocketLink, stream: Stream, seconds: float) -> None:
        self.link, self.stream, self._seconds = link, stream, seconds
        self.sending = self.receiving = True
        self._readings: Readings = []
        self._sent_nbytes = self._received_nbytes = 0
        self._chunk_nbytes = SMALLEST_CHUNK_NBYTES
        self._stop = math.inf

    @property
    def readings(self) -> Readings:
        readings = self._readings
        return [*readings[: -1 : 1 + len(readings) // MOST_READINGS], readings[-1]]

    def advance(self, filler: memoryview) -> bool:
        """Returns whether a chunk came or went."""
        link, moved = self.link, False
        if self.receiving:
            before = link.received_nbytes
            chunk = link.receive(self.stream, len(filler), None)
            if (count := link.received_nbytes - before) or chunk is not None:
                self._received_nbytes += count
                self._readings.append((now := time.perf_counter(), self._received_nbytes))
                # From the peer's first bytes, because it may have started late.
                self._stop = min(self._stop, now + self._seconds)
            if chunk is not None:
                self.receiving, moved = len(chunk) > 0, True
        if self.sending and link.can_send and link.send(self.stream, filler[: self._chunk_nbytes]):
            self.sending, moved = self._chunk_nbytes > 0, True
            self._sent_nbytes += self._chunk_nbytes
            wanted = min(max(SMALLEST_CHUNK_NBYTES, int(CHUNK_SHARE * self._sent_nbytes)), len(filler))
            self._chunk_nbytes = wanted if time.perf_counter() < self._stop else 0
        elif self.sending:
            link.queue(self.stream)
        return moved


def bandwidth_test(flows: Sequence[LinkTest]) -> Steps:
    filler = memoryview(bytes(LARGEST_CHUNK_NBYTES))
    try:
        for flow in flows:
            flow.link.wake()
            # Or a slow link would take long to drain what the kernel had accepted.
            flow.link.connection.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, UNSENT_NBYTES)
        while busy := [flow for flow in flows if flow.sending or flow.receiving]:
            if sum(flow.advance(filler) for flow in busy):
                for flow in busy:  # or one that never has to wait would keep the others from being polled
                    flow.link.wake()
            else:
                yield {
                    flow.link: flow.sending * select.POLLOUT | flow.receiving * select.POLLIN for flow in busy
                }
    finally:
        for flow in flows:
            flow.link.forget(flow.stream)
            with ignored(OSError):
                flow.link.connection.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, 0)
