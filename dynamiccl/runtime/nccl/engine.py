"""Runs each call of an NCCL group on its arm, and times a sample of them.

NCCL's calls never wait for peers on the host, so neither do ours. When tuning, a call that gets ahead of its
decision overruns the interval on stock. When only observing, it runs at once and is counted later.

Without an explicit mode, calls are only counted: we make no CUDA call and keep no Work.
"""

import math
import os
import weakref
from collections import deque
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from dynamiccl.control.agreement import LAST_ROUND_SECONDS, PATIENCE_SECONDS, Placed
from dynamiccl.control.rendezvous import Directory, Members
from dynamiccl.debug import log_error
from dynamiccl.nccl.arms import Arm
from dynamiccl.nccl.environment import prepare_environment
from dynamiccl.nccl.plugin import Plugin
from dynamiccl.options import Options
from dynamiccl.plans import STOCK
from dynamiccl.runtime.group import Group
from dynamiccl.runtime.job import Job
from dynamiccl.runtime.messages import Message
from dynamiccl.runtime.nccl import gpu
from dynamiccl.runtime.nccl.backend import NcclBackend
from dynamiccl.runtime.nccl.timing import Mark, Reader, Timing
from dynamiccl.runtime.operators import Operator
from dynamiccl.runtime.torch_api import Boxed
from dynamiccl.transport.sockets import PeerError
from dynamiccl.transport.threads import SerialExecutor
from dynamiccl.tuning.intervals import Batch, Sample, size_class

MOST_UNCOUNTED = 100_000
CTA_POLICY = "its options set a CTA policy, which a tuner may override"

_parse = cache(Arm.parse)
_obstacle = cache(prepare_environment)


def prepare(options: Options) -> None:
    """NCCL loads its tuner with a communicator, and `init_process_group` may make one."""
    if options.mode in ("observe", "tune"):
        gpu.follow_groups()
    # Only to tune, because merely loading a tuner changes some of NCCL's choices.
    if options.mode == "tune":
        _obstacle()


def note_backend(options: Options, backend: Any) -> None:
    """Keeps the plugin out of a communicator that has a CTA policy, if NCCL has yet to load it."""
    if options.mode == "tune" and not _obstacle() and serves(backend) and gpu.has_cta_policy(backend):
        os.environ.pop("NCCL_TUNER_PLUGIN", None)


def serves(backend: Any) -> bool:
    return gpu.is_nccl(backend)


def unsupported(group: dist.ProcessGroup) -> str | None:
    """Why we do nothing, for a backend that a user would take for NCCL."""
    name = str(dist.get_backend(group))
    return f"the backend {name} is not torch's ProcessGroupNCCL for CUDA" if "nccl" in name else None


