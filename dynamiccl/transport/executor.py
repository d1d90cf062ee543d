"""The one executor: advances the plans of all of a process's groups, and alone uses the links.

Each group's tasks start and end in order, and different groups' run side by side. One thread at a time
does the work: a caller that would only wait anyway, or else one of the pool's.
"""

import select
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass

from dynamiccl.debug import log_error
from dynamiccl.transport.links import SLOTS, Link, Traffic
from dynamiccl.transport.loop import Alarm
from dynamiccl.transport.threads import Function, Pool

POLL_SECONDS = 0.25

Steps = Generator[dict[Link, int] | None]
"""Whenever it can get no further, it yields the links that it waits for, each with its poll events.
None lets the other tasks run without waiting for anything."""


@dataclass(eq=False, slots=True)
class Task:
    channel: int
    steps: Steps
    end: Callable[[BaseException | None], Function | None]
    """Gets the error, if any, and must not wait. What it returns may, as users' callbacks do."""
    backlog: Callable[[], float] | None = None
    """What it has left to send, as a share of what fills the network. Later tasks start while the backlogs
    before them add up to less than 1, so that a long link does not idle. With None, they wait for its end."""
    cancelled: BaseException | None = None
    finished: bool = False
    error: BaseException | None = None


class Executor:
    def __init__(self, pool: Pool) -> None:
        self.traffic = Traffic()
        self._pool, self._alarm = pool, Alarm()
        self._alarm_descriptor = self._alarm.reader.fileno()
        self._lock = threading.RLock()
        self._idle = threading.Condition(self._lock)
        self._queues: dict[int, list[Task]] = {}
        self._driven = self._closing = False

    def submit(self, task: Task, can_drive: bool = False) -> bool:
        """Returns whether the caller must now `drive`, which it never must without `can_drive`."""
        with self._lock:
            (queue := self._queues.setdefault(task.channel, [])).append(task)
            driven, self._driven = self._driven, True
            if driven and (len(queue) == 1 or task.backlog):
                self._alarm.ring()
        if not (driven or can_drive):
            self._pool.submit(self.drive, urgent=True)
        return can_drive and not driven

    def cancel(self, task: Task, error: BaseException) -> None:
        """The task ends with this error, once those before it have ended."""
        task.cancelled = task.cancelled or error
        self._alarm.ring()

    def drive(self, own: Task | None = None) -> None:
        """Until the caller's own task has ended or, for a thread of the pool, until none is left."""
        while True:
            ended = self._advance(own)
            afterwards = [function for task in ended if (function := task.end(task.error))]
            with self._lock:
                for task in ended:
                    del self._queues[task.channel][0]
                    if not self._queues[task.channel]:
                        del self._queues[task.channel]
                if not (more := bool(self._queues)):
                    self._driven = False
                    if self._closing:
                        self._idle.notify_all()
            here = afterwards.pop() if afterwards and not (own or more) else None
            for function in afterwards:
                self._pool.submit(function, urgent=True)
            if not more:
                return here() if here else None
            if own in ended:
                return self._pool.submit(self.drive, urgent=True)
            del ended, afterwards, task  # they hold tensors

    def close(self) -> None:
        """Call it when no group has a task left. Afterwards the links are free to be closed."""
        with self._lock:
            self._closing = True
            for queue in self._queues.values():
                for task in queue:
                    self.cancel(task, InterruptedError())
            self._idle.wait_for(lambda: not self._driven, 4 * POLL_SECONDS)
        self._alarm.close()

    def _advance(self, own: Task | None) -> list[Task]:
        """Returns as soon as some tasks have ended."""
        while True:
            with self._lock:
                queues = [queue[:SLOTS] for queue in self._queues.values()]
            activity, ready = self.traffic.activity, False
            masks: dict[Link, int] = {}
            tasks: list[Task] = []
            ended: list[Task] = []
            for queue in queues:
                backlog = 0.0
                for task in queue:
                    if not task.finished:
                        tasks.append(task)
                        ready |= _step(task, masks)
                    if not task.finished:
                        backlog += task.backlog() if task.backlog else 1
                        if backlog >= 1:
                            break
                    elif task is queue[0]:
                        ended.append(task)
                        break
            if ended:
                return ended
            try:
                # One task's reading may have brought what another waits for.
                if not ready and (len(tasks) == 1 or activity == self.traffic.activity):
                    self._poll(masks, len(tasks) == 1)
            except BaseException as error:  # such as a signal handler's
                for task in [own] if own else tasks:
                    task.cancelled = error

    def _poll(self, masks: dict[Link, int], alone: bool) -> None:
        poller = select.poll()
        poller.register(self._alarm_descriptor, select.POLLIN)
        links = {}
        for link, mask in masks.items():
            link.before_poll(alone)
            poller.register(link.descriptor, mask)
            links[link.descriptor] = link
        for descriptor, events in poller.poll(1000 * POLL_SECONDS):
            if descriptor in links:
                links[descriptor].wake(events)
            else:
                self._alarm.clear()


def _step(task: Task, masks: dict[Link, int]) -> bool:
    """Adds what the task waits for to `masks`. Returns whether it can go on without waiting."""
    try:
        waits = task.steps.throw(task.cancelled) if task.cancelled else next(task.steps)
    except StopIteration:
        task.finished = True
    except BaseException as error:
        log_error(error)
        task.finished, task.error = True, error.with_traceback(None)
    else:
        if waits is None:
            return True
        masks |= {link: mask | masks.get(link, 0) for link, mask in waits.items()} if masks else waits
    return False
