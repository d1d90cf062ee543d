"""Offers the metrics on a port, in a node-exporter textfile, or in the user's own registry."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, start_http_server, write_to_textfile

from dynamiccl.debug import log_error, logger
from dynamiccl.observe.log import CLOSE_SECONDS
from dynamiccl.observe.metrics import Metrics
from dynamiccl.observe.tally import Tally
from dynamiccl.options import Options

TEXTFILE_SECONDS = 5.0

# Metrics stay in a user's registry after the run, to be read or pushed, until the next run replaces them.
_registered: WeakKeyDictionary[CollectorRegistry, Metrics] = WeakKeyDictionary()


@contextmanager
def export(
    tally: Tally, options: Options, rank: int, local_rank: int, registry: CollectorRegistry | None
) -> Iterator[None]:
    metrics = Metrics(tally, rank)
    if registry is not None:
        if earlier := _registered.pop(registry, None):
            registry.unregister(earlier)
        registry.register(metrics)
        _registered[registry] = metrics
    own = CollectorRegistry(auto_describe=True)
    own.register(metrics)
    with ExitStack() as outputs:
        if options.metrics_port:
            _serve(own, options.metrics_address, options.metrics_port + local_rank, outputs)
        if options.metrics_textfile:
            # By global rank, because hosts may share the directory.
            path = Path(options.metrics_textfile)
            _keep_writing(own, path.with_stem(f"{path.stem}.rank{rank}") if rank else path, outputs)
        yield


def _serve(registry: CollectorRegistry, address: str, port: int, outputs: ExitStack) -> None:
    try:
        if port > 65535:  # getaddrinfo would wrap it round to a low port.
            raise OSError("no such port")
        server, _ = start_http_server(port, address, registry)
    except (OSError, UnicodeError) as error:
        log_error(error)
        logger.warning("dynamiccl: no metrics on %s:%d (%s); training goes on", address, port, error)
    else:
        outputs.callback(server.server_close)
        outputs.callback(server.shutdown)


def _keep_writing(registry: CollectorRegistry, path: Path, outputs: ExitStack) -> None:
    stop = threading.Event()

    def run() -> None:
        warned = stopped = False
        while not stopped:
            stopped = stop.wait(TEXTFILE_SECONDS)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_to_textfile(str(path), registry)
            except Exception as error:
                log_error(error)
                if not warned:
                    logger.warning(
                        "dynamiccl: cannot write metrics to %s (%s); training goes on", path, error
                    )
                warned = True

    thread = threading.Thread(target=run, name="dynamiccl-textfile", daemon=True)
    thread.start()
    outputs.callback(thread.join, CLOSE_SECONDS)
    outputs.callback(stop.set)