class NcclEngine(Group):
    def __init__(self, job: Job, members: Members, directory: Directory, stock: Any) -> None:
        tuning = job.options.mode == "tune"
        self._nccl = NcclBackend(
            job, (CTA_POLICY if gpu.has_cta_policy(stock) else _obstacle()) if tuning else None
        )
        self._plugin = Plugin() if self._nccl.tuning else None
        super().__init__(job, members, directory, stock, self._nccl)
        self._timing = job.options.mode is not None
        self._uses_gpu = self._timing
        self._reader, self._readings = Reader(lambda: self.failure), SerialExecutor(job.pool, urgent=False)
        self._unread = 0
        self._uncounted: deque[tuple[str, int, int]] = deque()
        self._warm: set[tuple[str, int, str]] = set()
        self._buffers: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        if not self._uses_gpu and job.rank == 0:
            job.warn("NCCL's calls are only counted; --mode observe times them, and --mode tune tunes them")

    @property
    def overruns(self) -> bool:  # type: ignore[override]
        return self._nccl.tuning

    @property
    def busy(self) -> bool:
        return bool(self._unread or self._uncounted)

    def patience_seconds(self) -> float:
        if not self._nccl.tuning:
            return math.inf  # no call waits
        return PATIENCE_SECONDS if self.pinned or (self.job.patient and not self.intervals.started) else 0.0

    def call(self, operator: Operator, keys: Any, args: tuple) -> Boxed:
        idle = self.retired or (self.on_stock and self.intervals.spent)
        message = None if idle else operator.read(self.members.size, *args)
        if message is None or not message.understood() or gpu.in_open_group():
            return operator.work(keys, args)
        if self._uses_gpu and gpu.capturing(message.inputs[0].device):
            # It runs only when replayed, unseen and on stock, and a peer might meet that with a live call.
            self._nccl.obstacle = "a CUDA graph holds some of its calls"
            return operator.work(keys, args)

        arm, batch, sample = self._place(message)
        is_async, timing = operator.is_async(args), None
        try:
            begun = self._begin(message, is_async) if sample and self._timing else None
            work, on_arm = self._run(operator, keys, args, message, arm)
            timing = begun and self._end(begun, work if is_async else None)
        finally:
            if batch and not timing:
                with self.lock:
                    self.ended(batch)
        if batch and timing:
            # NCCL connects an algorithm at its first use.
            use = message.collective, size_class(message.nbytes), arm
            kept = sample if on_arm and use in self._warm else None
            self._warm.add(use)
            with self.lock:
                self._unread += 1
            self._readings.submit(partial(self._read, timing, batch, kept))
        return work

    def wake(self) -> None:
        while self._uncounted and self.ready():
            if batch := self._count(*self._uncounted.popleft())[1]:
                self.ended(batch)
        super().wake()

    def abort(self, index: float, text: str, disconnect: bool) -> None:
        """Every rank has had the same decisions, so all can go to stock. NCCL reports a real loss itself."""
        if disconnect and self.members.rank == 0 and not self.on_stock:
            self.job.warn(
                f"no longer observing NCCL, and the job goes on: {text.removeprefix('dynamiccl: ')}"
            )
        self.stay_on_stock()
        super().abort(index, text, disconnect)

    def stay_on_stock(self) -> None:
        self.intervals.batch.calls.extend((*call[:2], STOCK) for call in self._uncounted)
        self.intervals.overrun += len(self._uncounted)
        self._uncounted.clear()
        super().stay_on_stock()

    def settle(self, patience_seconds: float) -> bool:
        """Only figures are at stake, so a GPU or a peer that is behind is not waited for long."""
        with self.changed:
            self.changed.wait_for(lambda: not self.busy, min(patience_seconds, LAST_ROUND_SECONDS))
        return True

    def _count(self, collective: str, nbytes: int, signature: int) -> Placed:
        self.digests.add(signature)
        return self.place(collective, nbytes)

    def _place(self, message: Message) -> Placed:
        call = message.collective, message.nbytes, message.signature
        with self.changed:
            if self._nccl.tuning and not self.ready():
                self._await_decision()
            if not self._uncounted and self.ready():
                return self._count(*call)
            self._uncounted.append(call)
            if len(self._uncounted) >= MOST_UNCOUNTED:
                self.fail(PeerError([], "does not answer"), disconnect=True)
        return STOCK, None, None

    def _await_decision(self) -> None:
        """Until our patience ends or, behind a fence, until a round that has every rank's report ends."""
        if not self.changed.wait_for(lambda: not self._nccl.tuning or self.ready(), self.timeout_seconds()):
            self.fail(PeerError([0], "does not answer"), disconnect=True)

    def _run(
        self, operator: Operator, keys: Any, args: tuple, message: Message, arm: str
    ) -> tuple[Boxed, bool]:
        """Returns the call's Work, and whether it ran on the arm."""
        if not self._plugin or (arm == STOCK and not self._nccl.tuning):
            return operator.work(keys, args), True
        if forced := _parse(arm):
            self._plugin.decide(forced, self.intervals.setup, message.collective, message.nbytes)
        else:
            self._plugin.watch()
        try:
            work = operator.work(keys, args)
        finally:
            offer = self._plugin.finish()
        if offer and offer.nbytes == message.nbytes:
            self._nccl.record(offer)
        return work, not forced or bool(offer and offer.applied)

    def _begin(self, message: Message, is_async: bool) -> Timing | None:
        try:
            if is_async and not self._is_lasting(message):
                return None
            return Timing(device := message.inputs[0].device, Mark(device))
        except Exception as error:
            self._stop_timing(error)
            return None

    def _is_lasting(self, message: Message) -> bool:
        """Whether the job keeps the call's outputs anyway, as DDP does its buckets.

        To time an asynchronous call we must keep its Work until it ends, and the Work keeps its outputs.
        """
        buffers = [output.untyped_storage() for output in message.outputs]
        seen = all(buffer in self._buffers for buffer in buffers)
        self._buffers.update(buffers)
        # For a list of outputs, the Work keeps a flat copy of torch's own.
        return seen and (len(buffers) == 1 or message.collective != "all_gather")

    def _end(self, timing: Timing, async_work: Boxed) -> Timing | None:
        try:
            timing.work, timing.after = async_work, Mark(timing.device) if async_work is None else None
        except Exception as error:
            self._stop_timing(error)
        return timing if self._timing else None

    def _read(self, timing: Timing, batch: Batch, sample: Sample | None) -> None:
        nccl = self._nccl
        try:
            if (times := self._reader.read(timing)) and sample:
                sample.arrival, sample.start, sample.finish = times
            if nccl.tuning and self._unread == 1:  # not while a call behind this one is being timed
                free_nbytes = gpu.free_nbytes(timing.device)
                nccl.free_nbytes = min(free_nbytes, nccl.free_nbytes or free_nbytes)
        except Exception as error:
            self._stop_timing(error)
        with self.lock:
            self._unread -= 1
            self.ended(batch)
            self.wake()

    def _stop_timing(self, error: Exception) -> None:
        """A fault of the GPU's own reaches the job through torch, as it would without us."""
        log_error(error)
        self._timing = False
        self._nccl.obstacle = f"calls cannot be timed: {error}"
        self.job.warn(f"NCCL's calls are counted but not timed, because of {type(error).__name__}: {error}")
