"""What every tuned group does, whatever its backend: count calls, take decisions in, fail, and close."""

import math
import threading
from contextlib import suppress
from time import perf_counter
from typing import Any

import torch.distributed as dist

from dynamiccl.plans.plan import ROOTED
from dynamiccl.plans.stock import STOCK
from dynamiccl.runtime import torch_api
from dynamiccl.runtime.epochs import Epochs, History, Sample, Window
from dynamiccl.runtime.job import Job, Trouble
from dynamiccl.runtime.leader import Supplier
from dynamiccl.runtime.member import Member
from dynamiccl.runtime.rendezvous import Directory, Members
from dynamiccl.runtime.sockets import CLOSED, PeerError
from dynamiccl.runtime.watchdog import Wait
from dynamiccl.tuning.messages import Decision

# The end of a rooted call does not show that every rank has made it, so the first window is a later one.
ROOTED_CALLS_BEFORE_WINDOW = 8
# Ranks agree within milliseconds, unless something is wrong. Then the job goes on, and tuning starts later.
PATIENCE_SECONDS = 0.5
LAST_ROUND_SECONDS = 1.0

Placed = tuple[str, Window | None, Sample | None]


class Group:
    """Subclasses take `lock`, see that `ready()` holds, `place` the call, and say when it has `ended`.

    All but `settle` and `close` need the lock.
    """

    overruns = False
    """Calls may go to stock for want of a decision in any epoch, and not only before the first."""
    holds_calls = False
    """Calls wait for decisions, so a round is urgent."""

    def __init__(
        self, job: Job, members: Members, directory: Directory, backend: Any, supplier: Supplier
    ) -> None:
        self.job, self.members, self.directory = job, members, directory
        self.backend, self.supplier = backend, supplier
        self.peers = [rank for rank in range(members.size) if rank != members.rank]
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.epochs, self.history = Epochs(), History()
        self.member: Member | None = None
        self.on_stock = False
        """For good, from the end of the current epoch."""
        self.fenced = False
        """The coordinator knows how many calls overran, so no more may."""
        self.excused = False
        """The user has been told why the group stays on stock."""
        self.failure: str | None = None
        """Why no more decisions will come."""
        self.failed_index: float = math.inf
        """The first call that cannot run as a plan."""
        self.retired = False
        """The script has destroyed the group, so any call that it still makes goes to stock."""
        self.abandoned = False
        """The process is exiting. As under stock, the calls that are under way neither end nor fail."""
        self._waiting_since: float | None = None
        self._rooted_calls = 0

    @property
    def made(self) -> int:
        """How many calls the job has made."""
        return self.history.count

    @property
    def missed_calls(self) -> bool:
        """Whether calls went to stock because the ranks had not agreed."""
        return bool(self.epochs.window.overrun) and not self.epochs.started

    @property
    def busy(self) -> bool:
        """Whether a call is in our hands."""
        return False

    @property
    def blocks_a_caller(self) -> bool:
        """Whether a thread is waiting in a synchronous call of ours. It needs no lock."""
        return False

    def timeout_seconds(self) -> float:
        return torch_api.timeout_seconds(self.backend)

    def patience_seconds(self) -> float:
        """How long calls wait for a decision before they overrun."""
        raise NotImplementedError

    def coasts(self, operator: Any, args: tuple) -> bool:
        """A short cut: true if the call has been counted, and needs nothing more than to go to stock."""
        return False

    def waits(self) -> list[Wait]:
        return []

    def disconnected_peers(self, peers: list[int]) -> list[int]:
        """Those that the backend itself can no longer reach."""
        return []

    def ready(self) -> bool:
        """Whether the next call can be placed without waiting."""
        if self.epochs.ready() or self.on_stock or self.failure:
            return True
        self._waiting_since = self._waiting_since or perf_counter()
        if self.fenced or perf_counter() - self._waiting_since < self.patience_seconds():
            return False
        self.epochs.allowed = math.inf
        self.job.patient = self.job.patient and self.epochs.started
        return True

    def place(self, collective: str, nbytes: int) -> Placed:
        """The call's arm, the window to pass to `ended` if there is one, and its sample if it is timed."""
        if not (self.member or self.on_stock):
            self._start()
        if not self.epochs.ready():
            if self.on_stock:
                return STOCK, None, None
            raise dist.DistBackendError(self.failure)
        if collective in ROOTED and self._rooted_calls < ROOTED_CALLS_BEFORE_WINDOW:
            self._rooted_calls += 1
            self.epochs.window.tail.append((collective, nbytes))
            return STOCK, None, None
        self._rooted_calls = ROOTED_CALLS_BEFORE_WINDOW
        arm, window, sample = self.epochs.place(collective, nbytes)
        if arm == STOCK and sample is None:
            return STOCK, None, None
        window.running += 1
        window.digest = self.history.digest
        return arm, window, sample

    def ended(self, window: Window) -> None:
        window.running -= 1
        if window.closed and not window.running and self.member and not (self.failure or self.on_stock):
            self._waiting_since = None  # until now the wait was for the job's own calls
            self.member.report(window)
            self.wake()

    def wake(self) -> None:
        """Something that calls wait for may have changed."""
        self.changed.notify_all()

    def tick(self) -> None:
        if self._waiting_since:
            self.wake()
        if self.on_stock and self.epochs.spent and not self.busy and (member := self.member):
            self.member = None
            self.job.pool.submit(member.close)

    def fence(self) -> int:
        self.fenced, self.epochs.allowed = True, self.epochs.overrun
        return self.epochs.overrun

    def allow_overrun(self, calls: int | None, impatient: bool = False) -> None:
        """Exactly this many calls overrun the epoch. None lifts the fence instead."""
        if calls is None:
            self.fenced = False
            self.epochs.allowed = math.inf if impatient else self.epochs.allowed
        else:
            self.epochs.allowed = calls
        self.wake()

    def deliver(self, decision: Decision) -> None:
        self.epochs.deliver(decision, self.supplier.context)
        self.fenced, self._waiting_since = False, None
        self.wake()

    def stay_on_stock(self) -> None:
        self.on_stock, self._waiting_since = True, None
        self.epochs.end_overrun()
        self.supplier.interrupt()
        self.wake()

    def lose_decisions(self, error: PeerError) -> None:
        """Calls that have their arm go on: a peer may leave after its last call."""
        self.abort(math.inf, self._describe(error), disconnect=False)

    def fail(
        self, error: BaseException, index: int = 0, disconnect: bool = False, text: str | None = None
    ) -> None:
        """Fails the plans from this call on, here and on the peers. `disconnect` fails stock's calls too."""
        if index < self.failed_index or disconnect:
            text = text or self._describe(error)
            if self.member:
                self.member.send("abort", index=index, text=text, disconnect=disconnect)
            self.abort(index, text, disconnect)

    def abort(self, index: float, text: str, disconnect: bool) -> None:
        if index < self.failed_index or self.failure is None:
            self.failure, self.failed_index = text, index
        self._waiting_since = None
        self.supplier.interrupt()
        self.wake()

    def excuse(self, error: BaseException, warn: bool) -> None:
        """Says why this rank cannot join: to the user, or in the store for the coordinator to pass on."""
        trouble = self.job.trouble_of(error)
        if warn:
            self.excused = True
            self.job.warn(f"running on stock, because of {trouble.reason}", once="running on stock")
        with suppress(OSError, RuntimeError):
            self.directory.set(f"excuse/{self.job.rank}", Trouble(trouble.reason, announced=warn))

    def excuse_of(self, rank: int) -> Trouble | None:
        excuse = self.directory.get(f"excuse/{rank}")
        return excuse and Trouble(*excuse)

    def settle(self, patience_seconds: float) -> bool:
        """Waits for the calls under way, until they have made no progress for this long."""
        raise NotImplementedError

    def close(self, wait: bool) -> None:
        """Fails the calls that are still under way. With `wait`, the last round may end first."""
        with self.changed:
            if wait and (self.epochs.started or self.job.ranks_join):
                ended = self.changed.wait_for(
                    lambda: not (self.member and self.member.window), LAST_ROUND_SECONDS
                )
                self.job.ranks_join &= ended or self.epochs.started
            self.fail(PeerError([self.members.rank], CLOSED), self._first_unfinished())
            self.changed.wait_for(lambda: not self.busy, LAST_ROUND_SECONDS)
            member, self.member = self.member, None
        if member:
            member.close()
        self.backend = None  # or its threads and sockets would wait for the garbage collector

    def _first_unfinished(self) -> int:
        return self.history.count

    def _describe(self, error: BaseException) -> str:
        if not isinstance(error, PeerError):
            error = PeerError([self.members.rank], f"failed with {type(error).__name__}: {error}")
        names = ", ".join(f"rank {self.members.ranks[peer]}" for peer in error.peers)
        return f"dynamiccl: {names or 'a peer'} {error.problem}"

    def _start(self) -> None:
        try:
            self.member = Member(self)
            self.member.start()
        except Exception as error:
            self.excuse(error, warn=self.members.rank == 0)
            self.job.trouble = self.job.trouble_of(error)._replace(announced=True)
            self.stay_on_stock()
