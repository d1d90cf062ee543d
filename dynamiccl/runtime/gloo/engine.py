"""Runs each call of a Gloo group on its arm: on stock, or as a plan, now or in the background.

An asynchronous call never waits for a decision, because under stock it would not wait for peers. It is
*held* instead, and so is every call behind it, since Gloo matches calls by their order.
"""

import threading
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist

from dynamiccl.plans import STOCK
from dynamiccl.runtime import torch_api
from dynamiccl.runtime.gloo.buffers import write
from dynamiccl.runtime.gloo.call import Call
from dynamiccl.runtime.gloo.network import Network
from dynamiccl.runtime.gloo.outcome import Outcome
from dynamiccl.runtime.group import Group
from dynamiccl.runtime.job import Job
from dynamiccl.runtime.lanes import Lane
from dynamiccl.runtime.meeting import Members
from dynamiccl.runtime.operators import Operator, device_type_of
from dynamiccl.runtime.torch_api import Boxed

# Up to this size, handing a synchronous call to another thread would be a good part of its time.
INLINE_NBYTES = 4 << 20


class GlooEngine(Group):
    def __init__(self, job: Job, members: Members, store: dist.Store, backend: Any) -> None:
        self._network = Network(job, members, partial(torch_api.timeout_seconds, backend))
        super().__init__(job, members, store, backend, self._network)
        self._size = members.size
        self._plans, self._watches = Lane(job.pool), Lane(job.pool)
        self._held = 0

    def coasts(self, operator: Operator, args: tuple) -> bool:
        if not self.epochs.coasting or not (message := operator.read(self._size, *args)):
            return False
        for tensor in (
            message.inputs if message.inputs is message.outputs else (*message.inputs, *message.outputs)
        ):
            if not (tensor.is_cpu and tensor.is_contiguous()):
                return False
        with self.lock:
            if self._held or self.failure or not self.epochs.coasting:
                return False
            self.epochs.place(message.collective, message.nbytes)
        return True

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
                    return self._in_background(self._run_plan, call)
            elif is_async and device_type_of(args) == "cpu":
                # A CUDA call belongs to its thread's stream, so another thread cannot make it.
                self._held += 1
                modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
                return self._in_background(partial(self._release, *modes), call)
        if behind:
            self.drain(threading.TIMEOUT_MAX)
        if not placed:
            self._await_arm(call)

        if call.arm == STOCK:
            return self._start_stock(call, is_async)
        assert message is not None
        inline = message.nbytes <= INLINE_NBYTES and not torch_api.is_profiling()
        if inline and self._plans.claim():
            try:
                self._execute(call)
            finally:
                self._plans.release()
        else:
            self._in_background(self._run_plan, call, is_async=False)
        return torch_api.finished_work(call.result(self._size))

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
        # While coasting, every call counts, because `coasts` does not look at the reduction.
        if call.message and (self.epochs.coasting or call.message.understood()):
            call.arm, call.window, call.sample = self.place(call.message.collective, call.message.nbytes)
            call.executor = self.epochs.context

    def _await_arm(self, call: Call) -> None:
        if call.message:
            self.when_ready(partial(self._place, call), self._timeout_of(call))

    def _timeout_of(self, call: Call) -> float:
        return call.operator.timeout_seconds(call.args) or self.timeout_seconds()

    def _in_background(
        self, task: Callable[[Call, Outcome], Any], call: Call, is_async: bool = True
    ) -> Boxed:
        """Runs the task after the plans that are queued. Only an asynchronous call gets a Work."""
        outcome, trace = Outcome(), call.trace if torch_api.is_profiling() else None
        work = outcome.as_work(trace) if is_async or trace else None
        self._plans.submit(partial(task, call, outcome))
        if not is_async:
            outcome.wait()
        return work

    def _release(
        self, inference: bool, grad: bool, call: Call, outcome: Outcome
    ) -> Callable[[], None] | None:
        """A held call's turn has come. Stock must start it in the autograd modes of its caller's thread."""
        try:
            self._await_arm(call)
            if call.arm == STOCK:
                with torch.inference_mode(inference), torch.set_grad_enabled(grad):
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
        return partial(outcome.finish, call.result(self._size), None)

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

    def _start_stock(self, call: Call, is_async: bool) -> Boxed:
        work, start = self._issue(call)
        if not call.sample and not call.stand_ins:
            return work
        assert call.message is not None
        outcome = Outcome()
        if not is_async:
            self._watch(call, work, start, outcome)()
            outcome.wait()
            return torch_api.finished_work(call.result(self._size))
        # Gloo's reduce-scatter writes its output at every wait, so only one of us may wait for it.
        own = call.stand_ins or call.message.collective == "reduce_scatter"
        returned = outcome.as_work() if own else work
        self._watches.submit(partial(self._watch, call, work, start, outcome))
        return returned

    def _issue(self, call: Call) -> tuple[Boxed, float]:
        start = perf_counter()
        try:
            return call.start_on_stock(), start
        except Exception:
            if call.window:
                self.ended(call.window)
            raise

    def _watch(self, call: Call, boxed: Boxed, start: float, outcome: Outcome) -> Callable[[], None]:
        work = torch_api.unbox_work(boxed)
        try:
            with torch.inference_mode():
                work.wait()
            for view, copy in call.stand_ins:
                write(view, copy)
        except BaseException as error:
            if call.window:
                self.fail(error)
            if not isinstance(error, Exception):
                raise
            return partial(outcome.finish, None, error)
        self._record(call, start)
        return partial(outcome.finish, call.result(self._size) if call.message else _value(work), None)


def _value(work: dist.Work) -> Any:
    try:
        return work.get_future().value()
    except RuntimeError:  # some of Gloo's calls have no future
        return []
