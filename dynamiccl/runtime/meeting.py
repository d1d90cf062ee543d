"""How a group's ranks find each other, and check that all run the same dynamiccl with the same settings.

Each rank signs in at the group's store before its first collective, which runs on stock. Once that call
has ended every rank has made it, so a rank that has not signed in never enabled us.
"""

import json
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from dynamiccl import __version__
from dynamiccl.runtime import sockets
from dynamiccl.runtime.control import Control
from dynamiccl.runtime.sockets import CONNECT_SECONDS, PeerError

SIGN_IN_SECONDS = 2.0
NOT_ENABLED = "did not enable dynamiccl, which must be on for every rank or none"


class UnreachableError(Exception):
    """Our own connections cannot be made. Every rank finds that out, and the group runs on stock."""


@dataclass(frozen=True)
class Members:
    ranks: tuple[int, ...]
    """The global rank of each member."""
    rank: int
    """This process's position among them."""
    backend: str

    @property
    def size(self) -> int:
        return len(self.ranks)


class Meeting:
    def __init__(self, members: Members, store: dist.Store, settings: dict[str, Any]) -> None:
        self._members, self._store = members, store
        self._settings = {"version": __version__, **settings}
        self._cancelled = threading.Event()
        self._door: sockets.Door | None = None
        self.awaited: list[int] = []
        entry = None
        if members.rank == 0:
            try:
                listener, token = sockets.listen(), secrets.token_hex(16)
                self._door, entry = sockets.Door([listener], token), [listener.getsockname(), token]
            except OSError:
                pass
        store.set(self._key(members.rank), json.dumps(entry))
        store.check([self._key(members.rank)])  # `set` does not wait for the store's answer

    def hold(self, patience_seconds: float) -> tuple[Control, list[dict]]:
        """Returns the channel and, on the first rank, what each rank said of itself.

        `patience_seconds` is how long a rank may still take to make the first call.
        """
        if self._members.rank:
            return self._join(patience_seconds), []
        try:
            return self._host(patience_seconds)
        finally:
            self.abandon()

    def cancel(self) -> None:
        self._cancelled.set()

    def abandon(self) -> None:
        if self._door:
            self._door.close()

    def _key(self, rank: int) -> str:
        return f"dynamiccl/{self._members.backend}/{rank}"

    def _introduction(self) -> dict:
        return {"settings": self._settings, "host": socket.gethostname()}

    def _absent(self, ranks: list[int]) -> list[int]:
        return [rank for rank in ranks if not self._store.check([self._key(rank)])]

    def _until(self, done: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not done():
            if self._cancelled.wait(0.01) or time.monotonic() > deadline:
                return False
        return True

    def _host(self, patience_seconds: float) -> tuple[Control, list[dict]]:
        if not (door := self._door):
            raise UnreachableError("the first rank has no address to listen on")
        others = list(range(1, self._members.size))

        def missing() -> list[int]:
            door.wait(others, 0.02)
            self.awaited = [rank for rank in others if rank not in door.peers]
            return self.awaited

        signed_in = self._until(lambda: not self._absent(missing()), patience_seconds + SIGN_IN_SECONDS)
        connected = signed_in and self._until(lambda: not missing(), CONNECT_SECONDS)
        control = Control(0, door.peers)
        try:
            said = {0: self._introduction(), **dict(control.receive(door.peers))}
            if fault := self._mismatch(said) if signed_in else (self._absent(self.awaited), NOT_ENABLED):
                control.send(control.peers, {"fault": fault})
                raise PeerError(*fault)
            control.send(control.peers, {"met": connected})
            if not connected:
                raise UnreachableError(f"rank {self._members.ranks[self.awaited[0]]} could not connect to us")
        except BaseException:
            control.close()
            raise
        return control, [said[rank] for rank in sorted(said)]

    def _mismatch(self, said: dict[int, dict]) -> tuple[list[int], str] | None:
        for name, mine in self._settings.items():
            theirs = {rank: each["settings"].get(name) for rank, each in said.items()}
            if odd := {rank: value for rank, value in theirs.items() if value != mine}:
                first = self._members.ranks[0]
                return list(
                    odd
                ), f"set dynamiccl's {name} to {odd[min(odd)]!r}, but rank {first} has {mine!r}"
        return None

    def _join(self, patience_seconds: float) -> Control:
        self.awaited = [0]
        if not self._until(lambda: not self._absent([0]), patience_seconds + SIGN_IN_SECONDS):
            raise PeerError([0], NOT_ENABLED)
        connections: dict[int, socket.socket] = {}

        def connected() -> bool:
            # Read anew each time: the entry may be left from an earlier group of the same name.
            if not (entry := json.loads(self._store.get(self._key(0)))):
                raise UnreachableError("the first rank has no address to listen on")
            try:
                connections[0] = sockets.connect(entry[0], entry[1], self._members.rank)
            except OSError:
                return False
            return True

        if not self._until(connected, patience_seconds + SIGN_IN_SECONDS):
            raise UnreachableError("the first rank cannot be reached")
        control = Control(self._members.rank, connections)
        try:
            control.send([0], self._introduction())
            answer = dict(control.receive([0]))[0]
            if "fault" in answer:
                raise PeerError(*answer["fault"])
            if not answer["met"]:
                raise UnreachableError("another rank could not connect to the first")
        except BaseException:
            control.close()
            raise
        return control
