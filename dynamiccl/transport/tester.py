"""Makes the connections of a probe, which last for one measurement."""

import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from dynamiccl.transport import sockets, tcp
from dynamiccl.transport.bandwidth import POLL_SECONDS, FlowTest

# A handshake can wait for a core, or for the peer's address to be resolved.
HANDSHAKES = 2


def latencies(entries: Sequence[dict], retry_seconds: float) -> list[float]:
    """To each of these peers, as the kernel timed the handshakes."""
    tries = []
    for _ in range(HANDSHAKES):
        with ExitStack() as closer:
            made = sockets.dial([entry["addresses"][0] for entry in entries], retry_seconds)
            tries.append([tcp.latency_seconds(closer.enter_context(connection)) for connection in made])
    return [min(filter(None, each), default=0.0) for each in zip(*tries, strict=True)]


class Tester:
    """Of two processes, the one with the higher name calls the other."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._accepted: dict[tuple[str, int], socket.socket] = {}
        self._changed = threading.Condition()

    def accept(self, connection: socket.socket, peer: str, number: int) -> None:
        with self._changed:
            self._accepted[peer, number] = connection
            self._changed.notify_all()

    def connect(
        self,
        peers: Sequence[tuple[dict, Sequence[int], bool]],
        window_nbytes: int | None,
        retry_seconds: float,
        interrupted: Callable[[], bool],
        closer: ExitStack,
    ) -> list[FlowTest]:
        """Given each peer's entry, the numbers of its connections, and whether to send to it."""
        calls = [
            (entry, number) for entry, numbers, _ in peers for number in numbers if entry["name"] < self._name
        ]
        made = iter(sockets.call(calls, sockets.TEST, self._name, retry_seconds, closer))
        flows = []
        for entry, numbers, sends in peers:
            connections = []
            for number in numbers:
                called = entry["name"] < self._name
                connection = next(made) if called else self._wait_for(entry["name"], number, interrupted)
                closer.callback(tcp.reset, connection)
                connection.setblocking(False)
                tcp.choose_congestion_control(connection)
                tcp.open_receive_window(connection)
                if window_nbytes:
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, window_nbytes)
                connections.append(connection)
            flows.append(FlowTest(connections, sends))
        return flows

    def close(self) -> None:
        with self._changed:
            while self._accepted:
                self._accepted.popitem()[1].close()

    def _wait_for(self, peer: str, number: int, interrupted: Callable[[], bool]) -> socket.socket:
        """A peer that cannot call says so itself, and that ends the round."""
        with self._changed:
            while not self._changed.wait_for(lambda: (peer, number) in self._accepted, POLL_SECONDS):
                if interrupted():
                    raise InterruptedError("the round has ended")
            return self._accepted.pop((peer, number))
