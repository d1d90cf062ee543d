"""What the groups of one process share: settings, threads, observers, the budget and the network's map."""

import logging
import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

import torch.distributed as dist

from dynamiccl.network.topology import Topology
from dynamiccl.observe import Observers
from dynamiccl.options import Options
from dynamiccl.runtime.lanes import Pool
from dynamiccl.runtime.warm_start import WarmStart
from dynamiccl.tuning.budget import Budget
from dynamiccl.tuning.events import Event, Suspended

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

logger = logging.getLogger("dynamiccl")
MOST_RANKS_IN_NAME = 8


class Job:
    def __init__(self, options: Options, registry: "CollectorRegistry | None") -> None:
        self.options, self.rank = options, dist.get_rank()
        self._world_size = dist.get_world_size()
        self.pool, self.budget = Pool(), Budget()
        self.warm_start = WarmStart(options.profile if self.rank == 0 else None)
        self.trouble: str | None = None
        """Why this process wants every group back on stock."""
        self._map: tuple[tuple[int, ...], Topology] | None = None
        self._warned = False
        self._observers: Observers | None = None
        try:
            local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or self.rank)
            self._observers = Observers(options, rank=self.rank, local_rank=local_rank, registry=registry)
        except Exception as error:
            self.trouble = f"{type(error).__name__}: {error}"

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

    def warn(self, text: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("dynamiccl: %s", text)

    def give_up(self, group: str, reason: str, now: float) -> None:
        self.trouble = self.trouble or reason
        self.warn(f"going back to stock for the rest of the job, because of {reason}")
        try:
            self.emit(Suspended(now, group, reason))
        except Exception:
            self._observers = None  # they were the cause

    def close(self) -> None:
        self.pool.close(patience_seconds=1.0)
        self.warm_start.save()
        if self._observers:
            self._observers.close()
            if self.rank == 0 and self.options.summary == "on" and (summary := self._observers.summary()):
                print(summary, file=sys.stderr, flush=True)
