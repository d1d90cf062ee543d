"""How a call that runs on another thread ends, and the Work through which the job sees that."""

import threading
from collections.abc import Callable
from copy import copy
from typing import Any

from torch.distributed import DistBackendError
from torch.futures import Future

from dynamiccl.runtime import torch_api
from dynamiccl.runtime.torch_api import Boxed


class Outcome:
    """As in Gloo, the future completes first, then its callbacks run, and only then does `wait` return."""

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        self._pending = threading.Lock()
        self._pending.acquire()
        self._source: Future | None = None
        self._write: Callable[[], None] | None = None

    def as_work(self, write: Callable[[], None] | None = None) -> Boxed:
        """`write` is put off until the job asks for the result."""
        self._source, self._write, self._writing = Future(), write, threading.Lock()
        # `set_exception` is a Python-side wrapper that crashes DDP. Raising within `then` is a real error.
        self._future = self._source.then(_unwrap)
        return torch_api.box_work(self)

    def trace(self, trace: Callable[[Future], None]) -> None:
        trace(self._future)

    def finish(self, result: Any, error: BaseException | None) -> None:
        """Users' callbacks run here."""
        self.error = error and copy(error)
        try:
            if self._source:
                self._source.set_result(str(error) if error else result)
        finally:
            self.done = True
            self._pending.release()

    @property
    def failure(self) -> BaseException | None:
        """The error, if it is the group's and not just this call's."""
        return self.error if isinstance(self.error, DistBackendError) else None

    def join(self, seconds: float | None = None) -> None:
        if not self.done:
            if not self._pending.acquire(timeout=-1 if seconds is None else seconds):
                raise RuntimeError("Operation timed out!")
            self._pending.release()

    def wait(self, seconds: float | None = None) -> None:
        self.join(seconds)
        if self.error:
            raise copy(self.error)  # the traceback would keep the caller's frames
        self._write_once()

    def get_future(self) -> Future:
        if self._write:
            self._future = self._future.then(self._write_then_unwrap)
        return self._future

    def is_completed(self) -> bool:
        if done := self.done:
            self._write_once()
        return done

    def is_success(self) -> bool:
        return self.error is None

    def result(self) -> Any:
        if not self.is_completed():
            raise RuntimeError("Work needs to be completed before calling result()")
        return self._future.value()

    def _write_once(self) -> None:
        if self._write and not self.error:
            with self._writing:
                if self._write is not None:
                    self._write()
                    self._write = None

    def _write_then_unwrap(self, future: Future) -> Any:
        self._write_once()
        return future.value()


def _unwrap(future: Future) -> Any:
    if isinstance(value := future.value(), str):
        raise RuntimeError(value)
    return value
