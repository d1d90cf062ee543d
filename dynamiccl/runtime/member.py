"""Every rank's side of a group's agreement: it joins, reports each window, and does as the coordinator says.

No thread waits for the coordinator. Each of its messages is acted on as it comes.
"""

import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from dynamiccl import __version__
from dynamiccl.runtime import rendezvous
from dynamiccl.runtime.clocks import machine
from dynamiccl.runtime.control import Inbox, Sender
from dynamiccl.runtime.coordinator import Coordinator
from dynamiccl.runtime.epochs import Window
from dynamiccl.runtime.job import Trouble
from dynamiccl.runtime.rendezvous import Rendezvous
from dynamiccl.runtime.sockets import CLOSED, PeerError
from dynamiccl.runtime.watchdog import Watchdog
from dynamiccl.tuning.messages import Decision, Span

if TYPE_CHECKING:
    from dynamiccl.runtime.group import Group


class Member(Inbox):
    """The coordinator's inbox is the group's channel, and each member's is the channel's negative."""

    def __init__(self, group: "Group") -> None:
        self._group, self._job, self._members, self.lock = group, group.job, group.members, group.lock
        self.transport = group.job.acquire(self)
        self.endpoint = self.transport.endpoint(self._members.interface)
        self.channel = 0
        self.window: Window | None = None
        """The one whose round is under way."""
        self.coordinator: Coordinator | None = None
        self._coordinator: Sender | None = None
        self._joined = self._closed = False
        self._unsent: dict | None = None
        self._first_report_time: float | None = None
        self._rendezvous = Rendezvous(self._members, group.directory, self.endpoint)
        self._watchdog = Watchdog(group, self)

    def start(self) -> None:
        self.transport.loop.tickers.add(self._tick)
        if self._members.rank == 0:
            self.coordinator = Coordinator(self._group, self, self._rendezvous)
            self._join(self.endpoint.router, self.coordinator.channel)
        self._job.pool.submit(self._find_each_other)

    @property
    def connected(self) -> bool:
        return self._joined and self._coordinator is not None

    def send(self, kind: str, /, **fields: Any) -> None:
        if self._coordinator:
            self._coordinator.send(self.channel, kind, rank=self._members.rank, **fields)

    def report(self, window: Window) -> None:
        self.window = window
        self._first_report_time = self._first_report_time or time.monotonic()
        report: dict[str, Any] = {"digest": window.digest}
        with self._job.guard():
            report |= {
                "times": [(sample.arrival, sample.start, sample.finish) for sample in window.samples],
                "clock": machine("time"),
                "deterministic": torch.are_deterministic_algorithms_enabled(),
                "stopped": os.path.exists(self._job.options.stop_file),  # noqa: PTH110 - Path may raise
                "note": self._group.supplier.note(),
            }
        report["trouble"] = self._job.trouble
        if self._joined:
            self.send("report", report=report)
        else:
            self._unsent = report
            self._rendezvous.hurry()

    def close(self) -> None:
        """Call it without the lock, when none of the group's tasks is left in the executor."""
        with self.lock:
            if self._closed:
                return
            self._closed = True
            self._rendezvous.end()
            self.transport.loop.tickers.discard(self._tick)
            self._leave_channel()
            self.endpoint.router.inboxes.pop(self.channel, None)
            self._coordinator = None
        if self.coordinator:
            self.coordinator.close()
        elif not self._joined and self._group.missed_calls:
            self._miss_coordinator()
        self._group.supplier.close()
        self._job.release(self)

    def on_joined(self, sender: Sender) -> None:
        self._joined = True
        if not self.coordinator:
            self._rendezvous.end()
        if report := self._unsent:
            self._unsent = None
            self.send("report", report=report)

    def on_request(self, sender: Sender, number: int, request: dict) -> None:
        if "clock" in request:
            self.send("answer", number=number, value=time.perf_counter())
        elif "fence" in request:
            self.send("answer", number=number, value=self._group.fence())
        else:
            self._job.pool.submit(partial(self._serve, number, request), urgent=True)

    def on_overrun(self, sender: Sender, calls: int | None) -> None:
        self._group.allow_overrun(calls)

    def on_decision(self, sender: Sender, decision: Mapping[str, Any]) -> None:
        self.window, self._job.patient = None, True
        self._group.deliver(_decode(decision))

    def on_stock(self, sender: Sender, trouble: list | None) -> None:
        self._job.trouble = Trouble(*trouble) if trouble else self._job.trouble
        self._stay_on_stock()

    def on_lost(self, sender: Sender, peers: list[int], problem: str) -> None:
        self.window = None
        self._group.lose_decisions(PeerError(peers, problem))

    def on_abort(self, sender: Sender, index: int, text: str, disconnect: bool) -> None:
        self.window = None
        self._group.abort(index, text, disconnect)

    def on_roll_call(self, sender: Sender, number: int, count: int) -> None:
        history = self._group.history
        count = min(count, history.count)
        self.send(
            "present", number=number, made=self._group.made, at=count, digest=history.digest_after(count)
        )

    def on_absent(
        self, sender: Sender, index: int, peers: list[int], made: int | None, expired: bool
    ) -> None:
        self._watchdog.hear(index, peers, made, expired)

    def on_disconnected(self, sender: Sender) -> None:
        if sender is not self._coordinator:
            return
        self._coordinator = None
        if self._group.on_stock:
            return
        if self._joined and (self._group.fenced or self._group.epochs.started):
            self.on_lost(sender, [0], CLOSED)
        elif self._joined:  # no rank can have had a decision, so stock will show what happened
            self._stay_on_stock()

    def _stay_on_stock(self) -> None:
        self.window = None
        self._rendezvous.end()
        self._group.stay_on_stock()

    def _find_each_other(self) -> None:
        try:
            if self.coordinator:
                self._rendezvous.publish(self.channel)
            else:
                self._rendezvous.search(self._join, partial(self._group.excuse, warn=False))
        except Exception as error:
            if not self._closed:
                self._group.excuse(error, warn=bool(self.coordinator))
                with self.lock:
                    if self.coordinator:
                        self.coordinator.give_up(None)
                    elif not self._coordinator:
                        self._stay_on_stock()

    def _join(self, coordinator: Sender, channel: int) -> None:
        with self.lock:
            if self._joined or self._closed or self._group.on_stock:
                return
            self._leave_channel()
            self._coordinator, self.channel = coordinator, channel
            self.endpoint.router.inboxes[-channel] = self
            self.transport.executor.traffic.channels.add(channel)
            settings = {"version": __version__, **self._job.options_for(self._members.backend).shared()}
            self.send("join", settings=settings, host=socket.gethostname())

    def _leave_channel(self) -> None:
        self.endpoint.router.inboxes.pop(-self.channel, None)
        self.transport.executor.traffic.channels.discard(self.channel)

    def _serve(self, number: int, request: dict) -> None:
        try:
            answer = {"value": self._group.supplier.serve(self, request)}
        except PeerError as error:
            answer = {"lost": [error.peers, error.problem]}
        except Exception as error:
            answer = {"trouble": self._job.trouble_of(error)}
        self.send("answer", number=number, **answer)

    def _miss_coordinator(self) -> None:
        """The coordinator warns of members that never came. If it never came itself, the next rank does."""
        with suppress(OSError, RuntimeError):
            first = self._members.ranks[0]
            if self._members.rank == 1 and not self._rendezvous.found and not self._group.excuse_of(first):
                self._job.warn(f"running on stock, because rank {first} {rendezvous.NOT_ENABLED}")

    def _tick(self) -> None:
        with self.lock:
            if self._closed:
                return
            waited = self._first_report_time and time.monotonic() - self._first_report_time
            overdue = bool(waited and waited > rendezvous.JOIN_SECONDS)
            if self.coordinator:
                self.coordinator.tick(overdue)
            elif overdue and not self._joined and not self._group.on_stock:
                self.send("leave")  # the answer to our join may be on its way
                self._stay_on_stock()
            self._watchdog.tick()
            self._group.tick()


def _decode(data: Mapping[str, Any]) -> Decision:
    arms = {(collective, size): arm for collective, size, arm, _ in data["arms"]}
    best = {(collective, size): arm for collective, size, _, arm in data["arms"]}
    return Decision(Span(*data["window"]), Span(*data["tail"]), arms, best, data["default"])
