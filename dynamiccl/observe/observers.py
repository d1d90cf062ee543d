"""The one sink that a process gives its tuners: it feeds the summary, the metrics and the log."""

import os
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from dynamiccl.observe.log import LogWriter
from dynamiccl.observe.summary import summarize
from dynamiccl.observe.tally import Tally
from dynamiccl.options import Options
from dynamiccl.tuning.events import Event

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry


class Observers:
    """Call it with each event, from any thread. It waits for no disk, network or scrape."""

    def __init__(
        self,
        options: Options,
        *,
        rank: int = 0,
        local_rank: int = 0,
        registry: "CollectorRegistry | None" = None,
    ) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._tally = Tally()
        self._log = LogWriter(Path(options.log), rank) if options.log else None
        self._outputs = ExitStack()
        if registry is not None or options.metrics_port or options.metrics_textfile:
            from dynamiccl.observe.export import export

            self._outputs.enter_context(export(self._tally, options, rank, local_rank, registry))
        if self._log:
            self._outputs.callback(self._log.close)

    def __call__(self, event: Event) -> None:
        with self._lock:
            self._tally.add(event)
        if self._log:
            self._log.add(event)

    def summary(self) -> str:
        """A few lines on the network and the arms in use. Empty if there were no events."""
        with self._lock:
            return summarize(self._tally)

    def close(self) -> None:
        # A forked child has none of our threads, and would wait for them for ever.
        if os.getpid() == self._pid:
            self._outputs.close()
