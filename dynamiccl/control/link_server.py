"""A member's part in linking and probing: the requests, and what serves them."""

import os
import socket
import threading
from contextlib import ExitStack
from itertools import product
from typing import Any

from dynamiccl.control.clocks import machine
from dynamiccl.control.member import Member
from dynamiccl.control.messages import Sendable
from dynamiccl.transport import sockets
from dynamiccl.transport.bandwidth import FlowTest, run_tests
from dynamiccl.transport.links import SLOTS, Link, slot_channel
from dynamiccl.transport.tester import latencies


class Identify(Sendable):
    """A request for the member's `Peer`."""


class Peer(Sendable):
    rank: int
    name: str
    """Its process's name in the mesh."""
    host: str
    """Ranks with the same one try to share memory. Should that fail, they use TCP."""
    interfaces: int


class Listen(Sendable):
    """A request to open the member's ports. The answer is the entry by which peers call it."""

    peers: tuple[Peer, ...]
    """Those that may, and itself."""
    local: bool
    """Also to share memory with those on its host."""


class Connect(Sendable):
    """The answer is the largest chunk that the new links carry."""

    peers: tuple[tuple[dict, int], ...]
    """The entry of each that the member calls, and how many links they need."""
    retry_seconds: float


class ClosePorts(Sendable):
    pass


class MeasureLatency(Sendable):
    entries: tuple[dict, ...]
    retry_seconds: float


class PrepareTest(Sendable):
    """A request to connect for a bandwidth test. See `Tester.connect`."""

    peers: tuple[tuple[dict, tuple[int, ...], bool], ...]
    window_nbytes: int | None
    retry_seconds: float


class MeasureBandwidth(Sendable):
    """The answer is each peer's readings, and whether the member's core was the limit."""

    seconds: float


class LinkServer:
    def __init__(self, shared_memory: bool) -> None:
        self._shared_memory = shared_memory
        self._member: Member | None = None
        self._names: dict[int, str] = {}
        self._flows: list[FlowTest] = []
        self._closer = ExitStack()
        """Of the test that is prepared."""
        self._serving = threading.Lock()
        self._interrupted = False

    @property
    def links(self) -> dict[int, list[Link]]:
        """By the peer's rank."""
        if not (member := self._member):
            return {}
        return {
            peer: links
            for peer, name in self._names.items()
            if (links := member.endpoint.mesh.links_to(name))
        }

    def serve(self, member: Member, request: Sendable) -> Any:
        self._member = member
        try:
            with self._serving:
                return self._answer(member, request)
        finally:
            if self._interrupted:
                member.endpoint.mesh.release(self)
                self._closer.close()

    def interrupt(self) -> None:
        self._interrupted = True
        if member := self._member:
            member.endpoint.mesh.release(self)
        if not self._serving.locked():
            self._closer.close()

    def close(self) -> None:
        self.interrupt()
        channels = [slot_channel(self._member.channel, slot) for slot in range(SLOTS)] if self._member else []
        for links in self.links.values():
            for link, channel in product(links, channels):
                link.early.pop(channel, None)
        self._member = None

    def _answer(self, member: Member, request: Sendable) -> Any:
        mesh = member.endpoint.mesh
        match request:
            case Identify():
                return self._identify(member)
            case Listen():
                peers = {peer.rank: peer for peer in request.peers}
                own = peers.pop(member.members.rank)
                self._names |= {rank: peer.name for rank, peer in peers.items()}
                local = [peer.name for peer in peers.values() if peer.host == own.host]
                return mesh.listen(
                    self, [*self._names.values()], local * request.local, len(local) < len(peers)
                )
            case Connect():
                return mesh.connect(request.peers, request.retry_seconds)
            case ClosePorts():
                return mesh.release(self)
            case MeasureLatency():
                return latencies(request.entries, request.retry_seconds)
            case PrepareTest():
                arguments = request.peers, request.window_nbytes, request.retry_seconds
                self._flows = member.endpoint.tester.connect(
                    *arguments, lambda: self._interrupted, self._closer
                )
                return None
            case MeasureBandwidth():
                with self._closer:
                    core_limited = run_tests(self._flows, request.seconds, lambda: self._interrupted)
                return [flow.readings for flow in self._flows], core_limited
        raise TypeError(f"an unknown request: {request}")

    def _identify(self, member: Member) -> Peer:
        name = host = member.endpoint.name
        if self._shared_memory:
            if not (kernel := machine("net")):
                with sockets.listen(member.members.interfaces[0]) as listener:
                    kernel = listener.getsockname()[0]
            host = f"{kernel} {socket.gethostname()} {os.getuid()}"
        return Peer(member.members.rank, name, host, len(member.members.interfaces))
