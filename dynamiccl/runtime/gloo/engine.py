"""Runs each call of a Gloo group on its arm: on stock, or as a plan, now or in the background.

An asynchronous call never waits for a decision, because under stock it would not wait for peers. It is
*held* instead, and so is every call behind it, since Gloo matches calls by their order.
"""

import math
import threading
from collections import deque
from functools import partial
from itertools import chain, islice
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist

from dynamiccl.control.agreement import PATIENCE_SECONDS
from dynamiccl.control.rendezvous import JOIN_SECONDS, Directory, Members
from dynamiccl.control.watchdog import STALL_SECONDS, Wait
from dynamiccl.plans import STOCK
from dynamiccl.runtime import torch_api
from dynamiccl.runtime.gloo import timeouts
from dynamiccl.runtime.gloo.backend import GlooBackend
from dynamiccl.runtime.gloo.call import Call, is_plain
from dynamiccl.runtime.gloo.outcome import Outcome
from dynamiccl.runtime.gloo.plan_run import PlanRun, announce_loss
from dynamiccl.runtime.group import Group
from dynamiccl.runtime.job import Job
from dynamiccl.runtime.messages import impossible
from dynamiccl.runtime.operators import Operator
from dynamiccl.runtime.torch_api import Boxed
from dynamiccl.transport.executor import Task
from dynamiccl.transport.links import slot_channel
from dynamiccl.transport.loop import TICK_SECONDS
from dynamiccl.transport.sockets import CLOSED, MISMATCH, PeerError
from dynamiccl.transport.threads import Function, SerialExecutor

UNTUNED = 0
"""The signature of any call that is not tuned."""
# A link that holds less is full with one chunk, so starting the next call early would only cost copies.
LEAST_OVERLAP_NBYTES = 64 << 10


