"""How a group's members find its coordinator: through the job's store, in the background.

No call depends on it. A group that never finishes it simply stays on stock.
"""

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from dynamiccl.runtime.sockets import CONNECT_SECONDS
from dynamiccl.runtime.transport import Endpoint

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
    interface: str

    @property
    def size(self) -> int:
        return len(self.ranks)


class Directory:
    """A client of our own for the job's store. A wait of the job's would hold up one that we shared."""

    def __init__(self, world: dist.ProcessGroup, may_have_left: bool) -> None:
        self._store: Any = None
        self._problem = "the job has ended"
        try:
            store = root = world.get_group_store()
            while isinstance(root, dist.PrefixStore):
                root = root.underlying_store
            if may_have_left and isinstance(root, dist.TCPStore):  # a new client would retry for minutes
                socket.create_connection((root.host, root.port), CONNECT_SECONDS).close()
            self._store = store.clone()  # type: ignore[attr-defined]
        except Exception as error:
            self._problem = f"no client of the job's store could be made: {error}"

    def set(self, key: str, value: Any) -> None:
        self._client.set(f"dynamiccl/{key}", json.dumps(value))
        self.get(key)  # `set` does not wait for the store's answer

    def get(self, key: str) -> Any:
        """None if it is not there. `compare_set` reads a key without ever waiting for it."""
        value = self._client.compare_set(f"dynamiccl/{key}", "null", "null")
        return json.loads(value or "null")

    def delete(self, key: str) -> None:
        self._client.delete_key(f"dynamiccl/{key}")

    def close(self) -> None:
        self._store = None

    @property
    def _client(self) -> Any:
        if (store := self._store) is None:
            raise OSError(self._problem)
        return store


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
            with suppress(OSError, RuntimeError):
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
