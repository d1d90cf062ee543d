"""What the groups of one process share: settings, observers, the budget, the profile and the map."""

import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

import torch.distributed as dist

from dynamiccl.control.context import Context
from dynamiccl.control.rendezvous import Members
from dynamiccl.network.topology import Topology
from dynamiccl.observe import Observers
from dynamiccl.options import Options
from dynamiccl.plans import STOCK
from dynamiccl.runtime.arms import parse_arm
from dynamiccl.runtime.warm_start import UNNAMED, WarmStart
from dynamiccl.tuning.budget import Budget
from dynamiccl.tuning.events import Event

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

MOST_RANKS_IN_NAME = 8


class Job(Context):
    def __init__(
        self, options: Options, registry: "CollectorRegistry | None", group: dist.ProcessGroup
    ) -> None:
        """`group` is the default group, or else the first to be used."""
        super().__init__(group.rank(), group.size())
        self.options, self.budget = options, Budget()
        self.warm_start = WarmStart(options.profile if self.rank == 0 else None)
        self._map: tuple[tuple[int, ...], Topology] | None = None
        self._unnamed_map: Topology | None = None
        self._summarizes = self.rank == 0
        self._observers: Observers | None = None
        with self.guard():
            local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or self.rank)
            self._observers = Observers(options, rank=self.rank, local_rank=local_rank, registry=registry)

    def options_for(self, backend: str) -> Options:
        """A pinned arm is one backend's. The other then runs on stock."""
        options, pinned = self.options, parse_arm(self.options.arm or STOCK)
        arm = options.arm and (options.arm if pinned and pinned.backend == backend else STOCK)
        return replace(options, mode=options.mode or ("observe" if backend == "nccl" else "tune"), arm=arm)

    def group_name(self, members: Members) -> str:
        # A job on GPUs often has a Gloo group of the same ranks too.
        ranks, suffix = members.ranks, "/nccl" if members.backend == "nccl" else ""
        if members.by_hand:
            self._summarizes |= members.rank == 0
            return f"{UNNAMED} ({members.size})"
        if ranks == tuple(range(self.world_size)):
            return f"world{suffix}"
        if len(ranks) <= MOST_RANKS_IN_NAME:
            return ",".join(map(str, ranks)) + suffix
        return f"{ranks[0]},{ranks[1]},...,{ranks[-1]} ({len(ranks)}){suffix}"

    def emit(self, event: Event) -> None:
        if self._observers:
            self._observers(event)

    def share_map(self, members: Members, topology: Topology) -> None:
        if members.by_hand:
            self._unnamed_map = topology
        elif self._map is None or members.size >= len(self._map[0]):
            self._map = members.ranks, topology

    def shared_map(self, members: Members, hosts: tuple[str, ...]) -> Topology | None:
        """What the widest group found out about these ranks, or the last built by hand about these hosts."""
        if members.by_hand:
            known = self._unnamed_map
            return (
                known if known and hosts == tuple(known.host_names[n] for n in known.host_of_rank) else None
            )
        ranks = members.ranks
        if self._map is None or not set(ranks) <= set(self._map[0]):
            return None
        position = {rank: index for index, rank in enumerate(self._map[0])}
        return self._map[1].restricted([position[rank] for rank in ranks])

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
                if (
                    self._summarizes
                    and self.options.summary == "on"
                    and (summary := self._observers.summary())
                ):
                    print(summary, file=sys.stderr, flush=True)
        if self.fallback and not self.fallback.announced:
            self.warn(f"ignoring {self.fallback.reason}")
