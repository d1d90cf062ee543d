"""One rank's part in a bandwidth test: it sends all that it can, and notes what comes.

The connections are the test's own, so nothing is framed, and what comes is dropped without being copied. The
kernel counts what arrives, so a rank that is slow to read still has true readings.
"""

import math
import select
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from dynamiccl.debug import ignored
from dynamiccl.transport import tcp

BLOCK_NBYTES = 1 << 20
READINGS = 24
POLL_SECONDS = 0.05
# A rank that runs, or waits for a core, for this share of a test is what limits it.
BUSY_SHARE = 0.7


class FlowTest:
    """The traffic with one peer. It lasts `seconds` from the peer's first bytes, which may be late."""

    def __init__(self, connections: Sequence[socket.socket], sends: bool) -> None:
        self.connections, self._sends = connections, sends
        self.stop = math.inf
        self.readings: list[tuple[float, int]] = []
        """Times on this rank's clock, and the bytes that had come by each."""
        self._read_nbytes = 0

    def advance(self, connection: socket.socket, events: int, block: bytearray, seconds: float) -> int:
        """Returns the events that the connection waits for next."""
        with suppress(BlockingIOError):
            if events != select.POLLOUT:
                if not (count := connection.recv_into(block, 0, socket.MSG_TRUNC)):
                    raise ConnectionResetError("the peer closed the connection")
                self._read_nbytes += count
                self.stop = min(self.stop, time.perf_counter() + seconds)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, len(block) // 2)
            if events & select.POLLOUT:
                # One byte tells a peer that sends alone that this end has begun.
                connection.send(block if self._sends else b"\0", socket.MSG_NOSIGNAL)
        return select.POLLIN | select.POLLOUT * self._sends

    def read(self) -> None:
        arrived = sum(map(tcp.arrived_nbytes, self.connections)) or self._read_nbytes
        self.readings.append((time.perf_counter(), arrived))


def run_tests(flows: Sequence[FlowTest], seconds: float, interrupted: Callable[[], bool]) -> bool:
    """Returns whether this rank's core was the limit."""
    block, poller, owners = bytearray(BLOCK_NBYTES), select.poll(), {}
    for flow in flows:
        for connection in flow.connections:
            owners[connection.fileno()] = flow, connection
            poller.register(connection, select.POLLIN | select.POLLOUT)
    began, busy_seconds, due = time.perf_counter(), _busy_seconds(), 0.0
    while (now := time.perf_counter()) < max(flow.stop for flow in flows):
        if interrupted():
            raise InterruptedError("the round has ended")
        for descriptor, events in poller.poll(1000 * min(max(0.0, due - now), POLL_SECONDS)):
            flow, connection = owners[descriptor]
            try:
                poller.modify(descriptor, flow.advance(connection, events, block, seconds))
            except ConnectionError:  # a peer that has finished resets its connections
                poller.unregister(descriptor)
                flow.stop = min(flow.stop, now)
        for flow in flows:
            if not flow.readings or (due <= now < flow.stop < math.inf):
                flow.read()
        due = now + seconds / READINGS if now >= due else due
    return _busy_seconds() - busy_seconds > BUSY_SHARE * (time.perf_counter() - began)


def _busy_seconds() -> float:
    """For which this thread has run or, where the kernel says so, waited to run."""
    waited = 0.0
    with ignored(OSError):
        waited = 1e-9 * int(Path("/proc/thread-self/schedstat").read_bytes().split()[1])
    return time.thread_time() + waited
