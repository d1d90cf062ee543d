"""The engines of this process: made at a group's first collective, closed with the group or at exit."""

import atexit
import math
import multiprocessing
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import MutableMapping
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from dynamiccl.control.messages import Fallback
from dynamiccl.control.rendezvous import Directory, Members
from dynamiccl.debug import log_error, logger
from dynamiccl.imports import own_imports
from dynamiccl.network.stored import adapter
from dynamiccl.options import Options
from dynamiccl.runtime import methods, operators, torch_api
from dynamiccl.runtime.gloo.engine import GlooEngine
from dynamiccl.runtime.group import Group
from dynamiccl.runtime.job import Job
from dynamiccl.runtime.nccl import engine as nccl
from dynamiccl.runtime.signals import Shielded
from dynamiccl.runtime.store import lazy_directory, open_directory
from dynamiccl.transport import sockets
from dynamiccl.transport.threads import THREAD_NAME
from dynamiccl.tuning.profile import Profile

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

# Where stock would not wait for calls, its threads still get on with them for a moment.
GRACE_SECONDS = 0.5
HOOK = "a hook that must see a group's every call"

Engines = dict[str, Shielded | None]
"""A group's engine, or None, for each type of device that it has been used with."""


class Process:
    def __init__(self, options: Options, registry: "CollectorRegistry | None") -> None:
        self.registry, self.options = registry, options
        self.job: Job | None = None
        self._groups: MutableMapping[dist.ProcessGroup, Engines] = weakref.WeakKeyDictionary()
        self._stores: MutableMapping[Any, dist.Store] = weakref.WeakKeyDictionary()
        """Of each Gloo backend, and of the group that it was given to."""
        self._retired: weakref.WeakKeyDictionary[dist.ProcessGroup, Engines] = weakref.WeakKeyDictionary()
        """Those that were destroyed, with their engines if calls were still under way."""
        self._hooked: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
        self._engines: set[Group] = set()
        self._interfaces: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[str, ...]] = (
            weakref.WeakKeyDictionary()
        )
        self._first_interfaces = sockets.gloo_interfaces()
        self._directory: Directory | None = None
        self._harmless_threads: set[threading.Thread] = set()
        """Those that do not keep the groups alive at exit: our observers', and any that are older."""
        self._lock = threading.RLock()
        self._stopped = False
        torch_api.check_addresses()
        operators.install(self._engine_of)
        methods.install(self._planning_engine_of)
        torch_api.after_new_gloo(self._stores.__setitem__)
        torch_api.after_new_backend(self._note_backend)
        torch_api.after_new_hook(self._note_hook)
        torch_api.after_new_world(self._note_world)
        torch_api.before_shutdown(self._close_group)
        if dist.is_initialized():
            self._note_world(dist.group.WORLD, is_new=False)
        os.register_at_fork(after_in_child=self._forget)
        # Now, so that it runs after the handlers that the script registers, which may still call collectives.
        atexit.register(self._exit)

    @property
    def options(self) -> Options:
        return self._options

    @options.setter
    def options(self, options: Options) -> None:
        nccl.prepare(options)
        _import_for(options, self.registry)
        self._options = options

    def _note_backend(self, group: dist.ProcessGroup, backend: Any) -> None:
        self._interfaces[group] = sockets.gloo_interfaces()  # Gloo has just read it, and never will again
        if backend is not None and backend in self._stores:
            self._stores[group] = self._stores[backend]
        nccl.note_backend(self.options, backend)

    def _note_hook(self, group: dist.ProcessGroup) -> None:
        self._hooked.add(group)
        engines = self._groups.get(group, {}).values()
        if self.job and any(each and isinstance(each.engine, GlooEngine) for each in engines):
            self.job.fallback = self.job.fallback or Fallback(HOOK, announced=False)

    def _note_world(self, world: dist.ProcessGroup | None, is_new: bool = True) -> None:
        if self._directory:
            self._directory.close()
        self._directory = (
            open_directory(world, may_have_left=not is_new) if world and world.size() > 1 else None
        )
        if world and self.job:
            self.job.rank, self.job.world_size = world.rank(), world.size()
        self._harmless_threads = _threads() if is_new else set()

    def _engine_of(self, group: dist.ProcessGroup, device_type: str) -> operators.Engine | None:
        try:
            return self._groups[group][device_type]
        except KeyError:
            with self._lock:
                return self._open(group, device_type)

    def _planning_engine_of(self, group: dist.ProcessGroup) -> Shielded | None:
        shielded = (engines := self._groups.get(group)) and engines.get("cpu")
        return shielded if shielded and shielded.engine.expects_plans else None

    def _open(self, group: dist.ProcessGroup, device_type: str) -> operators.Engine | None:
        ranks = torch_api.global_ranks(group)
        if group in self._retired or self._stopped or self.options.mode == "off":
            return self._retired.get(group, {}).get(device_type)
        engines = self._groups.setdefault(group, {})
        if device_type not in engines:
            backend = torch_api.backend_of(group, device_type) if group.size() > 1 else None
            # Gloo serves CUDA tensors too, in the same order of calls, so one engine takes both.
            twins = [each for each in engines.values() if each and each.engine.stock is backend]
            engines[device_type] = twins[0] if twins else None
            try:
                if backend and not twins and (engine := self._new_engine(group, ranks, backend)):
                    self._engines.add(engine)
                    engines[device_type] = Shielded(engine)
                    if ranks is None:  # it ends when the script lets go of it
                        weakref.finalize(group, self._let_go, engine).atexit = False
            except Exception as error:  # the peers find that this rank does not join, and stay on stock too
                self._stopped = True
                log_error(error)
                logger.warning("dynamiccl: running on stock, because of %r", error)
        return engines[device_type]

    def _new_engine(
        self, group: dist.ProcessGroup, ranks: tuple[int, ...] | None, backend: Any
    ) -> Group | None:
        """A group that was built by hand has no global `ranks`."""
        is_gloo, directory = isinstance(backend, dist.ProcessGroupGloo), self._directory
        if ranks is None:
            if not is_gloo:
                return None
            directory = lazy_directory(self._stores[group]) if group in self._stores else None
        transport = os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP")
        if torch_api.is_checked(backend):
            obstacle = "TORCH_DISTRIBUTED_DEBUG=DETAIL must see every call"
        elif torch_api.is_reconfigurable(backend):
            obstacle = "a group's ranks can be reconfigured"
        elif is_gloo and (group in self._hooked or torch_api.checks_for_nan()):
            obstacle = f"of {HOOK}"
        elif is_gloo and transport != "TCP":
            obstacle = f"our plans use plain TCP and Gloo uses {transport}"
        elif is_gloo or nccl.serves(backend):
            obstacle = None
        elif not (obstacle := nccl.unsupported(group)):
            return None
        job = self._job(group)
        if obstacle or directory is None:
            if (job.rank if ranks else group.rank()) == 0:
                early = not ranks and "a group was built by hand before dynamiccl was enabled"
                job.warn(f"running on stock, because {obstacle or early or 'the job has no store'}")
            return None
        kind = "nccl" if nccl.serves(backend) else "gloo"
        interfaces = self._interfaces.get(group, self._first_interfaces)
        name, settings = group.group_name if ranks else "", job.options_for(kind).shared()
        own_ranks = ranks or tuple(range(group.size()))
        members = Members(own_ranks, group.rank(), kind, name, interfaces, settings, by_hand=not ranks)
        return (nccl.NcclEngine if kind == "nccl" else GlooEngine)(job, members, directory, backend)

    def _job(self, group: dist.ProcessGroup) -> Job:
        if self.job is None:
            before = _threads()
            self.job = Job(self.options, self.registry, dist.group.WORLD or group)
            self._harmless_threads |= _threads() - before
            # A forked worker of multiprocessing runs these and not atexit's handlers.
            multiprocessing.util.Finalize(None, self._exit_worker, exitpriority=0)
        return self.job

    def _close_group(self, group: dist.ProcessGroup, abort: bool) -> None:
        """Stock waits for a destroyed group's calls only once the script lets go of the group."""
        engines = {each.engine for each in self._groups.get(group, {}).values() if each}
        busy = [engine for engine in engines if not (abort or engine.settle(GRACE_SECONDS))]
        shielded = self._groups.pop(group, {})
        self._retired.setdefault(group, shielded if busy else {})
        for engine in engines:
            engine.retired = True
            if engine in busy:
                weakref.finalize(group, self._let_go, engine).atexit = False
            else:
                self._close(engine, wait=not abort)

    def _let_go(self, engine: Group) -> None:
        if threading.current_thread().name == THREAD_NAME:  # the calls may need this very thread
            engine.job.pool.submit(partial(self._finish, engine))
        else:
            self._finish(engine)

    def _finish(self, engine: Group) -> None:
        if engine in self._engines:
            engine.settle(math.inf)
            self._close(engine, wait=True)

    def _close(self, engine: Group, wait: bool) -> None:
        with engine.job.guard():
            engine.close(wait)
        self._engines.discard(engine)
        if engine.members.by_hand:
            engine.directory.close()
        if not self._engines:
            engine.job.rest()

    def _exit_worker(self) -> None:
        if multiprocessing.parent_process():
            self._exit(finalizes=multiprocessing.get_start_method() == "spawn")

    def _exit(self, finalizes: bool = True) -> None:
        """Stock finishes the calls in flight when Python, as it shuts down, destroys their group.

        That never happens after `os._exit`, or while a daemon thread that began after the group is alive.
        """
        waits = finalizes and not any(
            thread.daemon and thread.name != THREAD_NAME for thread in _threads() - self._harmless_threads
        )
        engines = list(self._engines)
        waits = waits and not any(engine.blocks_a_caller for engine in engines)
        settled = [engine.settle(math.inf if waits else GRACE_SECONDS / len(engines)) for engine in engines]
        self._stopped = True
        self._groups.clear()
        self._retired.clear()
        for engine, is_settled in zip(engines, settled, strict=True):
            engine.retired, engine.abandoned = True, not is_settled
            self._close(engine, wait=is_settled)
        job, self.job = self.job, None
        if job:
            job.close()
        self._note_world(None)

    def _forget(self) -> None:
        """A forked child must not keep our sockets open, or peers would not notice its parent's death."""
        if self.job and self.job.transport:
            self.job.transport.abandon()
        if self.job:
            self.job.pool.abandon()
        # Kept alive, because Gloo's destructor would wait for threads that the child does not have.
        self._inherited = dict(self._groups), self._engines, self.job, self._directory
        self._groups.update({group: {"cpu": None, "cuda": None} for group in self._groups})
        self._retired.clear()
        self.job, self._directory, self._engines, self._lock = None, None, set(), threading.RLock()


def _import_for(options: Options, registry: "CollectorRegistry | None") -> None:
    """Imports now what would otherwise be imported on first use, when the script's files could hide it."""
    with own_imports():
        import_module("numpy.random")
        if registry or options.metrics_port or options.metrics_textfile:
            import_module("dynamiccl.observe.export")
        if options.profile:
            adapter(Profile)


def _threads() -> set[threading.Thread]:
    """Those that Python started. One of Gloo's that has run a callback is listed too, as a dummy."""
    return {thread for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
