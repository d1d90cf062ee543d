"""Background threads, and queues whose tasks run one at a time."""

import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

# Each step of a plan needs the GIL. At Python's usual 5 ms, a busy main thread would starve it.
SWITCH_SECONDS = 1e-4
IDLE_SECONDS = 30

Task = Callable[[], Callable[[], None] | None]
"""Returns what is to be done after the next task has been let in."""
Inbox = queue.SimpleQueue[Callable[[], None] | None]


class Pool:
    """Has a thread for every function that is running, because any of them may wait for another."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._idle: list[Inbox] = []
        self._threads: dict[Inbox, threading.Thread] = {}
        """Those that take more work. A thread that is not here ends after its function."""
        self._busy = 0
        self._usual_switch_seconds = sys.getswitchinterval()

    def submit(self, function: Callable[[], None]) -> None:
        with self._lock:
            if not self._busy:
                self._usual_switch_seconds = sys.getswitchinterval()
                sys.setswitchinterval(min(SWITCH_SECONDS, self._usual_switch_seconds))
            self._busy += 1
            if self._idle:
                return self._idle.pop().put(function)
            inbox: Inbox = queue.SimpleQueue()
            inbox.put(function)
            thread = threading.Thread(target=self._serve, args=[inbox], name="dynamiccl", daemon=True)
            thread.start()
            self._threads[inbox] = thread

    def close(self, patience_seconds: float) -> None:
        """Ends each thread once it is idle, and waits this long for that. The pool can be used again."""
        with self._lock:
            threads, self._threads, self._idle = self._threads, {}, []
        for inbox in threads:
            inbox.put(None)
        deadline = time.monotonic() + patience_seconds
        for thread in set(threads.values()) - {threading.current_thread()}:
            thread.join(deadline - time.monotonic())

    def abandon(self) -> None:
        """In a forked child, which has none of the threads."""
        if self._busy:
            sys.setswitchinterval(self._usual_switch_seconds)

    def _serve(self, inbox: Inbox) -> None:
        while function := self._next(inbox):
            try:
                function()
            except BaseException:
                sys.excepthook(*sys.exc_info())
            del function  # it holds tensors
            with self._lock:
                self._busy -= 1
                if not self._busy:
                    sys.setswitchinterval(self._usual_switch_seconds)
                if inbox not in self._threads:
                    return
                self._idle.append(inbox)

    def _next(self, inbox: Inbox) -> Callable[[], None] | None:
        try:
            return inbox.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            with self._lock:
                if inbox in self._idle:
                    self._idle.remove(inbox)
                    del self._threads[inbox]
                    return None
            return inbox.get()


class Lane:
    """Runs tasks in order. What a task leaves for afterwards does not hold up the next task: that is
    where users' callbacks run, and PowerSGD's start a collective and wait for it."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lock = threading.RLock()
        self._tasks: deque[Task] = deque()
        self.busy = False

    def submit(self, task: Task) -> None:
        with self._lock:
            self._tasks.append(task)
            if not self.busy:
                self.busy = True
                self._pool.submit(self._step)

    def claim(self) -> bool:
        """Takes the lane, if it is free, for the caller's own thread. The caller must `release` it."""
        with self._lock:
            free, self.busy = not self.busy, True
        return free

    def release(self) -> None:
        with self._lock:
            self.busy = bool(self._tasks)
            if self.busy:
                self._pool.submit(self._step)

    def drain(self, seconds: float) -> None:
        drained = threading.Event()
        if self.busy:
            self.submit(lambda: drained.set)
            drained.wait(seconds)

    def _step(self) -> None:
        try:
            afterwards = self._tasks.popleft()()
        finally:
            self.release()
        if afterwards:
            afterwards()
