"""Holds the script's signal handlers back while a call is in our hands.

Stock's calls are C++, so Python runs a handler only between them. One that makes a collective call, as
Lightning's do, would otherwise overtake the call that it interrupted, or wait for a lock that call holds.
"""

import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from contextlib import ExitStack
from signal import SIGALRM, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2
from typing import Any

_NUMBERS = [int(number) for number in (SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGHUP, SIGALRM)]


class Shielded:
    """An engine whose calls no handler interrupts. A plain Ctrl-C still does."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.coasts = engine, engine.coasts

    def call(self, operator: Any, keys: Any, args: tuple) -> Any:
        handlers = {}
        for number in _NUMBERS:
            handler = _signal.getsignal(number)  # the public function takes ten times as long
            if callable(handler) and handler is not _signal.default_int_handler:
                handlers[number] = handler
        if handlers and threading.current_thread() is threading.main_thread():
            return _deferring(handlers, self.engine.call, operator, keys, args)
        return self.engine.call(operator, keys, args)


def _deferring(handlers: dict[int, Callable], function: Callable, *args: Any) -> Any:
    arrived: dict[int, Any] | None = {}

    def note(number: int, frame: Any) -> None:
        if arrived is None:  # a handler raised before this one was put back
            handlers[number](number, frame)
        else:
            arrived[number] = frame

    try:
        for number in handlers:
            _signal.signal(number, note)
        return function(*args)
    finally:
        due, arrived = arrived, None
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        if due:
            with ExitStack() as calls:  # so that all run, even if one raises
                for number, frame in reversed(due.items()):
                    calls.callback(handlers[number], number, frame)
