"""Finds this host's address as Gloo does, and opens connections that only the job's ranks can make."""

import hmac
import os
import select
import socket
import struct
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

import psutil

CONNECT_SECONDS = 15.0
MOST_STRANGERS = 64
_HELLO = struct.Struct("!32sI")


class PeerError(RuntimeError):
    """Peers, by their rank in the group, failed or kept us waiting."""

    def __init__(self, peers: Collection[int], problem: str) -> None:
        super().__init__(problem)
        self.peers, self.problem = sorted(peers), problem


def listen() -> socket.socket:
    """On the interface in GLOO_SOCKET_IFNAME, or else the host name's address, or else loopback."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        families = socket.AF_INET, socket.AF_INET6
        hosts = [entry.address for entry in psutil.net_if_addrs()[interface] if entry.family in families]
    else:
        hosts = [socket.gethostname(), "127.0.0.1"]
    failure = OSError(f"{interface} has no address")
    for host in hosts:
        try:
            candidates = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
        except OSError as error:
            candidates, failure = [], error
        for family, *_, address in candidates:
            try:
                return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
            except OSError as error:
                failure = error
    raise failure


def connect(address: Sequence | str, token: str, rank: int) -> socket.socket:
    """`address` is a host and port, or the name of a Unix socket."""
    if isinstance(address, str):
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(CONNECT_SECONDS)
        connection.connect(address)
    else:
        connection = socket.create_connection((address[0], address[1]), CONNECT_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(_HELLO.pack(token.encode(), rank), socket.MSG_NOSIGNAL)
    return connection


class Door:
    """Lets in the connections that bring the token. A stranger cannot hold up the others."""

    def __init__(self, listeners: list[socket.socket], token: str) -> None:
        self._listeners, self._token = {listener.fileno(): listener for listener in listeners}, token.encode()
        self._strangers: dict[int, tuple[socket.socket, bytes]] = {}
        self.peers: dict[int, socket.socket] = {}

    def wait(self, ranks: Collection[int], seconds: float) -> bool:
        """Whether all of `ranks` have come within this time."""
        deadline = time.monotonic() + seconds
        while self.peers.keys() != set(ranks):
            poller = select.poll()
            for descriptor in *self._listeners, *self._strangers:
                poller.register(descriptor, select.POLLIN)
            if (left := deadline - time.monotonic()) < 0:
                return False
            for descriptor, _ in poller.poll(1000 * left):
                if descriptor in self._listeners:
                    connection = self._listeners[descriptor].accept()[0]
                    self._strangers[connection.fileno()] = connection, b""
                else:
                    self._hear(*self._strangers.pop(descriptor), ranks)
            # Or they could use up the job's descriptors. A rank says hello at once, so the oldest goes.
            while len(self._strangers) > MOST_STRANGERS + len(ranks):
                self._strangers.pop(next(iter(self._strangers)))[0].close()
        return True

    def sever(self) -> None:
        """Makes another thread's `wait` raise OSError."""
        for listener in self._listeners.values():
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Leaves the connections in `peers` open."""
        strangers = [connection for connection, _ in list(self._strangers.values())]
        for each in *self._listeners.values(), *strangers:
            each.close()

    def _hear(self, connection: socket.socket, hello: bytes, ranks: Collection[int]) -> None:
        try:
            more = connection.recv(_HELLO.size - len(hello))
        except OSError:
            more = b""
        hello += more
        if more and len(hello) < _HELLO.size:
            self._strangers[connection.fileno()] = connection, hello
            return
        token, rank = _HELLO.unpack(hello) if more else (b"", -1)
        if hmac.compare_digest(token, self._token) and rank in ranks and rank not in self.peers:
            if connection.family != socket.AF_UNIX:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(CONNECT_SECONDS)
            self.peers[rank] = connection
        else:
            connection.close()
