"""Times a group's waiting calls out, and has a long wait looked into: peers may have made other calls."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING

from dynamiccl.control.messages import Absent, Waiting
from dynamiccl.control.roll_call import ANSWER_SECONDS
from dynamiccl.transport.sockets import CLOSED, PeerError

if TYPE_CHECKING:
    from dynamiccl.control.agreement import Agreement
    from dynamiccl.control.member import Member

STALL_SECONDS = 1.0


@dataclass
class Wait:
    """A call whose timeout is running."""

    index: int
    since: float
    seconds: float
    suspects: list[int]
    """The peers that its plan waits for. Empty if it has not begun."""
    starts_after: int = 0
    """Stock would not start it until every rank had made this many calls."""
    describe: Callable[[list[int]], str] | None = None
    """The error's text, given the ranks to blame, if it is not the usual one."""


class Watchdog:
    """Its methods run on the control thread, under the group's lock."""

    def __init__(self, agreement: "Agreement", member: "Member") -> None:
        self._agreement, self._member = agreement, member
        self._asked = self._excused = 0.0
        self._expired: int | None = None
        """The call whose timeout has run out, while the coordinator finds whom to blame."""

    def tick(self) -> None:
        agreement, now = self._agreement, perf_counter()
        waits = agreement.waits()
        expired = self._first_expired(waits)
        stalled = waits and now - max(waits[0].since, self._asked) > STALL_SECONDS
        if not (agreement.fenced or agreement.intervals.started):
            # The calls need nothing of ours yet, so stock can time them out or report the loss.
            if expired or (stalled and agreement.disconnected_peers(agreement.peers)):
                agreement.stop_waiting()
            self._asked = now if stalled else self._asked
        elif expired and self._expired == expired.index and now - self._asked > 3 * ANSWER_SECONDS:
            self._time_out(expired, [0])
        elif expired and not self._member.connected:
            self._time_out(expired, [])
        elif (expired and self._expired != expired.index) or (stalled and not expired):
            self._asked, self._expired = now, expired.index if expired else None
            self._member.send(Waiting(agreement.members.rank, (expired or waits[0]).index, bool(expired)))

    def hear(self, answer: Absent) -> None:
        agreement, index, absent, made, expired = (
            self._agreement,
            answer.index,
            list(answer.peers),
            answer.made,
            answer.expired,
        )
        waits = [wait for wait in agreement.waits() if wait.index == index]
        if expired:
            self._expired = None
        if waits and (closed := agreement.disconnected_peers(absent)):
            agreement.fail(PeerError(closed, CLOSED), index)
        elif expired and (wait := self._first_expired(waits)):
            unstarted = made is not None and made < wait.starts_after
            if (absent or wait.suspects) and not unstarted:
                self._time_out(wait, absent)
            else:  # under stock it would have ended, or be queued behind calls whose own timeouts run
                self._excused = perf_counter()

    def _first_expired(self, waits: list[Wait]) -> Wait | None:
        now = perf_counter()
        return next((wait for wait in waits if now - max(wait.since, self._excused) > wait.seconds), None)

    def _time_out(self, wait: Wait, absent: list[int]) -> None:
        """As under stock, a timeout ends every call of the group."""
        blamed = absent or wait.suspects
        error = PeerError(blamed, f"did not answer within {wait.seconds:g} s: timed out")
        self._agreement.fail(error, disconnect=True, text=wait.describe and wait.describe(blamed))
