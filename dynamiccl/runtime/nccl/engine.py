"""Runs each call of an NCCL group on its arm, and times a sample of them.

A call that may be tuned waits for its decision. A call that is only observed never does: it runs at once,
and is counted when the decision comes.
"""

from collections import deque
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from dynamiccl.nccl.arms import Arm
from dynamiccl.nccl.environment import prepare_environment
from dynamiccl.nccl.plugin import Plugin
from dynamiccl.options import Options
from dynamiccl.plans import STOCK
from dynamiccl.runtime.epochs import Epochs, Sample, Window
from dynamiccl.runtime.group import LAST_ROUND_SECONDS, Group
from dynamiccl.runtime.job import Job
from dynamiccl.runtime.lanes import Lane
from dynamiccl.runtime.meeting import Members
from dynamiccl.runtime.messages import Message
from dynamiccl.runtime.nccl import gpu
from dynamiccl.runtime.nccl.offers import Offers
from dynamiccl.runtime.nccl.timing import Mark, Reader, Timing
from dynamiccl.runtime.operators import Operator
from dynamiccl.runtime.torch_api import Boxed
from dynamiccl.tuning.messages import Decision, Span, size_class

LEAST_TAIL_WINDOWS = 3
MOST_UNCOUNTED = 100_000

_parse = cache(Arm.parse)
_obstacle = cache(prepare_environment)
_Placed = tuple[str, Window | None, Sample | None]


def prepare(options: Options) -> None:
    """NCCL loads its tuner with a communicator, and `init_process_group` may make one."""
    gpu.follow_groups()
    # Only to tune, because merely loading a tuner changes some of NCCL's choices.
    if options.mode == "tune":
        _obstacle()


def serves(backend: Any) -> bool:
    return gpu.is_nccl(backend)


def open_engine(job: Job, members: Members, store: dist.Store, backend: Any) -> "NcclEngine | None":
    if job.options.mode is None and job.rank == 0:
        job.warn("NCCL is only observed, as its tuning is untested on GPUs; --mode tune turns that on")
    try:
        return NcclEngine(job, members, store, backend)
    except Exception as error:
        if job.options.mode == "tune":
            raise
        job.warn(f"not observing NCCL, because of {type(error).__name__}: {error}")
        return None


class _SlackEpochs(Epochs):
    """A round needs the GPU to finish the window, so without a tail the GPU would then have no work."""

    _started = False

    def deliver(self, decision: Decision, context: Any) -> None:
        # The first decision knows no step yet, and its long window should not put off the second.
        if self._started and decision.tail.nbytes < LEAST_TAIL_WINDOWS * decision.window.nbytes:
            decision = replace(
                decision, tail=Span(*(LEAST_TAIL_WINDOWS * limit for limit in decision.window))
            )
        self._started = True
        super().deliver(decision, context)


