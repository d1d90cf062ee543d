"""The first rank's side of a set of members: it lets them join, and puts requests to them."""

import os
import threading
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from dynamiccl.control.channel import Sender
from dynamiccl.control.clocks import Clocks
from dynamiccl.control.messages import (
    Answer,
    ClockReading,
    Disconnected,
    Fallback,
    Join,
    Joined,
    Leave,
    Lost,
    ReadClock,
    Request,
    Sendable,
    Stop,
)
from dynamiccl.debug import logger
from dynamiccl.transport.sockets import CLOSED

if TYPE_CHECKING:
    from dynamiccl.control.member import Member


LEAST_RETRY_SECONDS = 0.02


class EndedError(Exception):
    """The coordinator has stopped, and the members have been told why."""


class Coordinator:
    """`ask` and its like wait, so call them from a thread of the pool, or of your own, without the lock."""

    def __init__(self, member: "Member") -> None:
        self.context, self.members, self.lock = member.context, member.members, member.lock
        self._rendezvous, self._excuses = member.rendezvous, member.excuses
        self.channel = 1 + int.from_bytes(os.urandom(6))
        self.clocks = Clocks(self.members.size)
        self._changed = threading.Condition(self.lock)
        self._senders: dict[int, Sender] = {}
        self._hosts: dict[int, str] = {}
        self._settings: dict[str, Any] = {}
        self._departed: set[int] = set()
        self._number = 0
        self._answers: dict[int, Any] = {}
        self._ended = False

    @property
    def hosts(self) -> tuple[str, ...]:
        """The host name of each member that has joined."""
        return tuple(host for _, host in sorted(self._hosts.items()))

    @property
    def retry_seconds(self) -> float:
        """A connection between members that takes longer than this has lost a packet."""
        return LEAST_RETRY_SECONDS + 3 * max(self.clocks.round_trips)

    def ask(self, requests: Mapping[int, Sendable], seconds: float | None = None) -> dict[int, Any]:
        """Has these ranks serve their requests at the same time. Returns the answers that come in time."""
        with self.lock:
            self._changed.wait_for(lambda: self._ended or not self._missing())
            self._number, self._answers = self._number + 1, {}
            for rank in () if self._ended else sorted(requests, reverse=True):
                self._send([rank], Request(self._number, requests[rank]))
            self._changed.wait_for(lambda: self._ended or len(self._answers) == len(requests), seconds)
            if self._ended:
                raise EndedError
            return dict(sorted(self._answers.items()))

    def ask_all(self, request: Sendable) -> list[Any]:
        return list(self.ask(dict.fromkeys(range(self.members.size), request)).values())

    def read_clocks(self, ranks: Iterable[int]) -> None:
        """It does not wait. `clocks` has each reading before the answer to any later request has come."""
        with self.lock:
            for rank in () if self._ended else ranks:
                self._send([rank], ReadClock(time.perf_counter()))

    def give_up(self, fallback: Fallback | None) -> None:
        """Stops every member for good. A fallback is announced, and spreads to the members' other groups."""
        with self.lock:
            if fallback and self.members.by_hand and not self._ended:
                # A member may just have died, and the script then builds the next group without it.
                if not fallback.announced:
                    self.context.warn(f"a group goes back to stock, because of {fallback.reason}")
                self._end(Stop(None))
            elif not self._ended:
                self._end(Stop(fallback and self.context.announce(fallback)))

    def tick(self, overdue: bool) -> None:
        """`overdue` says that the time for joining is up."""
        if overdue and not self._ended and self._missing():
            self.context.pool.submit(self._explain_missing)
            self.give_up(None)

    def close(self) -> None:
        """Call it without the lock."""
        with self.lock:
            self._ended = True
            self._changed.notify_all()

    def receive(self, sender: Sender, message: Sendable) -> None:
        match message:
            case Join():
                self._admit(sender, message)
            case Answer(failure=Fallback() as fallback):
                self.give_up(fallback)
            case Answer(failure=Lost() as lost):
                self._lose(lost)
            case Answer(number=self._number):
                self._answers[message.rank] = message.value
                self._changed.notify_all()
            case ClockReading():
                self.clocks.record(message.rank, message.asked, message.reading, time.perf_counter())
            case Leave():
                self._lose(Lost((message.rank,), CLOSED))
            case Disconnected():
                if ranks := tuple(rank for rank, each in self._senders.items() if each is sender):
                    self._departed.update(ranks)
                    self._lose(Lost(ranks, CLOSED))

    def _admit(self, sender: Sender, join: Join) -> None:
        if join.rank in self._senders:
            return
        self._senders[join.rank], self._hosts[join.rank] = sender, join.host
        self._settings = self._settings or join.settings
        if not self._missing():
            self._rendezvous.end(complete=True)
            self._changed.notify_all()
        if self._ended:
            return self._send([join.rank], Stop(None))
        self._send([join.rank], Joined())
        if odd := [name for name, value in self._settings.items() if join.settings.get(name) != value]:
            first, other = self.members.ranks[0], self.members.ranks[join.rank]
            self._excuses.tell(
                f"rank {other} has {join.settings.get(odd[0])!r} as dynamiccl's "
                f"{odd[0]}, but rank {first} has {self._settings[odd[0]]!r}"
            )
            self.give_up(None)

    def _missing(self) -> list[int]:
        return [rank for rank in range(self.members.size) if rank not in self._senders]

    def _explain_missing(self) -> None:
        if missing := self._missing():
            self._excuses.explain_member(self.members.ranks[missing[0]])

    def _send(self, ranks: Iterable[int], message: Sendable) -> None:
        # This rank last: it may act at once, and exit.
        for rank in sorted(ranks, reverse=True):
            self._senders[rank].send(-self.channel, message)

    def _end(self, message: Sendable) -> None:
        """No request or decision follows this message."""
        logger.debug("the coordinator of ranks %s ends with %s", self.members.ranks, message)
        self._ended = True
        self._rendezvous.end()
        self._changed.notify_all()
        self._send(self._senders, message)

    def _lose(self, lost: Lost) -> None:
        self.give_up(None)
