"""A process's links to its peers, each made when a plan first needs it."""

import select
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count, takewhile

from dynamiccl.debug import ignored, log_error
from dynamiccl.transport import sockets
from dynamiccl.transport.links import LARGEST_CHUNK_NBYTES, Link, SocketLink, Traffic
from dynamiccl.transport.memory import MemoryLink, Outbox, offered_slots

_ACCEPTED = b"\1"


class Mesh:
    """A group's ranks all `listen`, then all `connect`, then all `release`.

    Of two processes, the one with the higher name calls the other. So groups that connect at the same time
    still share their links. A peer's links are numbered, and take the interfaces in turn.
    """

    def __init__(self, name: str, listener: sockets.Listener, traffic: Traffic) -> None:
        self._name, self._listener, self._traffic = name, listener, traffic
        self.links: dict[tuple[str, int], Link] = {}
        self._outboxes: dict[str, Outbox] = {}
        """For the peers on this host that have no link yet."""
        self._users: set[object] = set()
        self._lock, self._connecting = threading.RLock(), threading.Lock()

    def links_to(self, peer: str) -> list[Link]:
        keys = takewhile(self.links.__contains__, ((peer, number) for number in count()))
        return [self.links[key] for key in keys]

    def listen(self, user: object, peers: Sequence[str], local: Sequence[str], remote: bool) -> dict:
        """`local` are the peers on this host that want links. Returns what the others need to connect."""
        with self._lock:
            self._users.add(user)
            self._drop_closed(keep=peers)
            interfaces = range(len(self._listener.interfaces) if remote else 1)
            entry: dict = {"name": self._name, "token": self._listener.token}
            entry["addresses"] = [self._listener.open(user, interface) for interface in interfaces]
            with ignored(OSError):  # TCP will do
                if new := [
                    peer for peer in local if (peer, 0) not in self.links and peer not in self._outboxes
                ]:
                    self._outboxes |= dict.fromkeys(new, Outbox(len(new)))
                if any(peer > self._name and (peer, 0) not in self.links for peer in local):
                    entry["local"] = self._listener.open(user, None)
            return entry

    def connect(self, wanted: Sequence[tuple[dict, int]], retry_seconds: float) -> int:
        """Given each peer's entry and count of links, returns the largest chunk that all of them carry."""
        with self._connecting:
            for entry, _ in wanted:
                if (
                    (peer := entry["name"], 0) not in self.links
                    and "local" in entry
                    and peer in self._outboxes
                ):
                    with ignored(OSError):
                        self._call_locally(entry)
            calls = [(entry, number) for entry, links in wanted for number in range(links)]
            self._call(
                [call for call in calls if (call[0]["name"], call[1]) not in self.links], retry_seconds
            )
        firsts = (self.links[entry["name"], 0] for entry, _ in wanted)
        return min((link.chunk_nbytes for link in firsts), default=LARGEST_CHUNK_NBYTES)

    def accept(self, connection: socket.socket, peer: str, number: int) -> None:
        """The link is in `links` before the caller hears that it is made."""
        with self._lock:
            if connection.family != socket.AF_UNIX:
                self.links[peer, number] = SocketLink(connection, self._traffic)
                connection.send(_ACCEPTED, socket.MSG_NOSIGNAL)
                return
            connection.settimeout(sockets.CONNECT_SECONDS)
            try:
                outbox = self._outboxes[peer]
                self.links[peer, 0] = MemoryLink(connection, self._traffic, outbox, offered_slots(connection))
                outbox.offer(connection)
            except (KeyError, OSError) as error:
                log_error(error)
                connection.close()  # the caller tries TCP next

    def release(self, user: object) -> None:
        with self._lock:
            self._listener.release(user)
            self._users.discard(user)
            if not self._users:
                self._outboxes = {}

    def close(self) -> None:
        with self._lock:
            links, self.links, self._outboxes = self.links, {}, {}
        for link in links.values():
            link.close()

    def _call_locally(self, entry: dict) -> None:
        with ExitStack() as on_error:
            connection = sockets.connect(entry["local"], entry["token"], sockets.LINK, self._name)
            on_error.enter_context(connection)
            (outbox := self._outboxes[entry["name"]]).offer(connection)
            link = MemoryLink(connection, self._traffic, outbox, offered_slots(connection))
            on_error.pop_all()
        with self._lock:
            self.links[entry["name"], 0] = link

    def _call(self, calls: list[tuple[dict, int]], retry_seconds: float) -> None:
        with ExitStack() as on_error:
            made = sockets.call(calls, sockets.LINK, self._name, retry_seconds, on_error)
            if any(connection.recv(1) != _ACCEPTED for connection in made):
                raise ConnectionError("the peer did not accept the connection")
            on_error.pop_all()
        with self._lock:
            for (entry, number), connection in zip(calls, made, strict=True):
                self.links[entry["name"], number] = SocketLink(connection, self._traffic)

    def _drop_closed(self, keep: Sequence[str]) -> None:
        """A peer that has destroyed all its groups comes back under a new name."""
        poller, kept = select.poll(), set(keep)
        peers = {link.descriptor: key for key, link in self.links.items() if key[0] not in kept}
        for descriptor in peers:
            poller.register(descriptor, select.POLLRDHUP)
        for descriptor, _ in poller.poll(0):
            del self.links[peers[descriptor]]  # it closes once no group holds it
