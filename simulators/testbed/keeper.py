"""Holds a set of namespaces open, and empties them when the testbed ends or its process dies."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path


def kill_neighbours() -> bool:
    """Kill every other process in this network namespace, and say whether there was one."""
    found = False
    for link in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has ended, or belongs to another user.
            if int(link.name) != os.getpid() and (link / "ns/net").samefile("/proc/self/ns/net"):
                os.kill(int(link.name), signal.SIGKILL)
                found = True
    return found


if __name__ == "__main__":
    # The namespace that this process was started from must never be emptied.
    if Path("/proc/self/ns/net").stat().st_ino == int(sys.argv[1]):
        sys.exit("the keeper needs a network namespace of its own")
    print("ready", flush=True)
    os.read(0, 1)  # The kernel closes the pipe however its writer ends.
    while kill_neighbours():
        time.sleep(0.01)
