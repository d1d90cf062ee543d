"""A link that delays frames and loses some, between two TAP devices that it makes. It needs no netem.

The arguments are the devices' names, the seconds, the share of frames to lose, and the line's own number.
"""

import fcntl
import os
import random
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x2, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2
LARGEST_FRAME_BYTES = 1 << 17
BATCH = 16


def open_tap(name: str, whole_batches: bool) -> int:
    """With `whole_batches`, the kernel hands over up to 64 KiB of a connection's frames as one."""
    descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH", name.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR))
    fcntl.ioctl(descriptor, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 * whole_batches)
    return descriptor


def carry(ends: list[int], seconds: float, loss: float) -> None:
    held: deque[tuple[float, int, bytes]] = deque()
    chance = random.Random(0).random
    while True:
        timeout = max(0.0, held[0][0] - time.monotonic()) if held else None
        for source in select.select(ends, [], [], timeout)[0]:
            target = ends[source == ends[0]]
            with suppress(BlockingIOError):
                for _ in range(BATCH):
                    frame = os.read(source, LARGEST_FRAME_BYTES)
                    if chance() >= loss:
                        held.append((time.monotonic() + seconds, target, frame))
        while held and held[0][0] <= time.monotonic():
            with suppress(OSError):  # the device is down
                os.write(*held.popleft()[1:])


if __name__ == "__main__":
    *names, seconds, loss, number = sys.argv[1:]
    taps = [open_tap(name, whole_batches=not float(loss)) for name in names]
    with suppress(PermissionError):  # a real link does not wait for a core
        os.nice(-20)
    # Or the scheduler would run it on the core of the sender that woke it, with another core idle.
    cores = sorted(os.sched_getaffinity(0), reverse=True)
    os.sched_setaffinity(0, [cores[int(number) % len(cores)]])
    print("ready", flush=True)
    carry(taps, float(seconds), float(loss))
