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
from signal import SIGALRM, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2
from typing import Any

_NUMBERS = [int(number) for number in (SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGHUP, SIGALRM)]
_sigaction = ctypes.PyDLL(None).sigaction
_actions = {number: ctypes.create_string_buffer(256) for number in _NUMBERS}  # more than a struct sigaction


class Shielded:
    """An engine whose calls no handler interrupts."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.takes_fast_path = engine, engine.takes_fast_path

    def call(self, operator: Any, keys: Any, args: tuple) -> Any:
        if threading.get_ident() != threading.main_thread().ident:
            return self.engine.call(operator, keys, args)
        # The public function takes ten times as long.
        handlers = {number: each for number in _NUMBERS if callable(each := _signal.getsignal(number))}
        arrived: dict[int, Any] | None = {}

        def note(number: int, frame: Any) -> None:
            if arrived is None:  # a handler raised before this one was put back
                handlers[number](number, frame)
            else:
                arrived[number] = frame

        try:
            for number in handlers:
                _set_handler(number, note)
            return self.engine.call(operator, keys, args)
        finally:
            due, arrived = arrived, None
            for number, handler in handlers.items():
                _set_handler(number, handler)
            if due:
                with ExitStack() as calls:  # so that all run, even if one raises
                    for number, frame in reversed(due.items()):
                        calls.callback(handlers[number], number, frame)


def _set_handler(number: int, handler: Callable) -> None:
    """Changes only Python's side. A C library, or `faulthandler`, may have put its own handler in front."""
    _sigaction(number, None, _actions[number])
    _signal.signal(number, handler)
    _sigaction(number, _actions[number], None)
