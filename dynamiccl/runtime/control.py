"""The channel for agreement: JSON lines between a group's first rank and each of the others."""

import json
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dynamiccl.runtime.sockets import PeerError

ROLL_CALL_SECONDS = 0.2
CLOSED = "closed the connection"


class Control:
    """Waiting has no limit of its own: a round may take as long as it likes until a call needs its result."""

    def __init__(self, rank: int, connections: dict[int, socket.socket]) -> None:
        self.rank, self._connections = rank, connections
        for connection in connections.values():
            connection.settimeout(None)
        self.awaited: set[int] = set()
        self._partial = dict.fromkeys(connections, b"")
        self._inbox: dict[int, deque[Any]] = {peer: deque() for peer in connections}
        self._gone: set[int] = set()
        self._reading = threading.RLock()
        self._alarm = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._alarm_lock = threading.RLock()
        self._away = False

    @property
    def peers(self) -> list[int]:
        return list(self._connections)

    def send(self, peers: Iterable[int], message: Any) -> None:
        """A peer that has gone is noticed when it is next awaited."""
        line = json.dumps(message).encode() + b"\n"
        for peer in peers:
            with suppress(OSError):
                self._connections[peer].sendall(line, socket.MSG_NOSIGNAL)

    def receive(self, peers: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """One message from each peer, as it comes."""
        self.awaited = set(peers)
        while self.awaited:
            with self._reading:
                arrived = [peer for peer in self.awaited if self._inbox[peer]]
                if failed := [
                    peer for peer in self._connections if self._farewell(peer) and peer not in arrived
                ]:
                    raise PeerError(failed, "failed")
                if not arrived and self.awaited & self._gone:
                    raise PeerError(self.awaited & self._gone, CLOSED)
                if not arrived and not self._read(None):
                    raise PeerError(self.awaited, "did not answer")
            for peer in arrived:
                if "farewell" in self._inbox[peer][0]:
                    raise PeerError([peer], "failed")
                self.awaited.remove(peer)
                yield peer, self._inbox[peer].popleft()

    @contextmanager
    def away(self) -> Iterator[None]:
        """For a part of a round that waits on something other than this channel."""
        self._away = True
        try:
            yield
        finally:
            self._away = False

    def deserters(self) -> list[int]:
        """The peers that have left a round which is `away`, and so cannot notice. For another thread."""
        poller = select.poll()
        peers = {connection.fileno(): peer for peer, connection in self._connections.items()}
        for descriptor in peers.keys() - {-1}:
            poller.register(descriptor, select.POLLRDHUP)
        left = [peers[descriptor] for descriptor, _ in poller.poll(0)]
        return left if self._away else []  # looked at last: once a round is over, a peer may leave

    def inquest(self, suspects: list[int], problem: str) -> tuple[list[int], str]:
        """Tells the others that this rank has failed, and returns whom all of them blame, and for what.

        A rank sees only its neighbours, which may have failed because of a third. The one to blame is
        the one that cannot say farewell.
        """
        self.interrupt()
        with self._reading:
            with suppress(OSError):
                os.eventfd_read(self._alarm)
            self.send(self.peers, {"farewell": [suspects, problem]})
            deadline = time.monotonic() + ROLL_CALL_SECONDS * (1 if self.rank == 0 else 2)
            while (verdict := self._verdict(deadline, suspects, problem)) is None:
                self._read(max(0.0, deadline - time.monotonic()))
            if self.rank == 0:
                self.send(self.peers, {"farewell": verdict, "final": True})
            for connection in self._connections.values():
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
            self.interrupt()
            return verdict

    def interrupt(self) -> None:
        """Makes `receive` raise where it would wait, from now on."""
        with self._alarm_lock, suppress(OSError):
            os.eventfd_write(self._alarm, 1)

    def close(self) -> None:
        self.interrupt()
        with self._reading, self._alarm_lock:
            self.abandon()

    def abandon(self) -> None:
        """Closes this process's descriptors and does no more, as a forked child must."""
        self._gone = set(self._connections)
        for connection in self._connections.values():
            connection.close()
        alarm, self._alarm = self._alarm, 1 << 30  # never a descriptor
        with suppress(OSError):
            os.close(alarm)

    def _farewell(self, peer: int) -> dict | None:
        inbox = self._inbox[peer]
        return inbox[-1] if inbox and "farewell" in inbox[-1] else None

    def _verdict(self, deadline: float, suspects: list[int], problem: str) -> tuple[list[int], str] | None:
        farewells = {peer: self._farewell(peer) for peer in self._connections}
        silent = [peer for peer, farewell in farewells.items() if farewell is None]
        late = time.monotonic() >= deadline
        if self.rank:
            if (farewell := farewells[0]) and ("final" in farewell or late or self._gone):
                return farewell["farewell"][0], farewell["farewell"][1]
            if self._gone:
                return [0], CLOSED
            if not late:
                return None
            # The first rank may have stopped, which made the suspects give up, or may only be busy.
            if problem == CLOSED and 0 not in suspects:
                return [0, *suspects], f"{CLOSED} or did not answer"
            return (sorted({0, *suspects}) if problem.startswith("did not") else suspects), problem
        if dead := sorted(self._gone.intersection(silent)):
            return dead, CLOSED
        if not late and silent:
            return None
        # A rank that is absent from a call is silent too, so the first cause is kept where there is one.
        causes = [(suspects, problem), *(tuple(each["farewell"]) for each in farewells.values() if each)]
        blamed, cause = next((each for each in causes if each[1] not in (CLOSED, "failed")), causes[0])
        return (silent if silent and cause.startswith("did not") else blamed), cause

    def _read(self, seconds: float | None) -> bool:
        """Returns False if it was interrupted."""
        poller = select.poll()
        peers = {
            self._connections[peer].fileno(): peer for peer in self._connections if peer not in self._gone
        }
        for descriptor in *peers, self._alarm:
            poller.register(descriptor, select.POLLIN)
        for descriptor, _ in poller.poll(None if seconds is None else 1000 * seconds):
            if descriptor == self._alarm:
                return False
            peer = peers[descriptor]
            try:
                data = self._connections[peer].recv(1 << 16)
            except OSError:
                data = b""
            if not data:
                self._gone.add(peer)
            *lines, self._partial[peer] = (self._partial[peer] + data).split(b"\n")
            self._inbox[peer].extend(map(json.loads, lines))
        return True
