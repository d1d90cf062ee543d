"""The engines of this process: made at a group's first collective, closed with the group or at exit."""

import atexit
import multiprocessing.util
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from dynamiccl.options import Options
from dynamiccl.runtime import operators, torch_api
from dynamiccl.runtime.gloo.engine import GlooEngine
from dynamiccl.runtime.group import Group
from dynamiccl.runtime.job import Job
from dynamiccl.runtime.meeting import Members
from dynamiccl.runtime.nccl import engine as nccl
from dynamiccl.runtime.signals import Shielded

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

Engines = dict[str, Shielded | None]
"""A group's engine, or None, for each type of device that it has been used with."""


class Process:
    def __init__(self, options: Options, registry: "CollectorRegistry | None") -> None:
        self.options, self.registry = options, registry
        self.job: Job | None = None
        self._groups: dict[dist.ProcessGroup, Engines] = {}
        self._lock = threading.RLock()
        self._exited = False
        operators.install(self._engine_of)
        torch_api.complete_work_methods()
        torch_api.before_shutdown(self._close_group)
        os.register_at_fork(after_in_child=self._forget)
        # Now, so that it runs after the handlers that the script registers, which may still call collectives.
        atexit.register(self._exit)

    @property
    def options(self) -> Options:
        return self._options

    @options.setter
    def options(self, options: Options) -> None:
        nccl.prepare(options)
        self._options = options

    def _engine_of(self, group: dist.ProcessGroup, args: tuple) -> operators.Engine | None:
        device_type = operators.device_type_of(args)
        try:
            return self._groups[group][device_type]
        except KeyError:
            with self._lock:
                return self._open(group, device_type)

    def _open(self, group: dist.ProcessGroup, device_type: str) -> operators.Engine | None:
        ranks = torch_api.global_ranks(group)
        if ranks is None or self._exited or self.options.mode == "off":
            return None
        engines = self._groups.setdefault(group, {})
        if device_type not in engines:
            backend = torch_api.backend_of(group, device_type) if len(ranks) > 1 else None
            # Gloo serves CUDA tensors too, in the same order of calls, so one engine takes both.
            twins = [each for each in engines.values() if each and each.engine.backend is backend]
            if twins:
                engines[device_type] = twins[0]
            else:
                engine = self._new_engine(group, ranks, backend)
                engines[device_type] = engine and Shielded(engine)
        return engines[device_type]

    def _new_engine(self, group: dist.ProcessGroup, ranks: tuple[int, ...], backend: Any) -> Any:
        if not isinstance(backend, dist.ProcessGroupGloo) and not nccl.serves(backend):
            return None
        if self.job is None:
            self.job = Job(self.options, self.registry)
            # A forked worker of multiprocessing runs these and not atexit's handlers.
            multiprocessing.util.Finalize(None, self._exit_worker, exitpriority=0)
        store = group.get_group_store()
        if nccl.serves(backend):
            return nccl.open_engine(self.job, Members(ranks, group.rank(), "nccl"), store, backend)
        if (transport := os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP")) != "TCP":
            self.job.warn(f"running on stock, because our plans use plain TCP and Gloo uses {transport}")
            return None
        return GlooEngine(self.job, Members(ranks, group.rank(), "gloo"), store, backend)

    def _close_group(self, group: dist.ProcessGroup, abort: bool) -> None:
        for engine in _distinct(self._groups.pop(group, {})):
            engine.close(wait=not abort)
        if self.job and not self._groups:
            self.job.rest()

    def _exit_worker(self) -> None:
        if multiprocessing.parent_process():
            self._exit(failing=sys.exception() is not None)

    def _exit(self, failing: bool = False) -> None:
        self._exited = True
        # After an uncaught exception, peers may never make the calls that we would wait for.
        crashed = failing or hasattr(sys, "last_value")
        for group in list(self._groups):
            self._close_group(group, abort=crashed)
        job, self.job = self.job, None
        if job:
            job.close()

    def _forget(self) -> None:
        """A forked child must not keep our sockets open, or peers would not notice its parent's death."""
        for engines in self._groups.values():
            for engine in _distinct(engines):
                engine.abandon()
        if self.job:
            self.job.pool.abandon()
        # Kept alive, because Gloo's destructor would wait for threads that the child does not have.
        self._inherited = self._groups, self.job
        self._groups = {group: {"cpu": None, "cuda": None} for group in self._groups}
        self.job, self._lock = None, threading.RLock()


def _distinct(engines: Engines) -> set[Group]:
    return {each.engine for each in engines.values() if each}
