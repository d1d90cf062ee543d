"""One rank's part in a probe: both ends of each link send as fast as they can, and note what arrives."""

import math
import select
import socket
import time

from dynamiccl.runtime.control import CLOSED
from dynamiccl.runtime.gloo.links import SocketLink
from dynamiccl.runtime.sockets import PeerError

_FILLER = bytes(256 << 10)
END = b"\1"
MOST_READINGS = 48
UNSENT_NBYTES = 128 << 10

Readings = list[tuple[float, int]]
"""Times on this rank's clock, and the bytes that had come by each."""


class _Flow:
    def __init__(self, link: SocketLink, seconds: float) -> None:
        self.link, self._seconds = link, seconds
        self.sending = self.receiving = True
        self.readings: Readings = []
        self._nbytes = 0
        self._stop = math.inf

    def advance(self, event: int, sink: bytearray) -> None:
        connection = self.link.connection
        if self.receiving and event != select.POLLOUT:
            if not (count := connection.recv_into(sink)):
                raise ConnectionError
            self._nbytes += count
            self.readings.append((now := time.perf_counter(), self._nbytes))
            self.receiving = sink[count - 1] != END[0]
            # From the peer's first bytes, because it may have started late.
            self._stop = min(self._stop, now + self._seconds)
        if self.sending and event != select.POLLIN:
            over = time.perf_counter() > self._stop
            connection.send(END if over else _FILLER, socket.MSG_NOSIGNAL)
            self.sending = not over


def flood(links: list[SocketLink], seconds: float, timeout_seconds: float) -> list[Readings]:
    flows = {link.descriptor: _Flow(link, seconds) for link in links}
    poller, sink = select.poll(), bytearray(2 << 20)
    for link in links:
        link.wake_at(1)
        # Or a slow link would take long to drain what the kernel had accepted.
        link.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_NBYTES)
        poller.register(link.descriptor, select.POLLIN | select.POLLOUT)
    while busy := [flow.link.peer for flow in flows.values() if flow.sending or flow.receiving]:
        if not (events := poller.poll(min(1000 * timeout_seconds, 2**31 - 1))):
            raise PeerError(busy, f"did not answer a probe within {timeout_seconds:g} s: timed out")
        for descriptor, event in events:
            flow = flows[descriptor]
            try:
                flow.advance(event, sink)
            except BlockingIOError:
                pass
            except OSError:
                raise PeerError([flow.link.peer], CLOSED) from None
            if mask := flow.sending * select.POLLOUT | flow.receiving * select.POLLIN:
                poller.modify(descriptor, mask)
            else:
                poller.unregister(descriptor)
    for link in links:
        link.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 0)
    return [_thinned(flow.readings) for flow in flows.values()]


def _thinned(readings: Readings) -> Readings:
    return [*readings[: -1 : 1 + len(readings) // MOST_READINGS], readings[-1]]
