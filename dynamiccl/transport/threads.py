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
# Enough to finish the calls that peers count on, should no more threads start: one for the executor, and
# one for each of the two callbacks that can block at a time under stock.
SPARE_THREADS = 3
THREAD_NAME = "dynamiccl"

Function = Callable[[], None]
Task = Callable[[], Function | None]
"""Returns what is to be done after the next task has been let in."""
Inbox = queue.SimpleQueue[tuple[Function, bool] | None]


class Pool:
    """Has a thread for every function that is running, because any of them may wait for another.

    If no thread can start, `on_error` is told and the function waits for one of those that exist.
    """

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._lock = threading.RLock()
        self._idle: list[Inbox] = []
        self._serving: set[Inbox] = set()
        """The threads that take more work. Any other ends after its function."""
        self._threads: list[threading.Thread] = []
        self._backlog: deque[tuple[Function, bool]] = deque()
        self._urgent = 0
        self._usual_switch_seconds = self._own_switch_seconds = 0.0

    def reserve(self, count: int) -> None:
        """Sees that this many threads are idle, beside the spare ones. Raises if they cannot start."""
        with self._lock:
            while len(self._idle) < count + SPARE_THREADS:
                self._start()

    def submit(self, function: Function, urgent: bool = False) -> None:
        """An urgent function gets the GIL quickly, at a cost to the job's own threads."""
        with self._lock:
            self._count_urgent(urgent)
            try:
                if not self._idle:
                    self._start()
                return self._idle.pop().put((function, urgent))
            except RuntimeError as error:
                self._on_error(error)
                if self._serving:
                    return self._backlog.append((function, urgent))
        self._run(function, urgent)

    def close(self) -> None:
        """Ends each thread once it is idle. The pool can be used again."""
        with self._lock:
            inboxes, self._serving, self._idle = self._serving, set(), []
        for inbox in inboxes:
            inbox.put(None)

    def join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(deadline - time.monotonic())

    def abandon(self) -> None:
        """In a forked child, which has none of the threads."""
        if self._urgent:
            self._count_urgent(-self._urgent)

    def _count_urgent(self, change: int) -> None:
        before, self._urgent = self._urgent, self._urgent + change
        if self._urgent and not before:
            self._usual_switch_seconds = sys.getswitchinterval()
            sys.setswitchinterval(min(SWITCH_SECONDS, self._usual_switch_seconds))
            self._own_switch_seconds = sys.getswitchinterval()
        elif before and not self._urgent and sys.getswitchinterval() == self._own_switch_seconds:
            # Python cuts the interval to whole microseconds, which would take one off each time.
            sys.setswitchinterval(self._usual_switch_seconds + 1e-7)

    def _start(self) -> None:
        inbox: Inbox = queue.SimpleQueue()
        thread = threading.Thread(target=self._serve, args=[inbox], name=THREAD_NAME, daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        self._serving.add(inbox)
        self._idle.append(inbox)

    def _run(self, function: Function, urgent: bool) -> None:
        try:
            function()
        except BaseException as error:
            self._on_error(error)
        with self._lock:
            self._count_urgent(-urgent)

    def _serve(self, inbox: Inbox) -> None:
        entry = self._next(inbox)
        while entry:
            self._run(*entry)
            entry = None  # it holds tensors
            with self._lock:
                if self._backlog:
                    entry = self._backlog.popleft()
                    continue
                if inbox not in self._serving:
                    return
                self._idle.append(inbox)
            entry = self._next(inbox)

    def _next(self, inbox: Inbox) -> tuple[Function, bool] | None:
        while True:
            try:
                return inbox.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if inbox in self._idle and len(self._idle) > SPARE_THREADS:
                        self._idle.remove(inbox)
                        self._serving.remove(inbox)
                        return None


class SerialExecutor:
    """Runs tasks in order. What a task leaves for afterwards does not hold up the next task: that is
    where users' callbacks run, and PowerSGD's start a collective and wait for it."""

    def __init__(self, pool: Pool, urgent: bool) -> None:
        self._pool, self._urgent = pool, urgent
        self._lock = threading.Lock()
        self._tasks: deque[Task] = deque()

    def submit(self, task: Task) -> None:
        with self._lock:
            self._tasks.append(task)
            first = len(self._tasks) == 1
        if first:
            self._pool.submit(self._step, self._urgent)

    def _step(self) -> None:
        try:
            afterwards = self._tasks[0]()
        finally:
            with self._lock:
                self._tasks.popleft()
                more = bool(self._tasks)
            if more:
                self._pool.submit(self._step, self._urgent)
        if afterwards:
            afterwards()
