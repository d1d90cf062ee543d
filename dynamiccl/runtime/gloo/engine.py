"""Runs each call of a Gloo group on its arm: on stock, or as a plan, now or in the background.

An asynchronous call never waits for a decision, because under stock it would not wait for peers. It is
*held* instead, and so is every call behind it, since Gloo matches calls by their order.
"""

import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from functools import partial
from signal import SIGALRM, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist

from dynamiccl.plans import STOCK
from dynamiccl.runtime import torch_api
from dynamiccl.runtime.epochs import Sample, Window
from dynamiccl.runtime.gloo.buffers import write
from dynamiccl.runtime.gloo.executor import Executor
from dynamiccl.runtime.gloo.network import Network
from dynamiccl.runtime.group import Group
from dynamiccl.runtime.job import Job
from dynamiccl.runtime.lanes import Lane
from dynamiccl.runtime.meeting import Members
from dynamiccl.runtime.messages import Message
from dynamiccl.runtime.operators import Operator, device_type_of
from dynamiccl.runtime.torch_api import Boxed

# Up to this size, handing a synchronous call to another thread would be a good part of its time.
INLINE_NBYTES = 4 << 20
FINISHED = torch_api.finished_work()
_SIGNALS = [int(number) for number in (SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGHUP, SIGALRM)]


class Call:
    """A call that is timed, held or run by us."""

    def __init__(self, operator: Operator, keys: Any, args: tuple, message: Message | None) -> None:
        self.operator, self.keys, self.args, self.message = operator, keys, args, message
        self.arrival = perf_counter()
        self.arm = STOCK
        self.window: Window | None = None
        self.sample: Sample | None = None
        self.executor: Executor | None = None


