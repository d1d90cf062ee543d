"""Finds this host's address as Gloo does, and opens connections that only the job's ranks can make."""

import hmac
import os
import socket
import struct
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial

import psutil

from dynamiccl.debug import log_error
from dynamiccl.transport.loop import Loop

CONNECT_SECONDS = 5.0
MOST_PENDING = 64
CLOSED = "closed the connection"
MISMATCH = "made a different collective call: its kind, size or type does not match"
CONTROL, LINK = b"c", b"l"
"""What a connection is for."""
_HELLO = struct.Struct("!32sc32s")


class PeerError(RuntimeError):
    """Peers, by their rank in the group, failed or kept us waiting."""

    def __init__(self, peers: Collection[int], problem: str) -> None:
        super().__init__(peers, problem)
        self.peers, self.problem = sorted(peers), problem


def random_name() -> str:
    return os.urandom(16).hex()


def gloo_interface() -> str:
    """The interface of a Gloo group that is made now, or '' for the host name's. Gloo skips one letter."""
    names = os.environ.get("GLOO_SOCKET_IFNAME", "")
    return names.split(",")[0] if len(names) > 1 else ""


def listen(interface: str) -> socket.socket:
    """On this interface, or else the host name's address, or else loopback."""
    if interface:
        entries, families = psutil.net_if_addrs().get(interface, []), (socket.AF_INET, socket.AF_INET6)
        hosts = [entry.address for entry in entries if entry.family in families]
    else:
        hosts = [socket.gethostname(), "127.0.0.1"]
    failure = OSError(f"the interface {interface} has no address")
    for host in hosts:
        try:
            candidates = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
        except OSError as error:
            log_error(error)
            candidates, failure = [], error
        for family, *_, address in candidates:
            try:
                return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
            except OSError as error:
                log_error(error)
                failure = error
    raise failure


def _listen_locally() -> socket.socket:
    """An abstract name leaves no file, and is seen only within this network namespace."""
    with ExitStack() as on_error:
        listener = on_error.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(f"\0dynamiccl-{random_name()}")
        listener.listen(socket.SOMAXCONN)
        on_error.pop_all()
    return listener


def connect(address: Sequence | str, token: str, purpose: bytes, name: str) -> socket.socket:
    """`address` is a host and port, or the name of a Unix socket. `name` is the caller's."""
    with ExitStack() as on_error:
        if isinstance(address, str):
            connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(CONNECT_SECONDS)
            connection.connect(address)
        else:
            host, port = address[0], address[1]
            connection = on_error.enter_context(socket.create_connection((host, port), CONNECT_SECONDS))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(_HELLO.pack(token.encode(), purpose, name.encode()), socket.MSG_NOSIGNAL)
        on_error.pop_all()
    return connection


class Listener:
    """Is open only while somebody needs it, and lets in the connections that bring the token.

    A connection that says nothing cannot hold up the others.
    """

    def __init__(self, loop: Loop, interface: str, world_size: int) -> None:
        self.token = random_name()
        self.handlers: dict[bytes, Callable[[socket.socket, str], None]] = {}
        """For each purpose, what takes over a connection, given the caller's name."""
        self._loop, self._interface, self._most_pending = loop, interface, MOST_PENDING + world_size
        self._lock = threading.RLock()
        self._users: set[object] = set()
        self._listeners: dict[bool, socket.socket] = {}
        self._pending: dict[socket.socket, bytes] = {}

    def open(self, user: object, local: bool = False) -> Sequence | str:
        """Returns the address for `connect`. A local one serves only this host."""
        with self._lock:
            self._users.add(user)
            if local not in self._listeners:
                listener = self._listeners[local] = _listen_locally() if local else listen(self._interface)
                listener.setblocking(False)
                self._loop.watch(listener, partial(self._accept, listener))
            address = self._listeners[local].getsockname()
        return address.decode() if local else address

    def release(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self.close()

    def close(self) -> None:
        with self._lock:
            for each in self.sockets():
                self._loop.unwatch(each)
                each.close()
            self._listeners, self._pending = {}, {}

    def sockets(self) -> list[socket.socket]:
        return [*self._listeners.values(), *self._pending]

    def _accept(self, listener: socket.socket) -> None:
        with self._lock:
            if listener not in self._listeners.values():
                return
            try:
                connection = listener.accept()[0]
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # out of descriptors: the callers must not be left waiting
                self.close()
                raise
            connection.setblocking(False)
            self._pending[connection] = b""
            self._loop.watch(connection, partial(self._read_hello, connection))
            # Or they could use up the job's descriptors. A rank says hello at once, so the oldest goes.
            if len(self._pending) > self._most_pending:
                self._remove(next(iter(self._pending))).close()

    def _remove(self, connection: socket.socket) -> socket.socket:
        del self._pending[connection]
        self._loop.unwatch(connection)
        return connection

    def _read_hello(self, connection: socket.socket) -> None:
        with self._lock:
            if (hello := self._pending.get(connection)) is None:
                return
            try:
                more = connection.recv(_HELLO.size - len(hello))
            except BlockingIOError:
                return
            except OSError as error:
                log_error(error)
                more = b""
            self._pending[connection] = hello = hello + more
            if more and len(hello) < _HELLO.size:
                return
            self._remove(connection)
        token, purpose, name = _HELLO.unpack(hello) if more else (b"", b"", b"")
        with ExitStack() as unless_taken:
            unless_taken.enter_context(connection)
            if hmac.compare_digest(token, self.token.encode()):
                if connection.family != socket.AF_UNIX:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.handlers[purpose](connection, name.decode())
                unless_taken.pop_all()
