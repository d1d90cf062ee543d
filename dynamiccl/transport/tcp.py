"""Sets up a TCP connection for a plan's traffic, which fills a link in both directions at once."""

import fcntl
import socket
import struct
import termios
from math import prod

from dynamiccl.debug import ignored
from dynamiccl.network.topology import LONG_SECONDS

_MIN_RTT = struct.Struct("=148xI")  # in Linux's struct tcp_info
_ARRIVALS = struct.Struct("=20xI128xI")  # its tcpi_rcv_mss and tcpi_data_segs_in
_LOSSES = struct.Struct("=100xI52xI")  # its tcpi_total_retrans and tcpi_data_segs_out
# Linux's numbers, for which not every Python has names.
_SO_MAX_PACING_RATE, _TCP_NOTSENT_LOWAT = 47, 25
_SO_BUF_LOCK = 72  # Linux 5.14
_TCP_RTO_MIN_US = 45  # Linux 6.15
_UNLIMITED = 2**32 - 1
QUEUE_SECONDS = 2e-3
# A probe for a late acknowledgement is a retransmission too, so a few of them show nothing.
LOSSY_SHARE, LEAST_LOSSES = 2e-3, 4
LOSSY_TIMEOUT_MICROSECONDS = 10_000
LEAST_WINDOW_NBYTES, MOST_WINDOW_NBYTES = 64 << 10, 512 << 10
RECEIVE_NBYTES = 8 << 20
# A firewall between sites forgets a connection that has been idle for some minutes.
KEEPALIVE_SECONDS = 60


def latency_seconds(connection: socket.socket) -> float:
    """One way, from the shortest round trip that the kernel has seen. 0 if it has timed none."""
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size)
    microseconds = _MIN_RTT.unpack(info)[0] if len(info) == _MIN_RTT.size else 0
    return microseconds % _UNLIMITED * 1e-6 / 2


def is_long(connection: socket.socket) -> bool:
    return latency_seconds(connection) >= LONG_SECONDS


def arrived_nbytes(connection: socket.socket) -> int:
    """Of a connection that carries whole segments, whether or not they came in order. 0 if unknown."""
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ARRIVALS.size)
    return prod(_ARRIVALS.unpack(info)) if len(info) == _ARRIVALS.size else 0


def open_receive_window(connection: socket.socket) -> None:
    """The kernel widens it by a little each round trip, but at once for a reader that will wait for much."""
    with ignored(OSError):
        for nbytes in RECEIVE_NBYTES, 1:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, nbytes)


def queued_nbytes(connection: socket.socket) -> int:
    """What was written and is not yet acknowledged."""
    return struct.unpack("i", fcntl.ioctl(connection, termios.TIOCOUTQ, b"\0" * 4))[0]


def choose_congestion_control(connection: socket.socket) -> None:
    """BBR sizes its window by the shortest round trip, but acknowledgements queue behind the other
    direction's data. Nearby, that leaves a tenth of the link idle. Far away BBR is the best there is, since
    the others start slowly after every pause, and halve their rate at every loss."""
    with ignored(OSError):
        names: tuple[bytes, ...] = (b"bbr",)
        if not is_long(connection):
            is_bbr = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr")
            names = (b"reno", b"cubic") * is_bbr  # any user may choose Reno, and cubic where it is allowed
        for name in names:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, name)


def adapt_to_loss(connection: socket.socket) -> bool:
    """If it loses packets, asks for BBR, and for less than the usual 0.2 s wait when a call's last is lost.

    Returns whether it does lose them.
    """
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LOSSES.size)
    lost, sent = _LOSSES.unpack(info) if len(info) == _LOSSES.size else (0, 0)
    if is_lossy := lost >= max(LEAST_LOSSES, LOSSY_SHARE * sent):
        with ignored(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
        with ignored(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MIN_US, LOSSY_TIMEOUT_MICROSECONDS)
    return is_lossy


def keep_alive(connection: socket.socket) -> None:
    with ignored(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)


def pace(connection: socket.socket, rate: float | None) -> None:
    with ignored(OSError):
        limit = struct.pack("I", min(int(rate), _UNLIMITED) if rate else _UNLIMITED)
        connection.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, limit)


def limit_unsent(connection: socket.socket, nbytes: int) -> None:
    """The kernel takes no more while it holds this much that it has yet to send. 0 sets no limit."""
    with ignored(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, nbytes)


def reset(connection: socket.socket) -> None:
    """Closes it at once, dropping whatever is unsent."""
    with connection, ignored(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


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
