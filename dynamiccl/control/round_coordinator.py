"""The first rank's side of a group's rounds. Only it decides, so every rank hears the same.

1. Each member reports when an interval's timed calls have ended.
2. With all reports in, a round runs on a thread of the pool. It may put requests to the members.
3. Where calls may have overrun the interval, the first request is a fence. Each member says how many did, and
   lets no more pass. All then make up the highest count, so the next interval starts at one call everywhere.
4. The round ends with a decision, or with the word to stay on stock.
"""

import os
from typing import TYPE_CHECKING, Protocol

from dynamiccl.control.channel import Sender
from dynamiccl.control.coordinator import Coordinator, EndedError
from dynamiccl.control.messages import (
    Abort,
    Absent,
    CountCalls,
    Decided,
    Fallback,
    Fence,
    LiftFence,
    Lost,
    Overrun,
    Present,
    RankReport,
    Sendable,
    Waiting,
)
from dynamiccl.control.roll_call import RollCall
from dynamiccl.transport.sockets import MISMATCH, PeerError
from dynamiccl.tuning.intervals import Batch, Decision

if TYPE_CHECKING:
    from dynamiccl.control.agreement import Agreement
    from dynamiccl.control.round_member import RoundMember

# A member that cannot answer, because its GIL is taken, may be waiting for a call that a fence holds up.
FENCE_SECONDS = 0.5


class Decider(Protocol):
    def decide(self, batch: Batch, reports: list[RankReport], paused: bool) -> Decision:
        """`paused` says that no call runs until the decision."""

    def suspend(self, reason: str) -> None:
        """Something has failed, and no round will follow."""

    def finish(self, batch: Batch) -> None:
        """The group has closed. These are the calls that no round covered."""


class RoundCoordinator(Coordinator):
    def __init__(self, member: "RoundMember", agreement: "Agreement") -> None:
        super().__init__(member)
        self._member, self._agreement = member, agreement
        self._reports: dict[int, RankReport] = {}
        self._decider: Decider | None = None
        self._roll_call: RollCall | None = None
        self._in_round = False
        self._committed = False
        """Some rank may be waiting for a decision, and can no longer go to stock by itself."""

    def give_up(self, fallback: Fallback | None) -> None:
        with self.lock:
            if fallback and self._decider and not self._ended:
                self._decider.suspend(fallback.reason)
            super().give_up(fallback)

    def tick(self, overdue: bool) -> None:
        super().tick(overdue)
        if self._roll_call and self._roll_call.is_over():
            self._close_roll_call()

    def close(self) -> None:
        with self.lock:
            missed = self._agreement.missed_calls and not self._excuses.told
            super().close()
            idle = self._changed.wait_for(lambda: not self._in_round, FENCE_SECONDS)
        if missed:
            self._explain_missing()
        if self._decider and idle:
            self._decider.finish(self._agreement.intervals.batch)

    def receive(self, sender: Sender, message: Sendable) -> None:
        match message:
            case RankReport():
                self._gather(message)
            case Abort():
                self._departed.add(message.rank)
                if not self._committed and not message.disconnect:
                    self.give_up(None)
                self._end(message)
            case Waiting():
                self._call_roll(message)
            case Present():
                self._note_present(message)
            case _:
                super().receive(sender, message)

    def _lose(self, lost: Lost) -> None:
        if not self._committed:
            self.give_up(None)  # every call so far has gone to stock, which will show what happened
        elif not self._ended:
            self._end(lost)

    def _gather(self, report: RankReport) -> None:
        self._reports[report.rank] = report
        if len(self._reports) == self.members.size and not self._ended:
            reports, self._reports = [report for _, report in sorted(self._reports.items())], {}
            if odd := [each.rank for each in reports if each.digest != reports[0].digest]:
                return self._agreement.fail(PeerError(odd, MISMATCH), disconnect=True)
            self._in_round = True
            self.context.pool.submit(lambda: self._round(reports), urgent=self._agreement.holds_calls)

    def _round(self, reports: list[RankReport]) -> None:
        try:
            self._decider = self._decider or self._agreement.new_decider(self)
            if fallbacks := [report.fallback for report in reports if report.fallback]:
                return self.give_up(max(fallbacks, key=lambda fallback: fallback.announced))
            if (batch := self._member.batch) is None:
                raise EndedError
            own = reports[0].clock
            self.read_clocks(each.rank for each in reports[1:] if not own or each.clock != own)
            overran = self._fence() if self._agreement.overruns or not self._committed else 0
            decision = self._decider.decide(batch, reports, paused=batch.paused and not overran)
            arms = tuple((*key, arm, decision.best[key]) for key, arm in decision.arms.items())
            with self.lock:
                if not self._ended:
                    self._in_round = False
                    self._send(
                        self._senders, Decided(decision.timed, decision.untimed, arms, decision.default)
                    )
        except EndedError:
            pass
        except BaseException as error:  # a policy may even call sys.exit
            self.give_up(self.context.fallback_for(error))
        finally:
            with self.lock:
                self._in_round = self._in_round and not self._ended
                self._changed.notify_all()

    def _fence(self) -> int:
        """Returns how many calls overran."""
        everyone = range(self.members.size)
        while len(counts := self.ask(dict.fromkeys(everyone, Fence()), FENCE_SECONDS)) < len(everyone):
            with self.lock:
                self._send(everyone, LiftFence())
                self._changed.wait_for(lambda: self._ended, FENCE_SECONDS)
        with self.lock:
            if self._ended:
                raise EndedError
            self._committed = True
            if calls := max(counts.values()):
                self._send(everyone, Overrun(calls))
        return calls

    def _call_roll(self, waiting: Waiting) -> None:
        roll_call = self._roll_call or RollCall(
            int.from_bytes(os.urandom(4)), self._senders.keys() - self._departed
        )
        roll_call.waiting[waiting.rank] = waiting.index, waiting.expired
        if self._roll_call is None:
            self._roll_call = roll_call
            self._send(roll_call.asked, CountCalls(roll_call.number, self._agreement.digests.count))

    def _note_present(self, present: Present) -> None:
        if (roll_call := self._roll_call) and present.number == roll_call.number:
            roll_call.made[present.rank], own = present.made, self._agreement.digests.after(present.at)
            if None not in (present.digest, own) and present.digest != own:
                self._roll_call = None
                self._agreement.fail(PeerError([present.rank], MISMATCH), disconnect=True)
            elif roll_call.is_over():
                self._close_roll_call()

    def _close_roll_call(self) -> None:
        roll_call, self._roll_call = self._roll_call, None
        assert roll_call is not None
        least_made = roll_call.least_made()
        for rank, (index, expired) in roll_call.waiting.items():
            absent = roll_call.absent(index)
            if expired and self._in_round and not absent:
                self.give_up(Fallback("a round that outlasted a call's timeout"))
            self._send([rank], Absent(index, tuple(absent), least_made, expired))
