"""The control thread: it reads the control connections, accepts new ones, and runs the watchdogs.

Nothing on it waits for the job or for a peer, so it answers whatever the job is doing.
"""

import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress

TICK_SECONDS = 0.1


class Alarm:
    """Wakes a thread that polls it. As a socket, it is safe to ring even while it is being closed."""

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

    def ring(self) -> None:
        with suppress(OSError):
            self._writer.send(b"\0", socket.MSG_NOSIGNAL)

    def clear(self) -> None:
        with suppress(OSError):
            self.reader.recv(4096)

    def close(self) -> None:
        self._writer.close()
        self.reader.close()


class Loop:
    """Every method but `run` may be called from any thread."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._poller = select.epoll()
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._stopped = False
        self._alarm = Alarm()
        self.tickers: set[Callable[[], None]] = set()
        self.watch(self._alarm.reader, self._alarm.clear)

    def watch(self, watched: socket.socket, callback: Callable[[], None], writing: bool = False) -> None:
        """The callback runs when the socket can be read or, with `writing`, written."""
        change = self._poller.modify if watched.fileno() in self._callbacks else self._poller.register
        self._callbacks[watched.fileno()] = callback
        change(watched, select.EPOLLIN | writing * select.EPOLLOUT)

    def unwatch(self, watched: socket.socket) -> None:
        if self._callbacks.pop(watched.fileno(), None):
            with suppress(OSError, ValueError):
                self._poller.unregister(watched)

    def run(self) -> None:
        due = 0.0
        while not self._stopped:
            events = self._poller.poll(max(0.0, due - time.monotonic()))
            self._call([self._callbacks.get(descriptor) for descriptor, _ in events])
            if time.monotonic() >= due:
                due = time.monotonic() + TICK_SECONDS
                self._call(list(self.tickers))
        self.close()

    def stop(self) -> None:
        self._stopped = True
        self._alarm.ring()

    def close(self) -> None:
        self._callbacks.clear()
        self._poller.close()
        self._alarm.close()

    def _call(self, callbacks: list[Callable[[], None] | None]) -> None:
        for callback in filter(None, callbacks):
            try:
                callback()
            except Exception as error:
                self._on_error(error)
