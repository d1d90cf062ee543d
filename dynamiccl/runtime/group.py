"""What every tuned group does, whatever its backend: count calls, hold rounds, fail together, and close."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from dynamiccl.plans.plan import ROOTED
from dynamiccl.plans.stock import STOCK
from dynamiccl.runtime import torch_api
from dynamiccl.runtime.agreement import Supplier, run_round
from dynamiccl.runtime.control import CLOSED, Control
from dynamiccl.runtime.epochs import Epochs, Sample, Window
from dynamiccl.runtime.leader import Leader
from dynamiccl.runtime.meeting import Meeting, Members, UnreachableError
from dynamiccl.runtime.sockets import PeerError
from dynamiccl.tuning.messages import Decision

if TYPE_CHECKING:
    from dynamiccl.runtime.job import Job

# The end of a rooted call does not show that every rank has made it, so we would rather meet after another.
ROOTED_CALLS_BEFORE_MEETING = 8
LAST_ROUND_SECONDS = 1.0
LOOK_SECONDS = 0.2
MOST_NAMED = 8


class Group:
    """Subclasses take `lock`, see that `ready()` holds, `place` the call, and say when it has `ended`."""

    def __init__(
        self, job: "Job", members: Members, store: dist.Store, backend: Any, supplier: Supplier
    ) -> None:
        self.job, self.members, self.backend, self.supplier = job, members, backend, supplier
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.failure: str | None = None
        self.epochs = Epochs()
        self._on_stock = False
        """For good, from the end of the current epoch."""
        self._round_error: Exception | None = None
        self._rooted_calls = 0
        self._meeting: Meeting | None = Meeting(members, store, job.options_for(members.backend).shared())
        self._control: Control | None = None
        self._leader: Leader | None = None
        self._in_round = False
        self._failing = threading.RLock()

    def timeout_seconds(self) -> float:
        return torch_api.timeout_seconds(self.backend)

    def coasts(self, operator: Any, args: tuple) -> bool:
        """A short cut: true if the call has been counted, and needs nothing more than to go to stock."""
        return False

    def ready(self) -> bool:
        """Whether the next call can be placed without waiting."""
        return self.epochs.ready() or self._on_stock or self.failure is not None

    def place(self, collective: str, nbytes: int) -> tuple[str, Window | None, Sample | None]:
        """The call's arm, the window to pass to `ended` if there is one, and its sample if it is timed."""
        if self.failure:
            raise dist.DistBackendError(self.failure)
        if not self.epochs.ready():
            return STOCK, None, None
        if self._meeting and collective in ROOTED and self._rooted_calls < ROOTED_CALLS_BEFORE_MEETING:
            self._rooted_calls += 1
            self.epochs.window.tail.append((collective, nbytes))
            return STOCK, None, None
        arm, window, sample = self.epochs.place(collective, nbytes)
        if arm == STOCK and sample is None:
            return STOCK, None, None
        window.running += 1
        return arm, window, sample

    def ended(self, window: Window) -> None:
        with self.lock:
            window.running -= 1
            if window.closed and not window.running and not self.failure:
                self._in_round = True
                self.job.pool.submit(partial(self._round, window))

    def when_ready(self, action: Callable[[], None], seconds: float) -> None:
        """Waits at most this long for a decision, and then acts under the lock. Call it without the lock."""
        deadline = time.monotonic() + seconds
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.ready() or self._round_error, min(seconds, LOOK_SECONDS))
                if self.ready():
                    return action()
            if self._round_error:
                raise self.fail(self._round_error)
            if self._control and (deserters := self._control.deserters()):
                raise self.fail(PeerError(deserters, CLOSED))
            if time.monotonic() > deadline:
                waiter = self._meeting or self._control
                awaited = list(waiter.awaited) if waiter else []
                raise self.fail(PeerError(awaited, f"did not answer within {seconds:g} s: timed out"))

    def fail(self, error: BaseException) -> Exception:
        """Fails every call from now on, here and on the peers. Returns the error for callers to raise."""
        with self._failing:
            if self.failure is None:
                self.sever()
                if isinstance(error, PeerError):
                    blamed, problem = error.peers, error.problem
                else:
                    blamed, problem = [self.members.rank], f"failed with {type(error).__name__}: {error}"
                if self._control:
                    blamed, problem = self._control.inquest(blamed, problem)
                names = ", ".join(f"rank {self.members.ranks[peer]}" for peer in blamed[:MOST_NAMED])
                with self.changed:
                    self.failure = f"dynamiccl: {names or 'a peer'} {problem}"
                    self.changed.notify_all()
        return dist.DistBackendError(self.failure)

    def sever(self) -> None:
        """Makes running calls fail at once, here and on the peers."""
        if self._meeting:
            self._meeting.cancel()

    def drain(self, seconds: float) -> None:
        """Waits for the calls that are under way."""

    def close(self, wait: bool) -> None:
        if wait and not self.failure:
            self.drain(self.timeout_seconds())
            with self.changed:
                self.changed.wait_for(lambda: not self._in_round, LAST_ROUND_SECONDS)
        with self.changed:
            complete = not self._in_round
            self.failure = self.failure or "dynamiccl: the process group was destroyed"
            self.changed.notify_all()
        if not (wait and complete):
            self.sever()
        if self._control:
            self._control.close()
        with self.changed:
            complete = self.changed.wait_for(lambda: not self._in_round, LAST_ROUND_SECONDS)
        self.drain(LAST_ROUND_SECONDS)
        self.abandon()
        if self._leader and complete:
            self._leader.finish(self.epochs.window)
        self._round_error = None  # its traceback would keep us, and so the backend's threads and sockets

    def abandon(self) -> None:
        """Closes this process's descriptors and does no more, as a forked child must."""
        for each in self._meeting, self._control:
            if each:
                each.abandon()

    def _round(self, window: Window) -> None:
        outcome: tuple[Decision, Any] | None = None
        try:
            control = self._control or self._meet(window)
            outcome = run_round(self.job, control, self.supplier, self._leader, window)
        except UnreachableError as error:
            if self.members.rank == 0 and not self.failure:
                self.job.warn(f"running on stock, because {error}")
        except Exception as error:
            # The tail needs nothing from this round, and a peer may leave after its last call.
            self._round_error = error
            if window.quiet:
                self.fail(error)
        with self.changed:
            if outcome:
                self.epochs.deliver(*outcome)
            self._on_stock, self._in_round = not (outcome or self._round_error), False
            self.changed.notify_all()

    def _meet(self, window: Window) -> Control:
        assert self._meeting is not None
        patience_seconds = self.timeout_seconds() if window.samples[0].collective in ROOTED else 0.0
        self._control, said = self._meeting.hold(patience_seconds)
        self._meeting = None
        if self.members.rank == 0:
            hosts = tuple(each["host"] for each in said)
            self._leader = Leader(self.job, self.members, hosts, self._control, self.supplier)
        return self._control
