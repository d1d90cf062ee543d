"""Times a group's waiting calls out, and has a long wait looked into: peers may have made other calls."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING

from dynamiccl.runtime.roll_call import ANSWER_SECONDS
from dynamiccl.runtime.sockets import CLOSED, PeerError

if TYPE_CHECKING:
    from dynamiccl.runtime.group import Group
    from dynamiccl.runtime.member import Member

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

    def __init__(self, group: "Group", member: "Member") -> None:
        self._group, self._member = group, member
        self._asked = self._excused = 0.0
        self._expired: int | None = None
        """The call whose timeout has run out, while the coordinator finds whom to blame."""

    def tick(self) -> None:
        group, now = self._group, perf_counter()
        waits = group.waits()
        expired = self._first_expired(waits)
        stalled = waits and now - max(waits[0].since, self._asked) > STALL_SECONDS
        if not (group.fenced or group.epochs.started):
            # The calls need nothing of ours yet, so stock can time them out or report the loss.
            if expired or (stalled and group.disconnected_peers(group.peers)):
                group.allow_overrun(None, impatient=True)
            self._asked = now if stalled else self._asked
        elif expired and self._expired == expired.index and now - self._asked > 3 * ANSWER_SECONDS:
            self._time_out(expired, [0])
        elif expired and not self._member.connected:
            self._time_out(expired, [])
        elif (expired and self._expired != expired.index) or (stalled and not expired):
            self._asked, self._expired = now, expired.index if expired else None
            self._member.send("waiting", index=(expired or waits[0]).index, expired=bool(expired))

    def hear(self, index: int, absent: list[int], made: int | None, expired: bool) -> None:
        """The coordinator's answer: who has not made the call, and how many calls every rank has."""
        group = self._group
        waits = [wait for wait in group.waits() if wait.index == index]
        if expired:
            self._expired = None
        if waits and (closed := group.disconnected_peers(absent)):
            group.fail(PeerError(closed, CLOSED), index)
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
        self._group.fail(error, disconnect=True, text=wait.describe and wait.describe(blamed))
