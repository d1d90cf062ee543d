"""One rank's state in a group's agreement: it counts calls, takes decisions in, fails, and closes."""

import math
import threading
from time import perf_counter
from typing import Any, Protocol

from dynamiccl.control.context import Context
from dynamiccl.control.coordinator import Coordinator
from dynamiccl.control.digests import Digests
from dynamiccl.control.member import Server
from dynamiccl.control.messages import Abort, RankStatus
from dynamiccl.control.rendezvous import Directory, Excuses, Members
from dynamiccl.control.round_coordinator import Decider
from dynamiccl.control.round_member import RoundMember
from dynamiccl.control.watchdog import Wait
from dynamiccl.debug import log_error
from dynamiccl.plans.stock import STOCK
from dynamiccl.transport.sockets import CLOSED, PeerError
from dynamiccl.tuning.intervals import Batch, Decision, Intervals, Sample

# Ranks agree within milliseconds, unless something is wrong. Then the job goes on, and tuning starts later.
PATIENCE_SECONDS = 0.5
LAST_ROUND_SECONDS = 1.0

Placed = tuple[str, Batch | None, Sample | None]


class RoundServer(Server, Protocol):
    setup: Any
    """What the next interval's arms need in order to run."""


class Agreement:
    """Subclasses take `lock`, see that `ready()` holds, `place` the call, and say when it has `ended`.

    All but `close` need the lock.
    """

    overruns = False
    """Calls may go to stock for want of a decision in any interval, and not only before the first."""
    holds_calls = False
    """Calls wait for decisions, so a round is urgent."""

    error_type: type[Exception] = RuntimeError
    """What a call raises if it cannot have its decision."""

    def __init__(self, context: Context, members: Members, directory: Directory, server: RoundServer) -> None:
        self.context, self.members, self.directory, self.server = context, members, directory, server
        self.peers = [rank for rank in range(members.size) if rank != members.rank]
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.intervals, self.digests = Intervals(), Digests()
        self.member: RoundMember | None = None
        self.on_stock = False
        """For good, from the end of the current interval."""
        self.fenced = False
        """The coordinator knows how many calls overran, so no more may."""
        self.failure: str | None = None
        """Why no more decisions will come."""
        self.failed_index: float = math.inf
        """The first call that cannot run as a plan."""
        self._waiting_since: float | None = None

    @property
    def made(self) -> int:
        """How many calls the job has made."""
        return self.digests.count

    @property
    def missed_calls(self) -> bool:
        """Whether calls went to stock because the ranks had not agreed."""
        return bool(self.intervals.overrun) and not self.intervals.started

    @property
    def busy(self) -> bool:
        """Whether a call is in our hands."""
        return False

    def status(self) -> RankStatus:
        raise NotImplementedError

    def new_decider(self, coordinator: Coordinator) -> Decider:
        raise NotImplementedError

    def patience_seconds(self) -> float:
        """How long calls wait for a decision before they overrun."""
        raise NotImplementedError

    def waits(self) -> list[Wait]:
        return []

    def disconnected_peers(self, peers: list[int]) -> list[int]:
        """Those that the backend itself can no longer reach."""
        return []

    def ready(self) -> bool:
        """Whether the next call can be placed without waiting."""
        if self.intervals.ready() or self.on_stock or self.failure:
            return True
        self._waiting_since = self._waiting_since or perf_counter()
        if self.fenced or perf_counter() - self._waiting_since < self.patience_seconds():
            return False
        self.intervals.allowed = math.inf
        self.context.patient = self.context.patient and self.intervals.started
        return True

    def place(self, collective: str, nbytes: int) -> Placed:
        """The call's arm, the batch to pass to `ended` if there is one, and its sample if it is timed."""
        if not (self.member or self.on_stock):
            self._start()
        if not self.intervals.ready():
            if self.on_stock:
                return STOCK, None, None
            raise self.error_type(self.failure)
        arm, batch, sample = self.intervals.place(collective, nbytes)
        if arm == STOCK and sample is None:
            return STOCK, None, None
        batch.running += 1
        batch.digest = self.digests.latest
        return arm, batch, sample

    def ended(self, batch: Batch) -> None:
        batch.running -= 1
        if batch.closed and not batch.running and self.member and not (self.failure or self.on_stock):
            self._waiting_since = None  # until now the wait was for the job's own calls
            self.member.report(batch)
            self.wake()

    def wake(self) -> None:
        """Something that calls wait for may have changed."""
        self.changed.notify_all()

    def tick(self) -> None:
        if self._waiting_since:
            self.wake()
        if self.on_stock and self.intervals.spent and not self.busy and (member := self.member):
            self.member = None
            self.context.pool.submit(member.close)

    def fence(self) -> int:
        self.fenced, self.intervals.allowed = True, self.intervals.overrun
        return self.intervals.overrun

    def lift_fence(self) -> None:
        self.fenced = False
        self.wake()

    def allow_overrun(self, calls: float) -> None:
        """Exactly this many calls overrun the interval."""
        self.intervals.allowed = calls
        self.wake()

    def stop_waiting(self) -> None:
        """Calls overrun until the next fence."""
        self.fenced = False
        self.allow_overrun(math.inf)

    def deliver(self, decision: Decision) -> None:
        self.intervals.deliver(decision, self.server.setup)
        self.fenced, self._waiting_since = False, None
        self.wake()

    def stay_on_stock(self) -> None:
        self.on_stock, self._waiting_since = True, None
        if self.member:
            self.member.stopped = True
        self.intervals.end_overrun()
        self.server.interrupt()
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
                self.member.send(Abort(self.members.rank, index, text, disconnect))
            self.abort(index, text, disconnect)

    def abort(self, index: float, text: str, disconnect: bool) -> None:
        if index < self.failed_index or self.failure is None:
            self.failure, self.failed_index = text, index
        self._waiting_since = None
        self.server.interrupt()
        self.wake()

    def close(self, wait: bool) -> None:
        """Fails the calls that are still under way. With `wait`, the last round may end first."""
        with self.changed:
            if wait and (self.intervals.started or self.context.ranks_join):
                ended = self.changed.wait_for(
                    lambda: not (self.member and self.member.batch), LAST_ROUND_SECONDS
                )
                self.context.ranks_join &= ended or self.intervals.started
            self.fail(PeerError([self.members.rank], CLOSED), self._first_unfinished())
            self.changed.wait_for(lambda: not self.busy, LAST_ROUND_SECONDS)
            member, self.member = self.member, None
        if member:
            member.close()

    def _first_unfinished(self) -> int:
        return self.digests.count

    def _describe(self, error: BaseException) -> str:
        if not isinstance(error, PeerError):
            log_error(error)
            error = PeerError([self.members.rank], f"failed with {type(error).__name__}: {error}")
        names = ", ".join(f"rank {self.members.ranks[peer]}" for peer in error.peers)
        return f"dynamiccl: {names or 'a peer'} {error.problem}"

    def _start(self) -> None:
        try:
            self.member = RoundMember(self)
            self.member.start()
        except Exception as error:
            excuses = (
                self.member.excuses if self.member else Excuses(self.context, self.directory, self.members)
            )
            excuses.give(error, warn=self.members.rank == 0)
            self.context.fallback = self.context.fallback_for(error, announced=True)
            self.stay_on_stock()
