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
from contextlib import suppress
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
        self._control: Control | None = None
        self._missing: list[int] = []
        entry = None
        if members.rank == 0:
            with suppress(OSError):
                listener, token = sockets.listen(), secrets.token_hex(16)
                self._door, entry = sockets.Door([listener], token), [listener.getsockname(), token]
        # Stock needs no store by now, so its host may have left. `hold` will find that out.
        with suppress(dist.DistError):
            store.set(self._key(members.rank), json.dumps(entry))
            store.check([self._key(members.rank)])  # `set` does not wait for the store's answer

    @property
    def awaited(self) -> list[int]:
        return self._missing or (list(self._control.awaited) if self._control else [])

    def hold(self, patience_seconds: float) -> tuple[Control, list[dict]]:
        """Returns the channel and, on the first rank, what each rank said of itself.

        `patience_seconds` is how long a rank may still take to make the first call.
        """
        try:
            return (self._join if self._members.rank else self._host)(patience_seconds)
        except BaseException as error:
            if self._control:
                fault = [error.peers, error.problem] if isinstance(error, PeerError) else None
                self._control.send(self._control.peers, {"met": False, "fault": fault})
                self._control.close()
            if isinstance(error, dist.DistError | OSError):
                raise UnreachableError(f"the ranks could not meet: {error}".splitlines()[0]) from None
            raise
        finally:
            if self._door:
                self._door.close()

    def cancel(self) -> None:
        self._cancelled.set()
        if self._control:
            self._control.interrupt()

    def abandon(self) -> None:
        if self._door:
            self._door.close()
            for connection in list(self._door.peers.values()):
                connection.close()
        if self._control:
            self._control.abandon()

    def _open(self, connections: dict[int, socket.socket]) -> Control:
        self._control = Control(self._members.rank, connections)
        if self._cancelled.is_set():
            self._control.interrupt()
        return self._control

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
            self._missing = [rank for rank in others if rank not in door.peers]
            return self._missing

        try:
            signed_in = self._until(lambda: not self._absent(missing()), patience_seconds + SIGN_IN_SECONDS)
            connected = signed_in and self._until(lambda: not missing(), CONNECT_SECONDS)
            absent = [] if signed_in else self._absent(self._missing)
        finally:
            door.close()
            control = self._open(door.peers)
        said = {0: self._introduction(), **dict(control.receive(door.peers))}
        if fault := (absent, NOT_ENABLED) if absent else self._mismatch(said):
            raise PeerError(*fault)
        if not connected and self._cancelled.is_set():
            raise PeerError(self._missing, "did not answer")
        if not connected:
            late = [self._members.ranks[rank] for rank in self._missing]
            raise UnreachableError(f"ranks {late} could not connect to rank {self._members.ranks[0]}")
        control.send(control.peers, {"met": True})
        return control, [said[rank] for rank in sorted(said)]

    def _mismatch(self, said: dict[int, dict]) -> tuple[list[int], str] | None:
        for name, mine in self._settings.items():
            theirs = {rank: each["settings"].get(name) for rank, each in said.items()}
            if odd := {rank: value for rank, value in theirs.items() if value != mine}:
                first, value = self._members.ranks[0], odd[min(odd)]
                return list(odd), f"has {value!r} as dynamiccl's {name}, but rank {first} has {mine!r}"
        return None

    def _join(self, patience_seconds: float) -> tuple[Control, list[dict]]:
        self._missing = [0]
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
        control = self._open(connections)
        control.send([0], self._introduction())
        try:
            answer = dict(control.receive([0]))[0]
        except PeerError:
            # It gave up just before we came, or it has died, which stock will notice too.
            raise UnreachableError("the first rank hung up") from None
        if answer.get("fault"):
            raise PeerError(*answer["fault"])
        if not answer["met"]:
            raise UnreachableError("another rank could not connect to the first")
        return control, []
