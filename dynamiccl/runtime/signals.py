"""Holds the script's signal handlers back while a call is in our hands.

Stock's calls are C++, so Python runs a handler only between them. One that makes a collective call, as
Lightning's do, would otherwise overtake the call that it interrupted, or wait for a lock that call holds.
And a script that catches Ctrl-C could not go on using its group.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, wraps
from signal import SIGALRM, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2
from typing import Any

_NUMBERS = [int(number) for number in (SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGHUP, SIGALRM)]


class _Handler(partial):
    """What Python calls for a signal. It can be redirected with no system call, and adds no stack frame."""

    def redirect(self, function: Callable) -> None:
        self.__setstate__((function, (), None, None))  # type: ignore[attr-defined]


_installed: dict[int, _Handler] = {}


class Shielded:
    """An engine whose calls no handler interrupts."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.takes_fast_path = engine, engine.takes_fast_path

    def call(self, operator: Any, keys: Any, args: tuple) -> Any:
        if threading.get_ident() != threading.main_thread().ident:
            return self.engine.call(operator, keys, args)
        _wrap_handlers()
        # A copy, because a handler that runs meanwhile may set another.
        handlers = {number: (each, each.func) for number, each in _installed.copy().items()}
        arrived: dict[int, Any] | None = {}

        def note(number: int, frame: Any) -> None:
            if arrived is None:  # a handler raised before this one was put back
                handlers[number][1](number, frame)
            else:
                arrived[number] = frame

        try:
            for each, _ in handlers.values():
                each.redirect(note)
            return self.engine.call(operator, keys, args)
        finally:
            due, arrived = arrived, None
            for each, function in handlers.values():
                each.redirect(function)
            if due:
                with ExitStack() as calls:  # so that all run, even if one raises
                    for number, frame in reversed(due.items()):
                        calls.callback(handlers[number][1], number, frame)


@cache
def _wrap_handlers() -> None:
    """Those that the script has set, and those that it will. The `signal` module still shows it its own."""
    get, put = _signal.getsignal, _signal.signal

    def unwrapped(handler: Any) -> Any:
        return handler.func if type(handler) is _Handler else handler

    @wraps(put)
    def signal(number: int, handler: Any, /) -> Any:
        if not (number in _NUMBERS and callable(handler)):
            earlier = put(number, handler)
            _installed.pop(number, None)
            return unwrapped(earlier)
        (wrapped := _Handler(print)).redirect(handler)  # `partial` would take a partial apart
        earlier, _installed[number] = put(number, wrapped), wrapped
        return unwrapped(earlier)

    _signal.signal, _signal.getsignal = signal, wraps(get)(lambda number: unwrapped(get(number)))
    # Only Python's side may change. A C library, or `faulthandler`, may have put its own handler in front.
    sigaction, action = ctypes.PyDLL(None).sigaction, ctypes.create_string_buffer(256)
    for number in _NUMBERS:
        if callable(handler := get(number)):
            sigaction(number, None, action)
            signal(number, handler)
            sigaction(number, action, None)