class GlooEngine(Group):
    holds_calls = True

    def __init__(self, job: Job, members: Members, directory: Directory, stock: Any) -> None:
        super().__init__(job, members, directory, stock, GlooBackend(job, directory))
        self._size, self._slot = members.size, 0
        self._overlaps = torch_api.threads(stock) > 1
        """With one thread, Gloo finishes a call before it starts the next, and a script may count on that."""
        self._observing = job.options.mode == "observe"
        self._held: deque[Call] = deque()
        self._plans: deque[Call] = deque()
        self._unfinished: set[Outcome] = set()
        """Those of our Works whose callbacks have yet to end."""
        self._watched: set[torch_api.Completion] = set()
        self._watches = SerialExecutor(job.pool, urgent=True)
        self._progress = 0.0
        """When a call last ended, or a decision came."""
        self._releasing = False
        self._disconnect_time: float | None = None
        """When to close Gloo's connections, or infinity once that is done."""
        self._out_of_order = False
        """A call has failed here that peers may have given to Gloo, so no later one can be matched."""

    @property
    def made(self) -> int:
        return self.digests.count + len(self._held)

    @property
    def busy(self) -> bool:
        return bool(self._held or self._plans or self._watched or self._unfinished)

    @property
    def blocks_a_caller(self) -> bool:
        with self.lock:
            return not all(call.is_async for call in (*self._plans, *self._held))

    @property
    def expects_plans(self) -> bool:
        return not (self.intervals.fast_path or self.on_stock or self._observing)

    def patience_seconds(self) -> float:
        if self.intervals.started:
            return math.inf
        # A pinned arm must start at the same call in every run, or the results' bits would differ. But a peer
        # that cannot join has gone on to stock, and its timeout is running.
        if self.pinned and self.member and self.member.batch:
            return min(JOIN_SECONDS, self.timeout_seconds() / 2)
        if self.pinned:
            return math.inf
        return PATIENCE_SECONDS if self.job.patient else 0.0

    def takes_fast_path(self, operator: Operator, args: tuple) -> bool:
        if (
            not self.intervals.fast_path
            or not (message := operator.read(self._size, *args))
            or not is_plain(message)
        ):
            return False
        with self.lock:
            if self._held or self.failure or self.retired or not self.intervals.fast_path:
                return False
            if not self.intervals.lists(message.collective, message.nbytes):  # a new size is timed
                return False
            self.digests.add(message.signature)
            self.intervals.place(message.collective, message.nbytes)
        return True

    def call(self, operator: Operator, keys: Any, args: tuple) -> Boxed:
        call = Call(self._size, operator, keys, args)
        with self.lock:
            if self.retired:
                call.message = None
            if operator.is_barrier and self._unfinished:
                call.earlier = list(self._unfinished)
            held = bool(self._held) or not self._may_start(call)
            if held and not call.message and impossible(self._size, operator.name, args):
                return operator.work(keys, args)
            if held and call.can_be_held:
                call.modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
                self._detach(call)
                self._held.append(call)
                self.wake()
                return call.work
            if held:
                self._held.append(call)
                self.wake()
                self.changed.wait_for(lambda: self._held[0] is call and self._may_start(call))
            self._place(call)
        try:
            work = self._issue(call)
        finally:
            if held:
                self._next_held()
        return work if call.can_be_held else self._wait(call, work)

    def waits(self) -> list[Wait]:
        """The calls whose timeouts would be running under stock."""
        if not (self._plans or self._held):
            return []
        seconds, run = self.timeout_seconds(), self._plans[0].run if self._plans else None
        held = list(enumerate(self._held, self.digests.count))
        # At the head of the queue, it is in Gloo's hands.
        waits = [
            timeouts.monitored_barrier_wait(index, call, self.members.rank, seconds)
            for index, call in held[1:]
            if not call.operator.returns_work
        ]
        if not (run or (held[0][1].message and not self.ready())):
            return waits
        first = islice(chain(((call.index, call) for call in self._plans), held), timeouts.GLOO_THREADS)
        return (
            timeouts.collective_waits(first, self._last_progress(), seconds, run.awaited if run else [])
            + waits
        )

    def disconnected_peers(self, peers: list[int]) -> list[int]:
        return torch_api.disconnected_peers(self.stock, [peer for peer in peers if peer != self.members.rank])

    def wake(self) -> None:
        super().wake()
        if self._held and not self._releasing and self._held[0].modes and self._may_start(self._held[0]):
            self._releasing = True
            self.job.pool.submit(self._release, urgent=True)

    def tick(self) -> None:
        super().tick()
        if self._disconnect_time is not None and perf_counter() > self._disconnect_time:
            self.abort(0, str(self.failure), disconnect=True)

    def deliver(self, decision: Any) -> None:
        self._progress = perf_counter()
        super().deliver(decision)

    def abort(self, index: float, text: str, disconnect: bool) -> None:
        super().abort(index, text, disconnect)
        for call in self._plans:
            if call.index >= self.failed_index and call.task:
                call.executor.cancel(call.task, dist.DistBackendError(self.failure))
        if disconnect and index:
            # Slower ranks may finish the earlier calls, but not wait for long: those may differ too.
            self._disconnect_time = self._disconnect_time or perf_counter() + STALL_SECONDS
        elif disconnect and self._disconnect_time != math.inf and self.stock:
            self._disconnect_time, self._out_of_order = math.inf, True
            torch_api.disconnect(self.stock)

    def settle(self, patience_seconds: float) -> bool:
        began = perf_counter()
        with self.changed:
            while self.busy:
                if perf_counter() - max(began, self._last_progress()) >= patience_seconds:
                    return False
                self.changed.wait(TICK_SECONDS)
        return True

    def close(self, wait: bool) -> None:
        with self.lock:
            for completion in list(self._watched):
                completion.interrupt()
        super().close(wait)

    def _last_progress(self) -> float:
        run = self._plans[0].run if self._plans else None
        return max(self._progress, run.moved if run else 0.0)

    def _first_unfinished(self) -> int:
        return self._plans[0].index if self._plans else self.digests.count

    def _may_start(self, call: Call) -> bool:
        if call.earlier:
            # Peers take a barrier to mean that our callbacks have run, but those may wait for a later call.
            return len(self._held) > 1 or bool(self.failure) or all(each.done for each in call.earlier)
        if call.message is None:
            return True
        return self.ready() and not (
            self.intervals.isolating and (self._plans or self._watched) and not self.failure
        )

    def _detach(self, call: Call) -> None:
        call.detach()
        assert call.outcome is not None
        self._unfinished.add(call.outcome)
        if torch_api.is_profiling():
            call.outcome.trace(call.trace)

    def _place(self, call: Call) -> None:
        """Gives the call its place and its arm, and queues it if that is a plan."""
        message, call.index = call.message, self.digests.count
        # On the fast path every call counts, because `takes_fast_path` does not look at the reduction.
        tuned = message if message and (call.understood() or self.intervals.fast_path) else None
        self.digests.add(tuned.signature if tuned else UNTUNED)
        try:
            if self.failure and self._is_doomed(call):
                raise dist.DistBackendError(self.failure)
            if tuned:
                call.arm, call.batch, call.sample = self.place(tuned.collective, tuned.nbytes)
        except dist.DistBackendError as error:
            call.error, self._out_of_order = error.with_traceback(None), True
        if batch := call.batch:
            batch.depth = max(batch.depth, len(self._plans) + len(self._watched) + (len(self._held) or 1))
        if call.arm == STOCK and not call.error:
            # Gloo would write the output at our wait too, and not only at the job's.
            watched = call.operator.writes_at_wait and message and (call.sample or not is_plain(message))
            if watched and call.is_async and call.outcome is None:
                self._detach(call)
            return
        # The profiler would show a plan's arithmetic on this thread, and needs a future for its event.
        if call.outcome is None and (call.is_async or torch_api.is_profiling()):
            self._detach(call)
        elif call.outcome is None:
            call.outcome = Outcome()
        if call.index >= self.failed_index and not call.error:
            call.error = dist.DistBackendError(self.failure)
        if not call.error:
            self._queue_plan(call)

    def _is_doomed(self, call: Call) -> bool:
        """Whether the group's failure reaches this call even on stock."""
        return (
            self._out_of_order
            or any(each.failure for each in call.earlier)
            or (self._disconnect_time is not None and call.index >= self.failed_index)
        )

    def _queue_plan(self, call: Call) -> None:
        assert self.member and call.message
        channel, plans, self._slot = self.member.channel, self.intervals.setup, self._slot + 1
        run = call.run = PlanRun(
            plans, call.arm, call.message, slot_channel(channel, self._slot), self.digests.latest
        )
        task = call.task = Task(channel, run.steps(call.owns_inputs), partial(self._end_plan, call))
        if self._overlaps and plans.in_flight_nbytes >= LEAST_OVERLAP_NBYTES:
            task.backlog = run.backlog
        self._plans.append(call)
        call.executor = self.member.transport.executor
        call.drives = call.executor.submit(task, call.work is None)

    def _next_held(self) -> None:
        with self.lock:
            self._held.popleft()
            self.wake()

    def _release(self) -> None:
        """Starts the held calls whose callers have gone on."""
        while True:
            with self.lock:
                if not (self._held and (call := self._held[0]).modes and self._may_start(call)):
                    self._releasing = False
                    return
                self._place(call)
            try:
                self._issue(call)
            except Exception as error:
                self.job.pool.submit(partial(self._finish, call, None, error.with_traceback(None)))
            self._next_held()

    def _issue(self, call: Call) -> Boxed:
        """Starts a placed call, unless its plan is queued already. Returns the Work that the job gets."""
        if call.error and call.modes:
            raise call.error
        if call.error:
            self._finish(call, None, call.error)
        if call.error or call.arm != STOCK:
            return call.work
        call.started = perf_counter()
        try:
            work = (
                call.start_on_stock() if call.operator.returns_work else timeouts.run_monitored_barrier(call)
            )
        except Exception:
            with self.lock:
                if call.batch:
                    self.ended(call.batch)
                elif not call.message and self.digests.count == call.index + 1:
                    self.digests.undo()  # stock refused it, perhaps on this rank alone
            raise
        if not (call.outcome or call.sample or call.stand_ins or call.earlier):
            return work
        call.completion = torch_api.Completion(torch_api.unbox_work(work), call.is_async)
        if not call.can_be_held:
            call.outcome = Outcome()
            return work if call.is_async else None
        with self.lock:
            if call.outcome is None and (call.stand_ins or call.earlier):
                call.outcome = Outcome()
                call.work = call.outcome.as_work()
                self._unfinished.add(call.outcome)
            self._watched.add(call.completion)
        self._watches.submit(partial(self._watch, call))
        return work if call.work is None else call.work

    def _wait(self, call: Call, work: Boxed) -> Boxed:
        if call.outcome is None:
            return work
        if call.drives:
            call.executor.drive(call.task)
        elif call.completion:
            self._watch(call)()
        if self.abandoned and not call.outcome.done:
            threading.Event().wait()
        call.outcome.wait()
        return call.operator.finished_work(call.result() if call.message else ()) if work is None else work

    def _end_plan(self, call: Call, error: BaseException | None) -> Function | None:
        with self.lock:
            self._plans.popleft()
            assert call.run is not None
            if error:
                self._fail_plan(call, error)
                error = dist.DistBackendError(self.failure) if isinstance(error, Exception) else error
            call.started, call.sample = call.run.started, None if call.run.cold else call.sample
            self._record(call, error)
            call.task = call.run = None
        if call.work is not None:
            return partial(self._finish, call, None if error else call.result(), error)
        self._finish(call, None, error)
        return None

    def _fail_plan(self, call: Call, error: BaseException) -> None:
        problem = error.problem if isinstance(error, PeerError) else None
        if isinstance(error, PeerError) and problem == CLOSED and self.member:
            channel, links = self.member.channel, chain(*self.intervals.setup.links.values())
            call.executor.submit(
                Task(-channel, announce_loss(channel, links, error.peers[0]), lambda _: None)
            )
        self.fail(error, call.index, disconnect=problem == MISMATCH)

    def _watch(self, call: Call) -> Function:
        """Waits for a call on stock. An error there is stock's own, and fails nothing of ours."""
        assert call.completion is not None
        result = error = None
        try:
            result = call.completion.wait()
            call.write_stand_ins()
        except Exception as caught:
            error = caught.with_traceback(None)
        with self.lock:
            self._watched.discard(call.completion)
            self._record(call, error)
        return partial(self._finish, call, call.result() if call.message else result, error)

    def _record(self, call: Call, error: BaseException | None) -> None:
        self._progress = perf_counter()
        if (sample := call.sample) and not error:
            sample.arrival, sample.start, sample.finish = call.arrival, call.started, self._progress
        if call.batch:
            self.ended(call.batch)
        if self.retired or call.completion or self._held:
            self.wake()

    def _finish(self, call: Call, result: Any, error: BaseException | None) -> None:
        if not (outcome := call.outcome):
            return
        for earlier in () if error or self.abandoned else call.earlier:
            earlier.join()
            error = error or earlier.failure
        if not self.abandoned:
            outcome.finish(result, error)
        if call.work is not None:
            with self.lock:
                self._unfinished.discard(outcome)
                self.wake()
