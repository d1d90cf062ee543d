"""Every rank's side of a group's rounds: it reports its timed calls, and does as the coordinator says."""

from typing import TYPE_CHECKING

from dynamiccl.control.channel import Sender
from dynamiccl.control.clocks import machine
from dynamiccl.control.member import Member
from dynamiccl.control.messages import (
    Abort,
    Absent,
    Answer,
    CountCalls,
    Decided,
    Fence,
    Joined,
    LiftFence,
    Lost,
    Overrun,
    Present,
    RankReport,
    Request,
    Sendable,
)
from dynamiccl.control.round_coordinator import RoundCoordinator
from dynamiccl.control.watchdog import Watchdog
from dynamiccl.transport.sockets import CLOSED, PeerError
from dynamiccl.tuning.intervals import Batch, Decision, Span

if TYPE_CHECKING:
    from dynamiccl.control.agreement import Agreement


class RoundMember(Member):
    def __init__(self, agreement: "Agreement") -> None:
        super().__init__(
            agreement.context, agreement.members, agreement.directory, agreement.server, agreement.lock
        )
        self._agreement = agreement
        self.batch: Batch | None = None
        """The one whose round is under way."""
        self._unsent: RankReport | None = None
        self._watchdog = Watchdog(agreement, self)

    def report(self, batch: Batch) -> None:
        self.batch, status = batch, None
        with self.context.guard():
            status = self._agreement.status()
        times = tuple((sample.arrival, sample.start, sample.finish) for sample in batch.timed)
        report = RankReport(
            self.members.rank, batch.digest, times, machine("time"), status, self.context.fallback
        )
        self.expect_peers()  # a call cannot end before every rank has made it
        if self._joined:
            self.send(report)
        else:
            self._unsent = report

    def stop(self) -> None:
        self.batch = None
        super().stop()
        self._agreement.stay_on_stock()

    def receive(self, sender: Sender, message: Sendable) -> None:
        agreement, rank = self._agreement, self.members.rank
        match message:
            case Decided():
                self.batch, self.context.patient = None, True
                agreement.deliver(_decision(message))
            case Request(body=Fence()):
                self.send(Answer(rank, message.number, agreement.fence()))
            case LiftFence():
                agreement.lift_fence()
            case Overrun():
                agreement.allow_overrun(message.calls)
            case Lost():
                self._lose_decisions(message)
            case Abort():
                self.batch = None
                agreement.abort(message.index, message.text, message.disconnect)
            case CountCalls():
                count = min(message.count, agreement.digests.count)
                self.send(
                    Present(rank, message.number, agreement.made, count, agreement.digests.after(count))
                )
            case Absent():
                self._watchdog.hear(message)
            case _:
                super().receive(sender, message)
                if isinstance(message, Joined) and (report := self._unsent):
                    self._unsent = None
                    self.send(report)

    def _new_coordinator(self) -> RoundCoordinator:
        return RoundCoordinator(self, self._agreement)

    def _lose_coordinator(self) -> None:
        if self._agreement.fenced or self._agreement.intervals.started:
            self._lose_decisions(Lost((0,), CLOSED))
        else:  # no rank can have had a decision, so stock will show what happened
            self.stop()

    def _lose_decisions(self, lost: Lost) -> None:
        self.batch = None
        self._agreement.lose_decisions(PeerError(lost.peers, lost.problem))

    def _after_leaving(self) -> None:
        super()._after_leaving()
        # The coordinator warns of members that never came. If it never came itself, the next rank does.
        if self.members.rank == 1 and self._agreement.missed_calls and not self.rendezvous.found:
            self.excuses.explain_coordinator(self.members.ranks[0])

    def _tick(self) -> None:
        with self.lock:
            super()._tick()
            if not self._closed:
                self._watchdog.tick()
                self._agreement.tick()


def _decision(message: Decided) -> Decision:
    arms = {(collective, size): arm for collective, size, arm, _ in message.arms}
    best = {(collective, size): arm for collective, size, _, arm in message.arms}
    return Decision(Span(*message.timed), Span(*message.untimed), arms, best, message.default)
