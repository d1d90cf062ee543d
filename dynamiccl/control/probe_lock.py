"""Lets one group of a job probe at a time. Two that share a link would each read a part of its rate.

Groups with no rank in common can share links, so the lock is a key in the job's store.
"""

import queue
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from dynamiccl.constants import TUNING
from dynamiccl.control.rendezvous import Directory
from dynamiccl.debug import ignored
from dynamiccl.transport.sockets import random_name
from dynamiccl.transport.threads import Pool

KEY, FREE = "probing", "free"
POLL_SECONDS = 0.01
STORE_SECONDS = 1.0


class ProbeLock:
    def __init__(self, directory: Directory, pool: Pool) -> None:
        self._directory, self._pool = directory, pool
        self._holder: tuple[Any, float] = None, 0.0
        """Who was last seen to hold it, and since when."""

    @contextmanager
    def held(self, patience_seconds: float) -> Iterator[bool]:
        """Gives False if others held it for all this time. Without a store to ask, the probe goes ahead."""
        name, deadline = random_name(), time.monotonic() + patience_seconds
        try:
            while (holder := self._from_store(partial(self._take, name))) not in (name, None):
                if time.monotonic() > deadline:
                    break
                time.sleep(POLL_SECONDS)
            yield holder in (name, None)
        finally:
            self._from_store(partial(self._directory.replace, KEY, name, FREE))

    def _take(self, name: str) -> Any:
        holder = self._directory.replace(KEY, None, name)
        if holder != self._holder[0]:
            self._holder = holder, time.monotonic()
        # A process that dies while it probes never gives the lock back.
        lapsed = time.monotonic() - self._holder[1] > TUNING.probe_lease_seconds
        return self._directory.replace(KEY, holder, name) if holder == FREE or lapsed else holder

    def _from_store(self, function: Callable[[], Any]) -> Any:
        """On another thread: calls wait for the round, and a store whose host is stopped never answers."""
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def run() -> None:
            result = None
            with ignored(OSError, RuntimeError):
                result = function()
            results.put(result)

        self._pool.submit(run)
        with ignored(queue.Empty):
            return results.get(timeout=STORE_SECONDS)
        return None
