"""Measures flows: both ends of each send as fast as they can, and time what arrives."""

import select
import socket
import struct
import time
from dataclasses import dataclass

from dynamiccl.runtime.control import CLOSED
from dynamiccl.runtime.gloo.links import SocketLink
from dynamiccl.runtime.sockets import PeerError

_FILLER = bytes(256 << 10)
END = b"\1"
# The start shows a shaper's burst and TCP's ramp, and not the link's rate.
IGNORED_SHARE = 0.3
LEAST_READINGS = 4
UNSENT_NBYTES = 128 << 10
_TCP_INFO_MIN_RTT = struct.Struct("=148xI")


@dataclass
class _Flow:
    link: SocketLink
    sending: bool = True
    receiving: bool = True
    nbytes: int = 0

    def __post_init__(self) -> None:
        self.readings: list[tuple[float, int]] = []


def flood(links: list[SocketLink], seconds: float, timeout_seconds: float) -> list[tuple[float, float, int]]:
    """For each link: the rate at which bytes came, the one-way latency, and how many came."""
    flows = {link.descriptor: _Flow(link) for link in links}
    poller, sink = select.poll(), bytearray(1 << 20)
    for link in links:
        link.wake_at(1)
        # Or a slow link would take long to drain what the kernel had accepted.
        link.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_NBYTES)
        poller.register(link.descriptor, select.POLLIN | select.POLLOUT)
    stop = time.perf_counter() + seconds
    while busy := [flow.link.peer for flow in flows.values() if flow.sending or flow.receiving]:
        if not (events := poller.poll(1000 * timeout_seconds)):
            raise PeerError(busy, f"did not answer a probe within {timeout_seconds:g} s: timed out")
        for descriptor, event in events:
            flow = flows[descriptor]
            try:
                _advance(flow, event, sink, stop)
            except BlockingIOError:
                continue
            except OSError:
                raise PeerError([flow.link.peer], CLOSED) from None
            if mask := flow.sending * select.POLLOUT | flow.receiving * select.POLLIN:
                poller.modify(descriptor, mask)
            else:
                poller.unregister(descriptor)
    for link in links:
        link.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 0)
    return [(_rate(flow.readings, seconds), _latency(flow.link), flow.nbytes) for flow in flows.values()]


def _advance(flow: _Flow, event: int, sink: bytearray, stop: float) -> None:
    connection = flow.link.connection
    if flow.receiving and event != select.POLLOUT:
        if not (count := connection.recv_into(sink)):
            raise ConnectionError
        flow.nbytes += count
        flow.readings.append((time.perf_counter(), flow.nbytes))
        flow.receiving = sink[count - 1] != END[0]
    if flow.sending and event != select.POLLIN:
        over = time.perf_counter() > stop
        connection.send(END if over else _FILLER, socket.MSG_NOSIGNAL)
        flow.sending = not over


def _rate(readings: list[tuple[float, int]], seconds: float) -> float:
    """Over the time when every flow was sure to be running, or over all of it if too little came then."""
    first = readings[0][0]
    steady = [reading for reading in readings if IGNORED_SHARE * seconds <= reading[0] - first <= seconds]
    if len(steady) < LEAST_READINGS:
        steady = readings if len(readings) > 1 else [(first - seconds, 0), *readings]
    (began, before), (ended, after) = steady[0], steady[-1]
    return (after - before) / (ended - began)


def _latency(link: SocketLink) -> float:
    info = link.connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_MIN_RTT.size)
    return _TCP_INFO_MIN_RTT.unpack(info)[0] * 1e-6 / 2 if len(info) == _TCP_INFO_MIN_RTT.size else 0.0