class Outcome:
    """How a call that runs on another thread ended."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self._pending = threading.Lock()
        self._pending.acquire()
        self.work: torch_api.Work | None = None

    def as_work(self) -> Boxed:
        self.work = torch_api.Work(self.wait)
        # The first callback, so that a waiter need not wait for users' callbacks too.
        pending = self._pending
        self.work.future.add_done_callback(lambda _: pending.release())
        return torch_api.box_work(self.work)

    def finish(self, result: Any, error: Exception | None) -> None:
        work, self.work, self.error = self.work, None, error
        if work:
            work.finish(error or result)
        else:
            self._pending.release()

    def wait(self, seconds: float | None = None) -> None:
        if not self._pending.acquire(timeout=-1 if seconds is None else seconds):
            raise RuntimeError("Operation timed out!")
        self._pending.release()
        if self.error:
            raise self.error


class GlooEngine(Group):
    def __init__(self, job: Job, members: Members, store: dist.Store, backend: Any) -> None:
        self._network = Network(job, members, partial(torch_api.timeout_seconds, backend))
        super().__init__(job, members, store, backend, self._network)
        self._size = members.size
        self._plans, self._watches = Lane(job.pool), Lane(job.pool)
        self._held = 0

    def call(self, operator: Operator, keys: Any, args: tuple) -> Boxed:
        message = operator.read(self._size, *args)
        if message and not message.inputs[0].is_cpu:
            message = None
        call = Call(operator, keys, args, message)
        is_async = operator.is_async(args)
        with self.lock:
            behind = self._held or (operator.is_barrier and (self._plans.busy or self._watches.busy))
            placed = not behind and (message is None or self.ready())
            if placed:
                self._place(call)
                if call.arm != STOCK and is_async:
                    return self._in_background(self._plans, partial(self._run_plan, call), is_async)
            elif is_async and device_type_of(args) == "cpu":
                # A CUDA call belongs to its thread's stream, so another thread cannot make it.
                self._held += 1
                return self._in_background(self._plans, partial(self._release, call), is_async)
        if behind:
            self.drain(threading.TIMEOUT_MAX)
        if not placed:
            self._await_arm(call)

        if call.arm == STOCK:
            return self._start_stock(call, is_async)
        assert message is not None
        if message.nbytes > INLINE_NBYTES or _handles_signals() or not self._plans.claim():
            return self._in_background(self._plans, partial(self._run_plan, call), is_async=False)
        try:
            self._execute(call)
        finally:
            self._plans.release()
        return FINISHED

    def sever(self) -> None:
        super().sever()
        self._network.mesh.sever()

    def drain(self, seconds: float) -> None:
        self._plans.drain(seconds)
        self._watches.drain(seconds)

    def abandon(self) -> None:
        super().abandon()
        self._network.mesh.close()

    def _place(self, call: Call) -> None:
        if call.message:
            call.arm, call.window, call.sample = self.place(call.message.collective, call.message.nbytes)
            call.executor = self.epochs.context

    def _await_arm(self, call: Call) -> None:
        if call.message:
            self.when_ready(partial(self._place, call), self._timeout_of(call))

    def _timeout_of(self, call: Call) -> float:
        return call.operator.timeout_seconds(call.args) or self.timeout_seconds()

    def _in_background(self, lane: Lane, task: Callable[[Outcome], Any], is_async: bool) -> Boxed:
        outcome = Outcome()
        work = outcome.as_work() if is_async else FINISHED
        lane.submit(partial(task, outcome))
        if not is_async:
            outcome.wait()
        return work

    def _release(self, call: Call, outcome: Outcome) -> Callable[[], None] | None:
        """A held call's turn has come."""
        try:
            self._await_arm(call)
            if call.arm == STOCK:
                self._watches.submit(partial(self._watch, call, *self._issue(call), outcome))
                return None
        except Exception as error:
            return partial(outcome.finish, None, error)
        finally:
            with self.lock:
                self._held -= 1
        return self._run_plan(call, outcome)

    def _run_plan(self, call: Call, outcome: Outcome) -> Callable[[], None]:
        try:
            self._execute(call)
        except Exception as error:
            return partial(outcome.finish, None, error)
        return partial(outcome.finish, self._result(call), None)

    def _execute(self, call: Call) -> None:
        assert call.executor and call.message and call.window
        start = perf_counter()
        try:
            if self.failure:
                raise dist.DistBackendError(self.failure)
            call.executor.run(call.arm, call.message, self._timeout_of(call))
        except Exception as error:
            raise self.fail(error) from error
        except BaseException as interrupt:
            self.fail(interrupt)
            raise
        self._record(call, start)

    def _record(self, call: Call, start: float) -> None:
        if sample := call.sample:
            sample.arrival, sample.start, sample.finish = call.arrival, start, perf_counter()
        if call.window:
            self.ended(call.window)

    def _result(self, call: Call) -> Any:
        message = call.message
        assert message is not None
        if message.collective == "all_gather" and len(message.outputs) == 1:
            return list(message.outputs[0].data.chunk(self._size))
        return message.result or list(message.outputs)

    def _start_stock(self, call: Call, is_async: bool) -> Boxed:
        work, start, copies = self._issue(call)
        if not call.sample and not copies:
            return work
        watch = partial(self._watch, call, work, start, copies)
        if not is_async:
            outcome = Outcome()
            watch(outcome)()
            outcome.wait()
            return FINISHED
        # Gloo's reduce-scatter writes its output at every wait, so only one of us may wait for it.
        if copies or (call.message and call.message.collective == "reduce_scatter"):
            return self._in_background(self._watches, watch, is_async=True)
        self._watches.submit(partial(watch, Outcome()))
        return work

    def _issue(self, call: Call) -> tuple[Boxed, float, list[tuple[torch.Tensor, torch.Tensor]]]:
        """Gloo treats a strided view as if it were contiguous, so it gets a copy that is."""
        args, copies, message = call.args, [], call.message
        if message and message.inputs is message.outputs:
            if call.operator.name != "allreduce_coalesced_" and not message.inputs[0].is_contiguous():
                copies = [(message.inputs[0], message.inputs[0].data.contiguous())]
                args = ([copies[0][1]], *args[1:])
        start = perf_counter()
        try:
            return call.operator.work(call.keys, args), start, copies
        except Exception:
            if call.window:
                self.ended(call.window)
            raise

    def _watch(
        self, call: Call, boxed: Boxed, start: float, copies: list, outcome: Outcome
    ) -> Callable[[], None]:
        work = torch_api.unbox_work(boxed)
        try:
            with torch.inference_mode():
                work.wait()
            for tensor, copy in copies:
                write(tensor, copy)
        except BaseException as error:
            if call.window:
                self.fail(error)
            if not isinstance(error, Exception):
                raise
            return partial(outcome.finish, None, error)
        self._record(call, start)
        return partial(outcome.finish, self._result(call) if call.message else _value(work), None)


def _value(work: dist.Work) -> Any:
    try:
        return work.get_future().value()
    except RuntimeError:  # some of Gloo's calls have no future
        return []


def _handles_signals() -> bool:
    """A handler could run in the middle of a plan, and Lightning's make collective calls."""
    for number in _SIGNALS:
        handler = _signal.getsignal(number)  # the public function takes ten times as long
        if callable(handler) and handler is not _signal.default_int_handler:
            return True
    return False
