"""The connections that carry agreement: JSON lines between coordinators and the members of their groups.

Two processes need one connection, however many groups they are in. Each message names its inbox.
"""

import socket
import threading
from collections.abc import Sequence
from typing import Protocol

from dynamiccl.control.messages import Disconnected, Sendable, decode, encode
from dynamiccl.debug import log_error
from dynamiccl.transport import sockets
from dynamiccl.transport.loop import Loop


class Sender(Protocol):
    def send(self, inbox: int, message: Sendable) -> None:
        """Never waits, and never fails: a peer that has gone is reported to the inboxes."""


class Inbox(Protocol):
    lock: threading.RLock

    def receive(self, sender: Sender, message: Sendable) -> None:
        """Runs under the lock, and must not wait."""


class Connection:
    def __init__(self, router: "Router", loop: Loop, connection: socket.socket) -> None:
        self._router, self._loop, self.socket = router, loop, connection
        self._lock = threading.RLock()
        self._unsent = self._unread = b""
        self.closed = False
        connection.setblocking(False)

    def start(self) -> None:
        self._loop.watch(self.socket, self._serve)

    def send(self, inbox: int, message: Sendable) -> None:
        line = encode(inbox, message)
        with self._lock:
            self._flush(line)
            # TCP takes 0.2 s to notice the loss of a lone packet, but a round trip if another follows it.
            self._flush(b"\n")

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._loop.unwatch(self.socket)
            self.socket.close()

    def _flush(self, more: bytes) -> None:
        if self.closed or not (data := self._unsent + more):
            return
        try:
            rest = data[self.socket.send(data, socket.MSG_NOSIGNAL | socket.MSG_EOR) :]
        except BlockingIOError:
            rest = data
        except OSError as error:  # reading will show it too
            log_error(error)
            rest = b""
        if bool(rest) != bool(self._unsent):
            self._loop.watch(self.socket, self._serve, writing=bool(rest))
        self._unsent = rest

    def _serve(self) -> None:
        with self._lock:
            self._flush(b"")
            try:
                data = self.socket.recv(1 << 20)
            except BlockingIOError:
                return
            except OSError as error:
                log_error(error)
                data = b""
        if not data:
            return self._router.drop(self)
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in filter(None, lines):
            self._router.deliver(self, *decode(line))


class Router:
    """A process's connections. As a sender, it reaches this process's own inboxes."""

    def __init__(self, loop: Loop, name: str) -> None:
        self._loop, self._name = loop, name
        self.inboxes: dict[int, Inbox] = {}
        self.connections: set[Connection] = set()
        self._outgoing: dict[str, Connection] = {}
        self._connecting = threading.Lock()

    def connect(self, name: str, address: Sequence, token: str) -> Connection:
        """The connection to the process of this name, which listens there if none exists yet."""
        with self._connecting:
            if (connection := self._outgoing.get(name)) is None or connection.closed:
                self._outgoing = {peer: each for peer, each in self._outgoing.items() if not each.closed}
                made = sockets.connect(address, token, sockets.CONTROL, self._name)
                connection = self._outgoing[name] = self._add(made)
            return connection

    def accept(self, connection: socket.socket, name: str, number: int) -> None:
        self._add(connection)

    def send(self, inbox: int, message: Sendable) -> None:
        self.deliver(self, inbox, message)

    def deliver(self, sender: Sender, inbox: int, message: Sendable) -> None:
        if receiver := self.inboxes.get(inbox):
            with receiver.lock:
                receiver.receive(sender, message)

    def drop(self, connection: Connection) -> None:
        connection.close()
        self.connections.discard(connection)
        for inbox in list(self.inboxes):
            self.deliver(connection, inbox, Disconnected())

    def close(self) -> None:
        for connection in list(self.connections):
            connection.close()

    def _add(self, made: socket.socket) -> Connection:
        self.connections.add(connection := Connection(self, self._loop, made))
        connection.start()
        return connection
