"""How a call that runs on another thread ended, for its caller to wait for."""

import threading
from collections.abc import Callable
from typing import Any

from torch.futures import Future

from dynamiccl.runtime import torch_api
from dynamiccl.runtime.torch_api import Boxed


class Outcome:
    def __init__(self) -> None:
        self._error: Exception | None = None
        self._pending = threading.Lock()
        self._pending.acquire()
        self._work: torch_api.Work | None = None

    def as_work(self, trace: Callable[[Future], None] | None = None) -> Boxed:
        self._work = torch_api.Work(self.wait)
        if trace:
            trace(self._work.future)
        # Ahead of users' callbacks, so that a waiter need not wait for those too.
        pending = self._pending
        self._work.future.add_done_callback(lambda _: pending.release())
        return torch_api.box_work(self._work)

    def finish(self, result: Any, error: Exception | None) -> None:
        work, self._work, self._error = self._work, None, error
        if work:
            work.finish(error or result)
        else:
            self._pending.release()

    def wait(self, seconds: float | None = None) -> None:
        if not self._pending.acquire(timeout=-1 if seconds is None else seconds):
            raise RuntimeError("Operation timed out!")
        self._pending.release()
        if self._error:
            raise self._error
