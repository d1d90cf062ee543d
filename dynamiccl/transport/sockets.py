"""Finds this host's address as Gloo does, and opens connections that only the job's ranks can make."""

import errno
import hmac
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial

import psutil

from dynamiccl.debug import log_error
from dynamiccl.transport.loop import Loop

CONNECT_SECONDS = 5.0
# The kernel sends a lost SYN again only after a second. Another attempt is made after this long.
RETRY_SECONDS = 0.25
MOST_PENDING = 256
# The kernel lowers this to its own limit. `socket.SOMAXCONN` is only 128 in some builds of Python.
BACKLOG = 65535
CLOSED = "closed the connection"
MISMATCH = "made a different collective call: its kind, size or type does not match"
CONTROL, LINK, TEST = b"c", b"l", b"t"
"""What a connection is for."""
_HELLO = struct.Struct("!32sc32sI")
"""The token, the purpose, the caller's name, and its number for the connection."""


class PeerError(RuntimeError):
    """Peers, by their rank in the group, failed or kept us waiting."""

    def __init__(self, peers: Collection[int], problem: str) -> None:
        super().__init__(peers, problem)
        self.peers, self.problem = sorted(peers), problem


def random_name() -> str:
    return os.urandom(16).hex()


def gloo_interfaces() -> tuple[str, ...]:
    """Those of a Gloo group that is made now, each once. '' is the host name's. Gloo skips one letter."""
    names = os.environ.get("GLOO_SOCKET_IFNAME", "")
    return tuple(dict.fromkeys(filter(None, names.split(",")))) or ("",) if len(names) > 1 else ("",)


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
                return socket.create_server(address, family=family, backlog=BACKLOG)
            except OSError as error:
                log_error(error)
                failure = error
    raise failure


def _listen_locally() -> socket.socket:
    """An abstract name leaves no file, and is seen only within this network namespace."""
    with ExitStack() as on_error:
        listener = on_error.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(f"\0dynamiccl-{random_name()}")
        listener.listen(BACKLOG)
        on_error.pop_all()
    return listener


def dial(addresses: Sequence[Sequence], retry_seconds: float = RETRY_SECONDS) -> list[socket.socket]:
    """Connects to each host and port, all at once. The connections do not block."""
    made: dict[int, socket.socket] = {}
    attempts: dict[int, tuple[int, socket.socket]] = {}
    poller, began, due = select.poll(), time.monotonic(), 0.0
    try:
        while missing := [number for number in range(len(addresses)) if number not in made]:
            if (elapsed := time.monotonic() - began) > CONNECT_SECONDS:
                raise TimeoutError(f"no answer from {addresses[missing[0]][0]}")
            if elapsed >= due:
                due = 2 * elapsed + retry_seconds
                for number in missing:
                    host, port = addresses[number][:2]
                    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
                    attempt = socket.socket(family)
                    attempts[attempt.fileno()] = number, attempt
                    attempt.setblocking(False)
                    attempt.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    _check(attempt.connect_ex(address))
                    poller.register(attempt, select.POLLOUT)
            for descriptor, _ in poller.poll(1000 * (min(due, CONNECT_SECONDS) - elapsed)):
                number, attempt = attempts[descriptor]
                poller.unregister(descriptor)
                _check(attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
                made.setdefault(number, attempt)
        for attempt in made.values():
            del attempts[attempt.fileno()]
        return [made[number] for number in range(len(addresses))]
    finally:
        for _, attempt in attempts.values():
            attempt.close()


def _check(code: int) -> None:
    if code not in (0, errno.EINPROGRESS):
        raise OSError(code, os.strerror(code))


def greet(connection: socket.socket, token: str, purpose: bytes, name: str, number: int = 0) -> None:
    """`name` is the caller's."""
    connection.settimeout(CONNECT_SECONDS)
    connection.sendall(_HELLO.pack(token.encode(), purpose, name.encode(), number), socket.MSG_NOSIGNAL)


def call(
    calls: Sequence[tuple[dict, int]], purpose: bytes, name: str, retry_seconds: float, closer: ExitStack
) -> list[socket.socket]:
    """Each call is a peer's entry and a number, which also picks the peer's interface."""
    made = dial(
        [entry["addresses"][number % len(entry["addresses"])] for entry, number in calls], retry_seconds
    )
    for connection in made:
        closer.enter_context(connection)
    for (entry, number), connection in zip(calls, made, strict=True):
        greet(connection, entry["token"], purpose, name, number)
    return made


def connect(address: Sequence | str, token: str, purpose: bytes, name: str) -> socket.socket:
    """`address` is a host and port, or the name of a Unix socket."""
    with ExitStack() as on_error:
        if isinstance(address, str):
            connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(CONNECT_SECONDS)
            connection.connect(address)
        else:
            connection = on_error.enter_context(dial([address])[0])
        greet(connection, token, purpose, name)
        on_error.pop_all()
    return connection


class Listener:
    """Is open only while somebody needs it, and lets in the connections that bring the token.

    A connection that says nothing cannot hold up the others.
    """

    def __init__(self, loop: Loop, interfaces: Sequence[str], world_size: int) -> None:
        self.token = random_name()
        self.handlers: dict[bytes, Callable[[socket.socket, str, int], None]] = {}
        """For each purpose, what takes over a connection, given the caller's name and number."""
        self._loop, self.interfaces, self._most_pending = loop, interfaces, MOST_PENDING + world_size
        self._lock = threading.RLock()
        self._users: set[object] = set()
        self._listeners: dict[int | None, socket.socket] = {}
        self._pending: dict[socket.socket, bytes] = {}

    def open(self, user: object, interface: int | None = 0) -> Sequence | str:
        """Returns the address for `connect`. With no interface, it serves only this host."""
        with self._lock:
            self._users.add(user)
            if interface not in self._listeners:
                listener = _listen_locally() if interface is None else listen(self.interfaces[interface])
                self._listeners[interface] = listener
                listener.setblocking(False)
                self._loop.watch(listener, partial(self._accept, listener))
            address = self._listeners[interface].getsockname()
        return address.decode() if interface is None else address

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
            # Or they could use up the job's descriptors. A rank says hello soon, so the oldest goes.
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
        token, purpose, name, number = _HELLO.unpack(hello) if more else (b"", b"", b"", 0)
        with ExitStack() as unless_taken:
            unless_taken.enter_context(connection)
            if hmac.compare_digest(token, self.token.encode()):
                if connection.family != socket.AF_UNIX:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.handlers[purpose](connection, name.decode(), number)
                unless_taken.pop_all()
