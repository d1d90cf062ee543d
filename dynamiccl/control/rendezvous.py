"""How members find their coordinator: through the job's store, in the background.

No call depends on it. A group that never finishes it simply stays on stock.
"""

import json
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from dynamiccl.control.context import Context
from dynamiccl.control.endpoint import Endpoint
from dynamiccl.control.messages import Fallback
from dynamiccl.debug import ignored

JOIN_SECONDS = 15.0
"""How long members have to join, from when all have made a call."""
SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 1e-3, 0.05
NOT_ENABLED = "did not join: dynamiccl is not enabled there, or its connections are blocked"


@dataclass(frozen=True)
class Members:
    ranks: tuple[int, ...]
    """The global rank of each member."""
    rank: int
    """This process's position among them."""
    backend: str
    name: str
    """torch's name for the group."""
    interfaces: tuple[str, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What all members must have in common."""
    by_hand: bool = False
    """The script built the group itself, so it has no name and `ranks` are only its own."""

    @property
    def size(self) -> int:
        return len(self.ranks)


class Store(Protocol):
    """The part of `torch.distributed.Store` that is used."""

    def set(self, key: str, value: str, /) -> None: ...

    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...

    def delete_key(self, key: str, /) -> bool: ...


class Directory:
    """JSON values in the job's store. With no store, every use raises an OSError that says `problem`."""

    def __init__(
        self,
        store: Store | None,
        problem: str = "the job has ended",
        connect: Callable[[], tuple[Store, Store]] | None = None,
    ) -> None:
        """`connect` makes the store on first use, and the one that it shares with the job's other groups."""
        self._stores = None if store is None else (store, store)
        self._problem, self._connect, self._lock = problem, connect, threading.Lock()

    def set(self, key: str, value: Any) -> None:
        self._client.set(f"dynamiccl/{key}", json.dumps(value))
        self.get(key)  # `set` does not wait for the store's answer

    def get(self, key: str) -> Any:
        """None if it is not there. `compare_set` reads a key without ever waiting for it."""
        value = self._client.compare_set(f"dynamiccl/{key}", "null", "null")
        return json.loads(value or "null")

    def replace(self, key: str, old: Any, new: Any) -> Any:
        """Sets the key if it holds `old`, or is absent and `old` is None. Returns what it then holds.

        Every group of the job sees the same key.
        """
        expected = "" if old is None else json.dumps(old)
        return json.loads(
            self._clients()[1].compare_set(f"dynamiccl/{key}", expected, json.dumps(new)) or "null"
        )

    def delete(self, key: str) -> None:
        self._client.delete_key(f"dynamiccl/{key}")

    def close(self) -> None:
        self._stores = self._connect = None

    @property
    def _client(self) -> Store:
        return self._clients()[0]

    def _clients(self) -> tuple[Store, Store]:
        with self._lock:
            if connect := self._connect:
                made = connect()
                self._stores, self._connect = None if self._connect is None else made, None
        if not (stores := self._stores):
            raise OSError(self._problem)
        return stores


class Rendezvous:
    """`publish` or `search` runs on a thread of its own, until `end`."""

    def __init__(self, members: Members, directory: Directory, endpoint: Endpoint) -> None:
        self._directory, self._endpoint = directory, endpoint
        self._key = f"{members.name}/{members.backend}"
        self._woken = threading.Event()
        self._ended = self._complete = False
        self.found = False
        """A coordinator has published its address."""

    def publish(self, channel: int) -> None:
        listener = self._endpoint.listener
        try:
            entry = {"name": self._endpoint.name, "token": listener.token, "address": listener.open(self)}
            self._directory.set(self._key, {"channel": channel, **entry})
            while not self._ended:
                self._woken.wait()
                self._woken.clear()
        finally:
            listener.release(self)
        if self._complete:  # else the store's host may be what is missing
            with ignored(OSError, RuntimeError):
                self._directory.delete(self._key)

    def search(self, join: Callable[[Any, int], None], refused: Callable[[OSError], None]) -> None:
        """Goes on after a `join`, because the entry may be left from an earlier group of the same name."""
        seconds, tried = SHORTEST_POLL_SECONDS, None
        while not self._ended:
            if (entry := self._directory.get(self._key)) and entry != tried and not self._ended:
                self.found, seconds = True, LONGEST_POLL_SECONDS
                try:
                    connection = self._endpoint.router.connect(
                        entry["name"], entry["address"], entry["token"]
                    )
                except OSError as error:
                    tried = None if isinstance(error, TimeoutError) else entry
                    refused(error)
                else:
                    tried = entry
                    join(connection, entry["channel"])
            self._woken.wait(seconds)
            self._woken.clear()
            seconds = min(1.5 * seconds, LONGEST_POLL_SECONDS)

    def hurry(self) -> None:
        """The coordinator has made a call by now."""
        self._woken.set()

    def end(self, complete: bool = False) -> None:
        self._ended, self._complete = True, complete or self._complete
        self._woken.set()


class Excuses:
    """Sees that the user is told once why the ranks could not all join."""

    def __init__(self, context: Context, directory: Directory, members: Members) -> None:
        self._context, self._directory, self._rank = context, directory, members.ranks[members.rank]
        self.told = False

    def tell(self, reason: str, once: str | None = None) -> None:
        self.told = True
        self._context.warn(f"running on stock, because {reason}", once)

    def give(self, error: BaseException, warn: bool) -> None:
        """Says why this rank cannot join: to the user, or in the store for the coordinator to pass on."""
        reason = self._context.fallback_for(error).reason
        if warn:
            self.tell(f"of {reason}", once="running on stock")
        with ignored(OSError, RuntimeError):
            self._directory.set(f"excuse/{self._rank}", [reason, warn])

    def explain_member(self, rank: int) -> None:
        self.told, excuse = True, None
        with ignored(OSError, RuntimeError):
            excuse = self._of(rank)
        if not (excuse and excuse.announced):
            self.tell(f"of {excuse.reason}" if excuse else f"rank {rank} {NOT_ENABLED}")

    def explain_coordinator(self, rank: int) -> None:
        with ignored(OSError, RuntimeError):
            if not self._of(rank):
                self.tell(f"rank {rank} {NOT_ENABLED}")

    def _of(self, rank: int) -> Fallback | None:
        excuse = self._directory.get(f"excuse/{rank}")
        return excuse and Fallback(*excuse)
