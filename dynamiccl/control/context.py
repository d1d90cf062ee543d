"""One process as the control protocol sees it: its threads, its transport, and why it has given up."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dynamiccl.control.endpoint import Transport
from dynamiccl.control.messages import Fallback
from dynamiccl.debug import log_error, logger
from dynamiccl.transport.threads import Pool


class Context:
    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self.pool = Pool(self.note_error)
        self.fallback: Fallback | None = None
        self.patient = True
        """False after a group's first decision did not come in time, so that new groups do not wait too."""
        self.ranks_join = True
        """False after a group closed while still waiting for its first, so that the others do not wait."""
        self.transport: Transport | None = None
        self._users: set[object] = set()
        self._lock = threading.RLock()
        self._warnings: set[str] = set()

    def acquire(self, user: object) -> Transport:
        """Raises if the descriptors or the threads that a member needs cannot be had."""
        with self._lock:
            try:
                self.transport = self.transport or Transport(self.pool, self.note_error, self.world_size)
                self.pool.reserve(1)
            except Exception:
                self.release(user)
                raise
            self._users.add(user)
            return self.transport

    def release(self, user: object) -> None:
        """The last to release the transport closes it."""
        with self._lock:
            self._users.discard(user)
            if not self._users:
                transport, self.transport = self.transport, None
                if transport:
                    transport.close()
                self.pool.close()

    def warn(self, text: str, once: str | None = None) -> None:
        """Once for each text or, if it is given, for each `once`."""
        if (once or text) not in self._warnings:
            self._warnings.add(once or text)
            logger.warning("dynamiccl: %s", text)

    def fallback_for(self, error: BaseException, announced: bool = False) -> Fallback:
        log_error(error)
        return Fallback(f"{type(error).__name__} on rank {self.rank}: {error}".splitlines()[0], announced)

    def note_error(self, error: BaseException) -> None:
        """Sends each group to stock at its next round."""
        fallback = self.fallback_for(error)
        self.fallback = self.fallback or fallback

    @contextmanager
    def guard(self) -> Iterator[None]:
        """For work that the job can do without."""
        try:
            yield
        except Exception as error:
            self.note_error(error)

    def announce(self, fallback: Fallback) -> Fallback:
        """Tells the user, unless some rank has. Returns the fallback as other ranks should know it."""
        announced = fallback.announced or bool(self.fallback and self.fallback.announced)
        self.fallback = Fallback(fallback.reason, announced=True)
        if not announced:
            self.warn(f"going back to stock for the rest of the job, because of {fallback.reason}")
        return self.fallback
