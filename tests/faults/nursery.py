"""Imports torch once, then forks a rank for each line of its input. A rank ends as any script does."""

import ctypes
import gc
import json
import os
import signal
import sys
from pathlib import Path

import torch  # noqa: F401

import dynamiccl.runtime.process  # noqa: F401
from tests.faults import cold, networks, ranks, synchronous


def enter(pid):
    """Moves to the testbed host on which this process runs."""
    for kind in "user", "net", "uts", "mnt":
        theirs = Path(f"/proc/{pid}/ns/{kind}")
        if theirs.readlink() != Path(f"/proc/self/ns/{kind}").readlink():
            with theirs.open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def serve():
    """Returns in each child, with its request."""
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif not (answer := os.fork()):
            return request
        print(json.dumps(answer), flush=True)
    sys.exit()


if __name__ == "__main__":
    gc.freeze()
    request = serve()
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    if request["host"]:
        enter(request["host"])
    os.chdir(request["folder"])
    os.environ.update(request["variables"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(f"{os.environ['RANK']}.out", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    module, _, name = request["script"].rpartition(".")
    modules = {"": ranks, "cold": cold, "networks": networks, "synchronous": synchronous}
    getattr(modules[module], name)(**request["keywords"])
