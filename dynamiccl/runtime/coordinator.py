"""The first rank's side of a group's agreement. Only it decides, so every rank hears the same.

1. Members join, and each reports its window when that has ended.
2. With all reports in, a round runs on a thread of the pool. It may put requests to the members.
3. Where calls may have overrun the epoch, the first request is a fence. Each member says how many did, and
   lets no more pass. All then make up the highest count, so the next epoch starts at one call everywhere.
4. The round ends with a decision, or with the word to stay on stock.
"""

import os
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dynamiccl.runtime.control import Inbox, Sender
from dynamiccl.runtime.job import Trouble
from dynamiccl.runtime.leader import Leader
from dynamiccl.runtime.rendezvous import NOT_ENABLED, Rendezvous
from dynamiccl.runtime.roll_call import RollCall
from dynamiccl.runtime.sockets import CLOSED, MISMATCH, PeerError

if TYPE_CHECKING:
    from dynamiccl.runtime.group import Group
    from dynamiccl.runtime.member import Member

# A member that cannot answer, because its GIL is taken, may be waiting for a call that a fence holds up.
FENCE_SECONDS = 0.5


class _RoundEndedError(Exception):
    """The members have been told why."""


class Coordinator(Inbox):
    def __init__(self, group: "Group", member: "Member", rendezvous: Rendezvous) -> None:
        self._group, self._job, self._members, self.lock = group, group.job, group.members, group.lock
        self._member, self._rendezvous = member, rendezvous
        self.channel = 1 + int.from_bytes(os.urandom(6))
        member.endpoint.router.inboxes[self.channel] = self
        self._answered = threading.Condition(self.lock)
        self._senders: dict[int, Sender] = {}
        self._hosts: dict[int, str] = {}
        self._settings: dict[str, Any] = {}
        self._departed: set[int] = set()
        self._reports: dict[int, dict] = {}
        self._number = 0
        self._asked: dict[int, float] = {}
        self._answers: dict[int, tuple[Any, float]] = {}
        self._leader: Leader | None = None
        self._roll_call: RollCall | None = None
        self._leading = self._committed = self._ended = False

    def ask(self, requests: Mapping[int, Any], seconds: float | None = None) -> dict[int, Any]:
        """Has these ranks serve their requests at the same time. Returns the answers that come in time."""
        with self.lock:
            self._number, self._answers = self._number + 1, {}
            for rank in () if self._ended else sorted(requests, reverse=True):
                self._asked[rank] = time.perf_counter()
                self._send([rank], "request", number=self._number, request=requests[rank])
            self._answered.wait_for(lambda: self._ended or len(self._answers) == len(requests), seconds)
            if self._ended:
                raise _RoundEndedError
            return {rank: value for rank, (value, _) in self._answers.items()}

    def exchange(self, rank: int) -> tuple[float, Any, float]:
        """When the rank was last asked, its answer, and when that came."""
        return self._asked[rank], *self._answers[rank]

    def give_up(self, trouble: Trouble | None) -> None:
        """Sends the group to stock for good. Trouble is announced, and spreads to other groups."""
        with self.lock:
            if not self._ended:
                if self._leader and trouble:
                    self._leader.failed = True
                name = self._leader.name if self._leader else None
                self._end("stock", trouble=trouble and self._job.give_up(name, trouble))

    def tick(self, overdue: bool) -> None:
        """`overdue` says that the time for joining is up."""
        if overdue and not self._ended and self._missing():
            self._job.pool.submit(self._warn_of_missing)
            self.give_up(None)
        if self._roll_call and self._roll_call.is_over():
            self._close_roll_call()

    def close(self) -> None:
        """Call it without the lock."""
        with self.lock:
            missed = self._group.missed_calls and not self._group.excused
            self._ended = True
            self._answered.notify_all()
            idle = self._answered.wait_for(lambda: not self._leading, FENCE_SECONDS)
        if missed:
            self._warn_of_missing()
        if self._leader and idle:
            self._leader.finish(self._group.epochs.window)

    def on_join(self, sender: Sender, rank: int, settings: dict[str, Any], host: str) -> None:
        if rank in self._senders:
            return
        self._senders[rank], self._hosts[rank] = sender, host
        self._settings = self._settings or settings
        if not self._missing():
            self._rendezvous.end(complete=True)
        if self._ended:
            return self._send([rank], "stock", trouble=None)
        self._send([rank], "joined")
        if odd := [name for name, value in self._settings.items() if settings.get(name) != value]:
            first, other = self._members.ranks[0], self._members.ranks[rank]
            self._group.excused = True
            self._job.warn(
                f"running on stock, because rank {other} has {settings.get(odd[0])!r} as dynamiccl's "
                f"{odd[0]}, but rank {first} has {self._settings[odd[0]]!r}"
            )
            self.give_up(None)

    def on_report(self, sender: Sender, rank: int, report: dict) -> None:
        self._reports[rank] = report
        if len(self._reports) == self._members.size and not self._ended:
            reports, self._reports = [report for _, report in sorted(self._reports.items())], {}
            if odd := [rank for rank, each in enumerate(reports) if each["digest"] != reports[0]["digest"]]:
                return self._group.fail(PeerError(odd, MISMATCH), disconnect=True)
            self._leading = True
            self._job.pool.submit(lambda: self._round(reports), urgent=self._group.holds_calls)

    def on_answer(
        self,
        sender: Sender,
        rank: int,
        number: int,
        value: Any = None,
        trouble: list | None = None,
        lost: list | None = None,
    ) -> None:
        if trouble:
            self.give_up(Trouble(*trouble))
        elif lost:
            self._lose(*lost)
        elif number == self._number:
            self._answers[rank] = value, time.perf_counter()
            self._answered.notify_all()

    def on_abort(self, sender: Sender, rank: int, index: int, text: str, disconnect: bool) -> None:
        self._departed.add(rank)
        if not self._committed and not disconnect:
            self.give_up(None)
        self._end("abort", index=index, text=text, disconnect=disconnect)

    def on_leave(self, sender: Sender, rank: int) -> None:
        self._lose([rank], CLOSED)

    def on_disconnected(self, sender: Sender) -> None:
        if ranks := [rank for rank, each in self._senders.items() if each is sender]:
            self._departed.update(ranks)
            self._lose(ranks, CLOSED)

    def on_waiting(self, sender: Sender, rank: int, index: int, expired: bool) -> None:
        if self._roll_call is None:
            number = int.from_bytes(os.urandom(4))
            self._roll_call = RollCall(number, self._senders.keys() - self._departed)
            self._roll_call.waiting[rank] = index, expired
            self._send(self._roll_call.asked, "roll_call", number=number, count=self._group.history.count)
        else:
            self._roll_call.waiting[rank] = index, expired

    def on_present(
        self, sender: Sender, rank: int, number: int, made: int, at: int, digest: int | None
    ) -> None:
        if (roll_call := self._roll_call) and number == roll_call.number:
            roll_call.made[rank], own = made, self._group.history.digest_after(at)
            if None not in (digest, own) and digest != own:
                self._roll_call = None
                self._group.fail(PeerError([rank], MISMATCH), disconnect=True)
            elif roll_call.is_over():
                self._close_roll_call()

    def _close_roll_call(self) -> None:
        roll_call, self._roll_call = self._roll_call, None
        assert roll_call is not None
        least_made = roll_call.least_made()
        for rank, (index, expired) in roll_call.waiting.items():
            absent = roll_call.absent(index)
            if expired and self._leading and not absent:
                self.give_up(Trouble("a round that outlasted a call's timeout"))
            self._send([rank], "absent", index=index, peers=absent, made=least_made, expired=expired)

    def _missing(self) -> list[int]:
        return [rank for rank in range(self._members.size) if rank not in self._senders]

    def _warn_of_missing(self) -> None:
        if missing := self._missing():
            self._group.excused, rank, excuse = True, self._members.ranks[missing[0]], None
            with suppress(OSError, RuntimeError):
                excuse = self._group.excuse_of(rank)
            if not (excuse and excuse.announced):
                reason = f"of {excuse.reason}" if excuse else f"rank {rank} {NOT_ENABLED}"
                self._job.warn(f"running on stock, because {reason}")

    def _send(self, ranks: Iterable[int], kind: str, /, **fields: Any) -> None:
        # This rank last: it may act at once, and exit.
        for rank in sorted(ranks, reverse=True):
            self._senders[rank].send(-self.channel, kind, **fields)

    def _end(self, kind: str, /, **fields: Any) -> None:
        """No decision follows this message."""
        self._ended = True
        self._rendezvous.end()
        self._answered.notify_all()
        self._send(self._senders, kind, **fields)

    def _lose(self, peers: list[int], problem: str) -> None:
        if not self._committed:
            self.give_up(None)  # every call so far has gone to stock, which will show what happened
        elif not self._ended:
            self._end("lost", peers=peers, problem=problem)

    def _fence(self) -> int:
        """Returns how many calls overran."""
        everyone = range(self._members.size)
        requests = {rank: {"fence": None} for rank in everyone}
        while len(counts := self.ask(requests, FENCE_SECONDS)) < len(requests):
            with self.lock:
                self._send(everyone, "overrun", calls=None)
                self._answered.wait_for(lambda: self._ended, FENCE_SECONDS)
        with self.lock:
            if self._ended:
                raise _RoundEndedError
            self._committed = True
            if calls := max(counts.values()):
                self._send(everyone, "overrun", calls=calls)
        return calls

    def _round(self, reports: list[dict]) -> None:
        try:
            if self._leader is None:
                hosts = tuple(host for _, host in sorted(self._hosts.items()))
                self._leader = Leader(self._job, self._members, hosts, self, self._group.supplier)
            if troubles := [Trouble(*report["trouble"]) for report in reports if report["trouble"]]:
                return self.give_up(max(troubles, key=lambda trouble: trouble.announced))
            if (window := self._member.window) is None:
                raise _RoundEndedError
            overran = self._fence() if self._group.overruns or not self._committed else 0
            decision = self._leader.lead(window, reports, quiet=window.quiet and not overran)
            arms = [[*key, arm, decision.best[key]] for key, arm in decision.arms.items()]
            data = {
                "window": decision.window,
                "tail": decision.tail,
                "arms": arms,
                "default": decision.default,
            }
            with self.lock:
                if not self._ended:
                    self._leading = False
                    self._send(self._senders, "decision", decision=data)
                    return
        except _RoundEndedError:
            pass
        except BaseException as error:  # a policy may even call sys.exit
            self.give_up(self._job.trouble_of(error))
        finally:
            with self.lock:
                self._leading = self._leading and not self._ended
                self._answered.notify_all()
