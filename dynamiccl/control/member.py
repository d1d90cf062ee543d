"""Every rank's side of a set of members: it finds the coordinator, joins, and serves its requests.

No thread waits for the coordinator. Each of its messages is acted on as it comes.
"""

import socket
import threading
import time
from functools import partial
from typing import Any, Protocol

from dynamiccl import __version__
from dynamiccl.control import rendezvous
from dynamiccl.control.channel import Sender
from dynamiccl.control.context import Context
from dynamiccl.control.coordinator import Coordinator
from dynamiccl.control.messages import (
    Answer,
    ClockReading,
    Disconnected,
    Join,
    Joined,
    Leave,
    Lost,
    ReadClock,
    Request,
    Sendable,
    Stop,
)
from dynamiccl.control.rendezvous import Directory, Excuses, Members, Rendezvous
from dynamiccl.debug import log_error
from dynamiccl.transport.sockets import PeerError


class Server(Protocol):
    def serve(self, member: "Member", request: Sendable) -> Any:
        """This rank's answer. It runs on a thread of the pool."""

    def interrupt(self) -> None:
        """The coordinator has stopped, so `serve` must not wait for peers."""

    def close(self) -> None:
        """Frees what it took."""


class Member:
    """The coordinator's inbox is the members' channel, and each member's is the channel's negative."""

    def __init__(
        self,
        context: Context,
        members: Members,
        directory: Directory,
        server: Server,
        lock: "threading.RLock | None" = None,
    ) -> None:
        self.context, self.members, self._server = context, members, server
        self.lock = lock or threading.RLock()
        self.transport = context.acquire(self)
        self.endpoint = self.transport.endpoint(members.interfaces)
        self.rendezvous = Rendezvous(members, directory, self.endpoint)
        self.excuses = Excuses(context, directory, members)
        self.channel = 0
        self.coordinator: Coordinator | None = None
        """On the first rank."""
        self.stopped = False
        self._to_coordinator: Sender | None = None
        self._joined = self._closed = False
        self._deadline: float | None = None

    def start(self) -> None:
        self.transport.loop.tickers.add(self._tick)
        if self.members.rank == 0:
            self.coordinator = self._new_coordinator()
            self.endpoint.router.inboxes[self.coordinator.channel] = self.coordinator
            self._join(self.endpoint.router, self.coordinator.channel)
        self.context.pool.submit(self._find_each_other)

    @property
    def connected(self) -> bool:
        return self._joined and self._to_coordinator is not None

    def expect_peers(self) -> None:
        """Every rank is known to have started, so the time for joining runs from now."""
        self._deadline = self._deadline or time.monotonic() + rendezvous.JOIN_SECONDS
        if not self._joined:
            self.rendezvous.hurry()

    def send(self, message: Sendable) -> None:
        if self._to_coordinator:
            self._to_coordinator.send(self.channel, message)

    def stop(self) -> None:
        self.stopped = True
        self.rendezvous.end()
        self._server.interrupt()

    def close(self) -> None:
        """Call it without the lock, when no task on this channel is left in the executor."""
        with self.lock:
            if self._closed:
                return
            self._closed = True
            self.rendezvous.end()
            self.transport.loop.tickers.discard(self._tick)
            self._leave_channel()
            self.endpoint.router.inboxes.pop(self.channel, None)
            self._to_coordinator = None
        self._after_leaving()
        self._server.close()
        self.context.release(self)

    def receive(self, sender: Sender, message: Sendable) -> None:
        match message:
            case Joined():
                self._joined = True
                if not self.coordinator:
                    self.rendezvous.end()
            case ReadClock():
                self.send(ClockReading(self.members.rank, message.asked, time.perf_counter()))
            case Request():
                self.context.pool.submit(partial(self._serve, message), urgent=True)
            case Stop():
                self.context.fallback = message.fallback or self.context.fallback
                self.stop()
            case Disconnected() if sender is self._to_coordinator:
                self._to_coordinator = None
                if self._joined and not self.stopped:
                    self._lose_coordinator()

    def _new_coordinator(self) -> Coordinator:
        return Coordinator(self)

    def _lose_coordinator(self) -> None:
        self.stop()

    def _after_leaving(self) -> None:
        if self.coordinator:
            self.coordinator.close()

    def _find_each_other(self) -> None:
        try:
            if self.coordinator:
                self.rendezvous.publish(self.channel)
            else:
                self.rendezvous.search(self._join, partial(self.excuses.give, warn=False))
        except Exception as error:
            if self._closed:
                return log_error(error)
            self.excuses.give(error, warn=bool(self.coordinator))
            with self.lock:
                if self.coordinator:
                    self.coordinator.give_up(None)
                elif not self._to_coordinator:
                    self.stop()

    def _join(self, coordinator: Sender, channel: int) -> None:
        with self.lock:
            if self._joined or self._closed or self.stopped:
                return
            if self.endpoint.router.inboxes.setdefault(-channel, self) is not self:
                raise OSError("two of the group's ranks are in one process")
            if channel != self.channel:
                self._leave_channel()
            self._to_coordinator, self.channel = coordinator, channel
            self.transport.executor.traffic.channels.add(channel)
            settings = {"version": __version__, **self.members.settings}
            self.send(Join(self.members.rank, settings, socket.gethostname()))

    def _leave_channel(self) -> None:
        self.endpoint.router.inboxes.pop(-self.channel, None)
        self.transport.executor.traffic.channels.discard(self.channel)

    def _serve(self, request: Request) -> None:
        answer = Answer(self.members.rank, request.number)
        try:
            answer.value = self._server.serve(self, request.body)
        except PeerError as error:
            log_error(error)
            answer.failure = Lost(tuple(error.peers), error.problem)
        except Exception as error:
            answer.failure = self.context.fallback_for(error)
        self.send(answer)

    def _tick(self) -> None:
        with self.lock:
            if self._closed:
                return
            overdue = bool(self._deadline and time.monotonic() > self._deadline)
            if self.coordinator:
                self.coordinator.tick(overdue)
            elif overdue and not self._joined and not self.stopped:
                self.send(Leave(self.members.rank))  # the answer to our join may be on its way
                self.stop()
