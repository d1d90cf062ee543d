"""What the groups of one process share: settings, transport, observers, the budget and the network's map."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch.distributed as dist

from dynamiccl.network.topology import Topology
from dynamiccl.observe import Observers
from dynamiccl.options import Options
from dynamiccl.runtime.lanes import Pool
from dynamiccl.runtime.transport import Transport
from dynamiccl.runtime.warm_start import WarmStart
from dynamiccl.tuning.budget import Budget
from dynamiccl.tuning.events import Event, Suspended

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

logger = logging.getLogger("dynamiccl")
MOST_RANKS_IN_NAME = 8


class Trouble(NamedTuple):
    """Why a process wants every group back on stock. It spreads from rank to rank in the groups' rounds."""

    reason: str
    announced: bool = False


class Job:
    def __init__(self, options: Options, registry: "CollectorRegistry | None") -> None:
        self.options, self.rank = options, dist.get_rank()
        self._world_size = dist.get_world_size()
        self.pool, self.budget = Pool(self.note_error), Budget()
        self.warm_start = WarmStart(options.profile if self.rank == 0 else None)
        self.trouble: Trouble | None = None
        self.patient = True
        """False after a group's first decision did not come in time, so that new groups do not wait too."""
        self.ranks_join = True
        """False after a group closed while still waiting for its first, so that the others do not wait."""
        self.transport: Transport | None = None
        self._users: set[object] = set()
        self._lock = threading.RLock()
        self._map: tuple[tuple[int, ...], Topology] | None = None
        self._warnings: set[str] = set()
        self._observers: Observers | None = None
        with self.guard():
            local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or self.rank)
            self._observers = Observers(options, rank=self.rank, local_rank=local_rank, registry=registry)

    def acquire(self, user: object) -> Transport:
        """Raises if the descriptors or the threads that a group needs cannot be had."""
        with self._lock:
            try:
                self.transport = self.transport or Transport(self.pool, self.note_error, self._world_size)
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

    def options_for(self, backend: str) -> Options:
        """A pinned arm is one backend's: NCCL's have a slash. The other backend then runs on stock."""
        options = self.options
        arm = options.arm and (options.arm if ("/" in options.arm) == (backend == "nccl") else "stock")
        return replace(options, mode=options.mode or ("observe" if backend == "nccl" else "tune"), arm=arm)

    def group_name(self, ranks: tuple[int, ...]) -> str:
        if ranks == tuple(range(self._world_size)):
            return "world"
        if len(ranks) <= MOST_RANKS_IN_NAME:
            return ",".join(map(str, ranks))
        return f"{ranks[0]},{ranks[1]},...,{ranks[-1]} ({len(ranks)})"

    def emit(self, event: Event) -> None:
        if self._observers:
            self._observers(event)

    def share_map(self, ranks: tuple[int, ...], topology: Topology) -> None:
        if self._map is None or len(ranks) >= len(self._map[0]):
            self._map = ranks, topology

    def shared_map(self, ranks: tuple[int, ...]) -> Topology | None:
        """What the widest group found out about these ranks."""
        if self._map is None or not set(ranks) <= set(self._map[0]):
            return None
        position = {rank: index for index, rank in enumerate(self._map[0])}
        return self._map[1].restricted([position[rank] for rank in ranks])

    def warn(self, text: str, once: str | None = None) -> None:
        """Once for each text or, if it is given, for each `once`."""
        if (once or text) not in self._warnings:
            self._warnings.add(once or text)
            logger.warning("dynamiccl: %s", text)

    def trouble_of(self, error: BaseException) -> Trouble:
        return Trouble(f"{type(error).__name__} on rank {self.rank}: {error}".splitlines()[0])

    def note_error(self, error: BaseException) -> None:
        """Sends each group to stock at its next round."""
        self.trouble = self.trouble or self.trouble_of(error)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """For work that the job can do without."""
        try:
            yield
        except Exception as error:
            self.note_error(error)

    def give_up(self, group: str | None, trouble: Trouble) -> Trouble:
        """Returns the trouble as the group's other ranks should know it."""
        announced = trouble.announced or bool(self.trouble and self.trouble.announced)
        self.trouble = Trouble(trouble.reason, announced=True)
        if not announced:
            self.warn(f"going back to stock for the rest of the job, because of {trouble.reason}")
        if group:
            with self.guard():
                self.emit(Suspended(time.time(), group, trouble.reason))
        return self.trouble

    def rest(self) -> None:
        """No group is left, though the script may make more."""
        self.release(None)
        self.pool.join(seconds=1.0)
        with self.guard():
            self.warm_start.save()

    def close(self) -> None:
        self.rest()
        if self._observers:
            with self.guard():
                self._observers.close()
            with self.guard():
                if self.rank == 0 and self.options.summary == "on" and (summary := self._observers.summary()):
                    print(summary, file=sys.stderr, flush=True)
        if self.trouble and not self.trouble.announced:
            self.warn(f"ignoring {self.trouble.reason}")
