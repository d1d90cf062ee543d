"""Measures what this machine's software costs, in about two milliseconds of CPU."""

import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from dynamiccl.debug import ignored
from dynamiccl.network.topology import Machine

CHUNK_NBYTES = 128 << 10
TRIES = 6
# The executor's Python takes this many times as long as the system calls for a chunk.
PYTHON_FACTOR = 4.0
# TCP's work for each byte, over a Unix socket's. The rest of a socket's buffer is the kernel's bookkeeping.
TCP_FACTOR, WINDOW_SHARE = 2.0, 2 / 3


@cache
def measure_machine() -> Machine:
    chunk, other = np.ones((2, CHUNK_NBYTES // 4), np.float32)
    writer, reader = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    poller, moved = select.poll(), 0

    def pass_on(nbytes: int) -> None:
        nonlocal moved
        with suppress(BlockingIOError):
            writer.send(chunk.data.cast("B")[:nbytes])
        poller.poll(0)
        moved = reader.recv_into(other.data)

    with writer, reader:
        poller.register(reader, select.POLLIN)
        message_seconds = PYTHON_FACTOR * _least_seconds(lambda: pass_on(1))
        # Each end does half of the work.
        network_rate = 2 / TCP_FACTOR / _least_seconds(lambda: pass_on(CHUNK_NBYTES)) * moved
    # A chunk is copied to a slot, and added from there by another core, which does not have it in its cache.
    local_rate = CHUNK_NBYTES / _least_seconds(lambda: np.add(chunk.copy(), chunk, out=other))
    window_nbytes = Machine.window_nbytes
    with ignored(OSError, ValueError):
        most = (int(Path(f"/proc/sys/net/ipv4/tcp_{each}mem").read_text().split()[-1]) for each in "rw")
        window_nbytes = WINDOW_SHARE * min(most)
    return Machine(message_seconds, network_rate, local_rate, window_nbytes)


def _least_seconds(function: Callable[[], object]) -> float:
    times = []
    for _ in range(TRIES):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return max(min(times), 1e-7)
