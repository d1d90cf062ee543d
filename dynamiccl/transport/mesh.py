"""A process's links to its peers: one for each, made when a probe or a plan first needs it."""

import select
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack

from dynamiccl.debug import ignored, log_error
from dynamiccl.transport import sockets
from dynamiccl.transport.links import LARGEST_CHUNK_NBYTES, Link, SocketLink, Traffic
from dynamiccl.transport.memory import MemoryLink, Outbox, offered_slots

_ACCEPTED = b"\1"


class Mesh:
    """A group's ranks all `listen`, then all `connect`, then all `release`.

    Of two processes, the one with the higher name calls the other. So groups that connect at the same time
    still make one link.
    """

    def __init__(self, name: str, listener: sockets.Listener, traffic: Traffic) -> None:
        self._name, self._listener, self._traffic = name, listener, traffic
        self.links: dict[str, Link] = {}
        self._outboxes: dict[str, Outbox] = {}
        """For the peers on this host that have no link yet."""
        self._users: set[object] = set()
        self._lock, self._connecting = threading.RLock(), threading.Lock()

    def listen(self, user: object, peers: Sequence[str], local: Sequence[str]) -> dict:
        """`local` are the peers on this host. Returns what the others need to connect."""
        with self._lock:
            self._users.add(user)
            self._drop_closed(keep=peers)
            entry: dict = {"name": self._name, "token": self._listener.token}
            callers = {peer for peer in peers if peer > self._name and peer not in self.links}
            if callers:
                entry["address"] = self._listener.open(user)
            with ignored(OSError):  # TCP will do
                if new := [peer for peer in local if peer not in self.links and peer not in self._outboxes]:
                    self._outboxes |= dict.fromkeys(new, Outbox(len(new)))
                if callers.intersection(local):
                    entry["local"] = self._listener.open(user, local=True)
            return entry

    def connect(self, entries: Sequence[dict]) -> int:
        """Returns the largest chunk that the links which this process calls can all carry."""
        called = [entry for entry in entries if entry["name"] < self._name]
        with self._connecting:
            for entry in called:
                if (peer := entry["name"]) not in self.links and "local" in entry and peer in self._outboxes:
                    with ignored(OSError):
                        self._call(entry, entry["local"])
                if peer not in self.links:
                    self._call(entry, entry["address"])
        return min((self.links[each["name"]].chunk_nbytes for each in called), default=LARGEST_CHUNK_NBYTES)

    def accept(self, connection: socket.socket, peer: str) -> None:
        """The link is in `links` before the caller hears that it is made."""
        with self._lock:
            if connection.family != socket.AF_UNIX:
                self.links[peer] = SocketLink(connection, self._traffic)
                connection.send(_ACCEPTED, socket.MSG_NOSIGNAL)
                return
            connection.settimeout(sockets.CONNECT_SECONDS)
            try:
                outbox = self._outboxes[peer]
                self.links[peer] = MemoryLink(connection, self._traffic, outbox, offered_slots(connection))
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

    def _call(self, entry: dict, address: Sequence | str) -> None:
        link: Link
        with ExitStack() as on_error:
            connection = sockets.connect(address, entry["token"], sockets.LINK, self._name)
            on_error.enter_context(connection)
            if isinstance(address, str):
                (outbox := self._outboxes[entry["name"]]).offer(connection)
                link = MemoryLink(connection, self._traffic, outbox, offered_slots(connection))
            elif connection.recv(1) == _ACCEPTED:
                link = SocketLink(connection, self._traffic)
            else:
                raise ConnectionError("the peer did not accept the connection")
            on_error.pop_all()
        with self._lock:
            self.links[entry["name"]] = link

    def _drop_closed(self, keep: Sequence[str]) -> None:
        """A peer that has destroyed all its groups comes back under a new name."""
        poller = select.poll()
        peers = {link.descriptor: peer for peer, link in self.links.items() if peer not in keep}
        for descriptor in peers:
            poller.register(descriptor, select.POLLRDHUP)
        for descriptor, _ in poller.poll(0):
            del self.links[peers[descriptor]]  # it closes once no group holds it
