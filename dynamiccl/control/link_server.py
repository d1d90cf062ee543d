"""A member's part in linking and probing: the requests, and what serves them."""

import os
import queue
import socket
import threading
from typing import Any, cast

from dynamiccl.control.clocks import machine
from dynamiccl.control.member import Member
from dynamiccl.control.messages import Sendable
from dynamiccl.transport import sockets
from dynamiccl.transport.bandwidth import LinkTest, Readings, bandwidth_test
from dynamiccl.transport.executor import Task
from dynamiccl.transport.links import Link, LinkError, SocketLink, Stream, blame
from dynamiccl.transport.tcp import fit_window, latency_seconds

PROBE_TAG = 0


class Identify(Sendable):
    """A request for the member's `Peer`."""


class Peer(Sendable):
    rank: int
    name: str
    """Its process's name in the mesh."""
    host: str
    """Ranks with the same one try to share memory. Should that fail, they use TCP."""


class Listen(Sendable):
    """A request for the address at which these peers can link to the member."""

    peers: tuple[Peer, ...]


class Connect(Sendable):
    """The answer is the largest chunk that the new links carry."""

    addresses: tuple[dict, ...]


class MeasureBandwidth(Sendable):
    """The answer has readings and a latency for each peer."""

    peers: tuple[tuple[int, float], ...]
    """Each with a rate that its link is not expected to exceed."""
    seconds: float


class LinkServer:
    def __init__(self, shared_memory: bool) -> None:
        self._shared_memory = shared_memory
        self._member: Member | None = None
        self._names: dict[int, str] = {}
        self._test: Task | None = None
        self._lock, self._interrupted = threading.Lock(), False

    @property
    def links(self) -> dict[int, Link]:
        """By the peer's rank."""
        links = self._member.endpoint.mesh.links if self._member else {}
        return {peer: links[name] for peer, name in self._names.items() if name in links}

    def serve(self, member: Member, request: Sendable) -> Any:
        self._member = member
        try:
            return self._answer(member, request)
        finally:
            if self._interrupted:
                member.endpoint.mesh.release(self)

    def interrupt(self) -> None:
        with self._lock:
            self._interrupted = True
            if self._member and self._test:
                self._member.transport.executor.cancel(self._test, InterruptedError("the round has ended"))
        if self._member:
            self._member.endpoint.mesh.release(self)

    def close(self) -> None:
        self.interrupt()
        for link in self.links.values():
            link.early.pop(self._member.channel if self._member else 0, None)
        self._member = None

    def _answer(self, member: Member, request: Sendable) -> Any:
        match request:
            case Identify():
                return self._identify(member)
            case Listen():
                peers = {peer.rank: peer for peer in request.peers}
                own = peers.pop(member.members.rank)
                self._names |= {rank: peer.name for rank, peer in peers.items()}
                local = [peer.name for peer in peers.values() if peer.host == own.host]
                return member.endpoint.mesh.listen(self, [peer.name for peer in peers.values()], local)
            case Connect():
                return member.endpoint.mesh.connect(request.addresses)
            case MeasureBandwidth():
                return self._measure(member, request)
        raise TypeError(f"an unknown request: {request}")

    def _identify(self, member: Member) -> Peer:
        name = host = member.endpoint.name
        if self._shared_memory:
            if not (kernel := machine("net")):
                with sockets.listen(member.members.interface) as listener:
                    kernel = listener.getsockname()[0]
            host = f"{kernel} {socket.gethostname()} {os.getuid()}"
        return Peer(member.members.rank, name, host)

    def _measure(self, member: Member, request: MeasureBandwidth) -> list[tuple[Readings, float]]:
        links, executor = self.links, member.transport.executor
        tests = [
            LinkTest(cast(SocketLink, links[peer]), Stream(member.channel, PROBE_TAG, 1), request.seconds)
            for peer, _ in request.peers
        ]
        for test, (_, rate) in zip(tests, request.peers, strict=True):
            fit_window(test.link.connection, rate)
        ended: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        with self._lock:
            if self._interrupted:
                raise InterruptedError("the round has ended")
            task = self._test = Task(member.channel, bandwidth_test(tests), ended.put)
            drives = executor.submit(task, can_drive=True)
        if drives:
            executor.drive(task)
        error, self._test = ended.get(), None
        if error:
            raise blame(error, links) if isinstance(error, LinkError) else error
        return [(test.readings, latency_seconds(test.link.connection)) for test in tests]
