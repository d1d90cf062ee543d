"""A link that delays frames and loses some, between two TAP devices that it makes. It needs no netem.

The arguments are the devices' names, the seconds, the share of frames to lose, and the line's own number.
"""

import fcntl
import os
import random
import select
import signal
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


def carry(source: int, target: int, seconds: float, loss: float, seed: int) -> None:
    held: deque[tuple[float, bytes]] = deque()
    chance = random.Random(seed).random
    while True:
        timeout = max(0.0, held[0][0] - time.monotonic()) if held else None
        if select.select([source], [], [], timeout)[0]:
            with suppress(BlockingIOError):
                for _ in range(BATCH):
                    frame = os.read(source, LARGEST_FRAME_BYTES)
                    if chance() >= loss:
                        held.append((time.monotonic() + seconds, frame))
        while held and held[0][0] <= time.monotonic():
            with suppress(OSError):  # the device is down
                os.write(target, held.popleft()[1])


if __name__ == "__main__":
    *names, seconds, loss, number = sys.argv[1:]
    taps = [open_tap(name, whole_batches=not float(loss)) for name in names]
    with suppress(PermissionError):  # a real link does not wait for a core
        os.nice(-20)
    # One core cannot carry 1 Gbit/s of small frames both ways, so a child takes one way.
    way = int((child := os.fork()) == 0)
    # Or the scheduler would run it on the core of the sender that woke it, with another core idle.
    cores = sorted(os.sched_getaffinity(0), reverse=True)
    os.sched_setaffinity(0, [cores[(2 * int(number) + way) % len(cores)]])
    try:
        if child:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            print("ready", flush=True)
        carry(taps[way], taps[1 - way], float(seconds), float(loss), way)
    finally:
        if child:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