class NcclEngine(Group):
    def __init__(self, job: Job, members: Members, store: dist.Store, backend: Any) -> None:
        tuning = job.options_for(members.backend).mode == "tune"
        self._offers = Offers(tuning, _obstacle() if tuning else None)
        self._plugin = Plugin() if self._offers.tuning else None
        super().__init__(job, members, store, backend, self._offers)
        self.epochs = _SlackEpochs()
        self._reader, self._readings = Reader(lambda: self.failure), Lane(job.pool)
        self._uncounted: deque[tuple[str, int]] = deque()
        self._warm: set[tuple[str, int, str]] = set()
        self._observing = self._timing = True
        self._works_timed = False

    def call(self, operator: Operator, keys: Any, args: tuple) -> Boxed:
        message = operator.read(self.members.size, *args) if self._observing else None
        if message is None or not message.understood() or gpu.in_open_group():
            return operator.work(keys, args)
        device = message.inputs[0].device
        if gpu.capturing(device):
            # It runs only when replayed, unseen and on stock, and a peer might meet that with a live call.
            self._offers.obstacle = "a CUDA graph holds some of its calls"
            return operator.work(keys, args)

        arm, window, sample = self._place(message)
        is_async = operator.is_async(args)
        timing = self._begin(device, args[operator.group_index] if is_async else None) if sample else None
        try:
            work, on_arm = self._run(operator, keys, args, message, arm)
        except BaseException:
            if window:
                self.ended(window)
            raise
        if window and sample and timing and self._end(timing, work if is_async else None):
            # NCCL connects an algorithm at its first use.
            use = message.collective, size_class(message.nbytes), arm
            kept = sample if on_arm and use in self._warm else None
            self._warm.add(use)
            self._readings.submit(partial(self._read, timing, window, kept))
        elif window:
            self.ended(window)
        return work

    def drain(self, seconds: float) -> None:
        """Only figures are at stake, so a GPU or a peer that is behind is not waited for long."""
        self._readings.drain(min(seconds, LAST_ROUND_SECONDS))
        with self.changed:
            self.changed.wait_for(
                lambda: not self._uncounted or self._broken, min(seconds, LAST_ROUND_SECONDS)
            )
            self.epochs.window.tail.extend(self._uncounted)
            self._uncounted.clear()

    @property
    def _broken(self) -> Any:
        return self.failure or self._round_error

    def _place(self, message: Message) -> _Placed:
        call = message.collective, message.nbytes
        with self.lock:
            if not self._offers.tuning:
                return self._observe(call)
            if self.ready():
                return self.place(*call)
        placed: list[_Placed] = []
        self.when_ready(lambda: placed.append(self.place(*call)), self.timeout_seconds())
        return placed[0]

    def _observe(self, call: tuple[str, int]) -> _Placed:
        self._catch_up()
        if self._broken or len(self._uncounted) >= MOST_UNCOUNTED:
            self._observing = False
            reason = str(self._broken or "a peer does not answer").removeprefix("dynamiccl: ")
            self.job.warn(f"no longer observing NCCL, and the job goes on: {reason}")
            self.job.pool.submit(self._hang_up)
        elif self.ready():
            return self.place(*call)
        else:
            self._uncounted.append(call)
        return STOCK, None, None

    def _hang_up(self) -> None:
        """So that the peers stop too."""
        self.sever()
        if self._control:
            self._control.close()

    def _catch_up(self) -> None:
        while self._uncounted and not self._broken and self.ready():
            if window := self.place(*self._uncounted.popleft())[1]:
                self.ended(window)

    def _round(self, window: Window) -> None:
        super()._round(window)
        with self.changed:
            self._catch_up()
            self.changed.notify_all()

    def _run(
        self, operator: Operator, keys: Any, args: tuple, message: Message, arm: str
    ) -> tuple[Boxed, bool]:
        """Returns the call's Work, and whether its time says anything of the arm."""
        if not self._plugin or (arm == STOCK and not self._offers.tuning):
            return operator.work(keys, args), True
        if forced := _parse(arm):
            self._plugin.decide(forced, self.epochs.context, message.collective, message.nbytes)
        else:
            self._plugin.watch()
        try:
            work = operator.work(keys, args)
        finally:
            offer = self._plugin.finish()
        if offer and offer.nbytes == message.nbytes:
            self._offers.record(offer)
        return work, bool(offer or not forced)

    def _begin(self, device: torch.device, async_group: Boxed) -> Timing | None:
        try:
            if async_group is not None and not self._works_timed:
                self._works_timed = True
                gpu.time_works(async_group)
            return Timing(device, Mark(device)) if self._timing else None
        except Exception as error:
            self._stop_timing(error)
            return None

    def _end(self, timing: Timing, async_work: Boxed) -> bool:
        try:
            timing.work, timing.after = async_work, Mark(timing.device) if async_work is None else None
        except Exception as error:
            self._stop_timing(error)
        return self._timing

    def _read(self, timing: Timing, window: Window, sample: Sample | None) -> None:
        try:
            if (times := self._reader.read(timing)) and sample:
                sample.arrival, sample.start, sample.finish = times
        except Exception as error:
            self._stop_timing(error)
        self.ended(window)

    def _stop_timing(self, error: Exception) -> None:
        """A fault of the GPU's own reaches the job through torch, as it would without us."""
        self._timing = False
        self._offers.obstacle = f"calls cannot be timed: {error}"
        self.job.warn(f"NCCL's calls are counted but not timed, because of {type(error).__name__}: {error}")
