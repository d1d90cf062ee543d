"""Sets up a TCP connection for a plan's traffic, which fills a link in both directions at once."""

import socket
import struct

from dynamiccl.debug import ignored

_MIN_RTT = struct.Struct("=148xI")  # in Linux's struct tcp_info
_SO_BUF_LOCK = 72  # Linux 5.14
NEAR_SECONDS = 2e-3
QUEUE_SECONDS = 2e-3
LEAST_WINDOW_NBYTES, MOST_WINDOW_NBYTES = 64 << 10, 512 << 10


def latency_seconds(connection: socket.socket) -> float:
    """One way, from the shortest round trip that the kernel has seen."""
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size)
    return _MIN_RTT.unpack(info)[0] * 1e-6 / 2 if len(info) == _MIN_RTT.size else 0.0


def avoid_bbr(connection: socket.socket) -> None:
    """BBR sizes its window by the shortest round trip, but acknowledgements queue behind the other
    direction's data. Nearby, that leaves a tenth of the link idle. Far away, BBR is left to its work."""
    algorithm = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
    if algorithm.startswith(b"bbr") and latency_seconds(connection) < NEAR_SECONDS:
        for name in b"reno", b"cubic":  # any user may choose Reno, and cubic replaces it where allowed
            with ignored(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, name)


def fit_window(connection: socket.socket, rate: float) -> None:
    """Keeps little more in flight than a link of this rate needs.

    The rest would only fill the link's queue, where it delays acknowledgements or is dropped. A link that
    needs a large window is left to the kernel, and so is every link if the kernel could not take it back.
    """
    wanted = max(LEAST_WINDOW_NBYTES, int(rate * (QUEUE_SECONDS + 4 * latency_seconds(connection))))
    with ignored(OSError):
        connection.setsockopt(socket.SOL_SOCKET, _SO_BUF_LOCK, 0)
        if wanted <= MOST_WINDOW_NBYTES:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, wanted)
            if connection.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) < wanted:
                connection.setsockopt(socket.SOL_SOCKET, _SO_BUF_LOCK, 0)
