"""What both engines have in common: the agreement of one of torch's process groups."""

import os
from typing import Any

import torch
import torch.distributed as dist

from dynamiccl.control.agreement import Agreement
from dynamiccl.control.coordinator import Coordinator
from dynamiccl.control.messages import RankStatus
from dynamiccl.control.rendezvous import Directory, Members
from dynamiccl.plans import STOCK
from dynamiccl.runtime import torch_api
from dynamiccl.runtime.backend import Backend
from dynamiccl.runtime.job import Job
from dynamiccl.runtime.rounds import Rounds


class Group(Agreement):
    error_type = dist.DistBackendError

    def __init__(
        self, job: Job, members: Members, directory: Directory, stock: Any, backend: Backend
    ) -> None:
        super().__init__(job, members, directory, backend)
        self.job, self._backend = job, backend
        self.stock = stock
        """torch's own ProcessGroupGloo or ProcessGroupNCCL."""
        self.pinned = job.options_for(members.backend).arm not in (None, STOCK)
        self.retired = False
        """The script has destroyed the group, so any call that it still makes goes to stock."""
        self.abandoned = False
        """The process is exiting. As under stock, the calls that are under way neither end nor fail."""

    @property
    def blocks_a_caller(self) -> bool:
        """Whether a thread is waiting in a synchronous call of ours. It needs no lock."""
        return False

    @property
    def expects_plans(self) -> bool:
        """Whether the next calls may well run as plans. It needs no lock."""
        return False

    def timeout_seconds(self) -> float:
        return torch_api.timeout_seconds(self.stock)

    def takes_fast_path(self, operator: Any, args: tuple) -> bool:
        """True if the call has been counted, and needs nothing more than to go to stock."""
        return False

    def settle(self, patience_seconds: float) -> bool:
        """Waits for the calls under way, until they have made no progress for this long. It needs no lock."""
        raise NotImplementedError

    def status(self) -> RankStatus:
        stopped = os.path.exists(self.job.options.stop_file)  # noqa: PTH110 - Path may raise
        return RankStatus(torch.are_deterministic_algorithms_enabled(), stopped, self._backend.status())

    def new_decider(self, coordinator: Coordinator) -> Rounds:
        return Rounds(self.job, coordinator, self._backend)

    def close(self, wait: bool) -> None:
        super().close(wait)
        self.stock = None  # or its threads and sockets would wait for the garbage collector
