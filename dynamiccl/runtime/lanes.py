"""Background threads, and queues whose tasks run one at a time."""

import queue
import sys
import threading
from collections import deque
from collections.abc import Callable

# Each step of a plan needs the GIL. At Python's usual 5 ms, a busy main thread would starve it.
SWITCH_SECONDS = 1e-4
IDLE_SECONDS = 30

Task = Callable[[], Callable[[], None] | None]
"""Returns what is to be done after the next task has been let in."""


class Pool:
    """Has a thread for every function that is running, because any of them may wait for another."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._threads: set[threading.Thread] = set()
        self._busy = 0
        self._usual_switch_seconds = sys.getswitchinterval()

    def submit(self, function: Callable[[], None]) -> None:
        with self._lock:
            if not self._busy:
                self._usual_switch_seconds = sys.getswitchinterval()
                sys.setswitchinterval(min(SWITCH_SECONDS, self._usual_switch_seconds))
            self._busy += 1
            if self._busy > len(self._threads):
                thread = threading.Thread(target=self._serve, name="dynamiccl", daemon=True)
                self._threads.add(thread)
                thread.start()
            self._queue.put(function)

    def close(self, patience_seconds: float) -> None:
        """Ends the threads that are idle, or soon will be. The pool can be used again."""
        with self._lock:
            threads = list(self._threads - {threading.current_thread()})
            for _ in threads:
                self._queue.put(None)
            self._threads -= set(threads)
        for thread in threads:
            thread.join(patience_seconds)

    def _serve(self) -> None:
        while True:
            try:
                function = self._queue.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if len(self._threads) > self._busy and threading.current_thread() in self._threads:
                        self._threads.remove(threading.current_thread())
                        return
                continue
            if function is None:
                return
            try:
                function()
            finally:
                del function  # it holds tensors
                with self._lock:
                    self._busy -= 1
                    if not self._busy:
                        sys.setswitchinterval(self._usual_switch_seconds)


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
