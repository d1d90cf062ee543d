"""A link from this rank to every other."""

import os
import secrets
import socket
from collections import Counter
from contextlib import suppress

from dynamiccl.runtime import sockets
from dynamiccl.runtime.clocks import machine
from dynamiccl.runtime.gloo.links import Link, SocketLink
from dynamiccl.runtime.gloo.memory import SLOTS_PER_PEER, MemoryLink, Outbox

LARGEST_CHUNK_NBYTES = 1 << 20
OUTBOX_NBYTES = 12 << 20
"""The most that one rank allocates, up to 65 ranks on a host."""
SMALLEST_SLOT_NBYTES = 64 << 10


class Mesh:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.links: dict[int, Link] = {}
        self.chunk_nbytes = LARGEST_CHUNK_NBYTES
        """The largest chunk that every link of the group carries."""
        self._door: sockets.Door | None = None
        self._connections: dict[int, socket.socket] = {}

    def listen(self, share_memory: bool) -> dict:
        """Returns this rank's card, which the others need to connect."""
        self.close()
        token, listeners = secrets.token_hex(16), [sockets.listen()]
        card = {"token": token, "address": listeners[0].getsockname(), "host": token}
        if share_memory:
            # An abstract name leaves no file, and is seen only within this network namespace.
            listeners.append(socket.socket(socket.AF_UNIX))
            listeners[1].bind(name := f"\0dynamiccl-{secrets.token_hex(16)}")
            listeners[1].listen(socket.SOMAXCONN)
            card |= {"unix": name, "host": f"{machine('net')} {socket.gethostname()} {os.getuid()}"}
        self._door = sockets.Door(listeners, token)
        return card

    def connect(self, cards: list[dict]) -> None:
        """Calls every lower rank, then waits for the higher ones."""
        assert self._door is not None
        crowd = max(Counter(card["host"] for card in cards).values())
        while crowd > 1 and self.chunk_nbytes > max(
            SMALLEST_SLOT_NBYTES, OUTBOX_NBYTES // (SLOTS_PER_PEER * (crowd - 1))
        ):
            self.chunk_nbytes //= 2
        try:
            # Calls come first, so that a rank which then cannot make a link keeps nobody waiting.
            for peer, card in enumerate(cards[: self.rank]):
                address = card["unix" if card["host"] == cards[self.rank]["host"] else "address"]
                self._connections[peer] = sockets.connect(address, card["token"], self.rank)
            if not self._door.wait(range(self.rank + 1, len(cards)), sockets.CONNECT_SECONDS):
                raise TimeoutError("a peer did not connect")
            self._connections |= self._door.peers
            local = {peer: each for peer, each in self._connections.items() if each.family == socket.AF_UNIX}
            if local:
                outbox = Outbox(list(local.values()), self.chunk_nbytes)
            for peer, each in self._connections.items():
                self.links[peer] = MemoryLink(peer, each, outbox) if peer in local else SocketLink(peer, each)
        finally:
            self._door.close()

    def sever(self) -> None:
        if self._door:
            self._door.sever()
        for connection in list(self._connections.values()):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        connections, self._connections = self._connections, {}
        links, self.links, self.chunk_nbytes = self.links, {}, LARGEST_CHUNK_NBYTES
        for link in links.values():
            link.close()
        if self._door:
            self._door.close()
            connections |= self._door.peers
        for connection in connections.values():
            connection.close()
