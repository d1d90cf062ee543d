"""Writes a process's events as JSON Lines, summed into windows so that the rate is bounded."""

import json
import os
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TextIO

from dynamiccl.debug import log_error, logger
from dynamiccl.observe import records
from dynamiccl.tuning import events

WINDOW_SECONDS = 1.0
RECORDS_PER_SECOND = 20
# With this many records waiting for the disk, the open window grows longer: coarser, but nothing is lost.
BACKLOG_RECORDS = 10_000
CLOSE_SECONDS = 10.0
LAUNCH_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")


class LogWriter:
    def __init__(self, directory: Path, rank: int) -> None:
        self._directory, self._rank, self._started = directory, rank, time.time()
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._window: dict[tuple, Any] = {}
        self._opened = self._opened_monotonic = 0.0
        self._backlog: deque[records.Record] = deque()
        self._closed = False
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="dynamiccl-log", daemon=True)
        self._thread.start()

    def add(self, event: events.Event) -> None:
        self._raise_failure()
        record: Any = records.Calls.of(event) if isinstance(event, events.Measured) else replace(event)
        key = _key(record)
        with self._lock:
            if self._closed:
                return
            # Windows follow the events' clock, so that a simulation's log is as detailed as a job's.
            if self._due(event.time - self._opened):
                self._end_window()
                self._wake.set()
            if not self._window:
                self._opened, self._opened_monotonic = event.time, time.monotonic()
            if (earlier := self._window.get(key)) and hasattr(record, "absorb"):
                record.absorb(earlier)
            self._window[key] = record

    def close(self) -> None:
        with self._lock:
            self._end_window()
            self._closed = True
        self._wake.set()
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            self._warn("the disk does not answer")
        self._raise_failure()

    def _due(self, age_seconds: float) -> bool:
        span_seconds = max(WINDOW_SECONDS, len(self._window) / RECORDS_PER_SECOND)
        return age_seconds >= span_seconds and len(self._backlog) < BACKLOG_RECORDS

    def _end_window(self) -> None:
        self._backlog.extend(sorted(self._window.values(), key=lambda record: record.time))
        self._window = {}

    def _batches(self) -> Iterator[deque[records.Record]]:
        closed = False
        while not closed:
            self._wake.wait(WINDOW_SECONDS)
            self._wake.clear()
            with self._lock:
                # A job that hangs sends nothing more, and its last events matter most.
                if self._due(time.monotonic() - self._opened_monotonic):
                    self._end_window()
                batch, self._backlog, closed = self._backlog, deque(), self._closed
            if batch:
                yield batch

    def _run(self) -> None:
        try:
            batches = self._batches()
            if first := next(batches, None):
                launch = repr([os.environ.get(name) for name in LAUNCH_VARIABLES]).encode()
                header = records.Header(f"{zlib.crc32(launch):08x}", self._rank, self._started)
                with self._create() as file:
                    _write(file, [header, *first])
                    for batch in batches:
                        _write(file, batch)
                    _write(file, [records.End()])
        except OSError as error:
            log_error(error)
            self._warn(error)
        except Exception as error:
            self._failure = error
        finally:
            self._closed = True

    def _create(self) -> TextIO:
        self._directory.mkdir(parents=True, exist_ok=True)
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(self._started))
        name = f"{stamp}-{os.urandom(3).hex()}-rank{self._rank}.jsonl"
        return (self._directory / name).open("x", encoding="utf-8")

    def _warn(self, cause: object) -> None:
        logger.warning("dynamiccl: the log in %s stops here (%s); training goes on", self._directory, cause)

    def _raise_failure(self) -> None:
        if failure := self._failure:
            self._failure = None
            raise failure


def _key(record: records.Record) -> tuple:
    """Records with one key are summed. 'world' can come back with more members, so their count is in it."""
    get = vars(record).get
    members = len(get("waits") or get("ranks") or ())
    return record.kind, record.group, members, get("collective"), get("size"), get("arm")


def _write(file: TextIO, batch: Iterable[Any]) -> None:
    file.writelines(
        json.dumps(vars(record), separators=(",", ":"), default=asdict) + "\n" for record in batch
    )
    file.flush()
