"""Forks the ranks of one run, waits for them, and kills them all if they hang."""

import ctypes
import faulthandler
import json
import os
import signal
import socket
import sys
import time
import weakref
from pathlib import Path

from tests.programs.interpreter.rank import run_rank, tcp_store

DEADLINE_SECONDS = 90
PR_SET_PDEATHSIG = 1
STACKS_SIGNAL = signal.SIGRTMIN + 7  # one that neither torch nor dynamiccl has a use for


def fork():
    """The child is killed when its parent ends, so that nothing outlives an interrupted run."""
    parent = os.getpid()
    if not (pid := os.fork()):
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    return pid


def launch(folder):
    """Returns only in the ranks, which then end as a script does. The launcher answers and exits."""
    os.chdir(folder)
    request = json.loads(Path("request.json").read_text())
    program, pids = request["program"], []
    listener = socket.create_server(("127.0.0.1", 0))
    for rank in range(program["size"]):
        if not (pid := fork()):
            _redirect(rank)
            if not program.get("unloads_torch"):
                _skip_unloading_torch()
            return run_rank(program, rank, request["enable"], listener)
        pids.append(pid)
    try:
        # Only now, because the store has a thread, and a fork would not copy it.
        _store = tcp_store(listener, is_host=True) if program["store"] == "launcher" else listener.close()
        Path("exit_codes.json").write_text(json.dumps(_wait(pids, request["stall_seconds"])))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os.write(1, f"{folder}\n".encode())
    os._exit(0)


def _redirect(rank):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(f"{rank}.out", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL)


def _skip_unloading_torch():
    """Skips torch's finalizers and C++'s static destructors. Other handlers and the shutdown still run."""
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = finalizer.atexit and not finalizer.peek()[1].__module__.startswith("torch.")
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # the last handler runs first, and is passed the exit code


def _wait(pids, stall_seconds):
    """Each rank's exit code, or None if it hung.

    A hang is a time without any new result, which a busy machine stretches less than it does a whole run.
    """
    codes, written = [None] * len(pids), 0
    began = progressed = time.monotonic()
    while None in codes:
        time.sleep(0.02)
        for rank, pid in enumerate(pids):
            if codes[rank] is None and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                codes[rank] = os.waitstatus_to_exitcode(ended[1])
                Path(f"{rank}.exited").touch()
        now = time.monotonic()
        if now - progressed > stall_seconds / 10:
            before, written = written, sum(path.stat().st_size for path in Path().glob("*.results"))
            progressed = now if written > before else progressed
        if now - progressed > stall_seconds or now - began > DEADLINE_SECONDS:
            _kill([pid for pid, code in zip(pids, codes, strict=True) if code is None])
            break
    return codes


def _kill(pids):
    for pid in pids:
        os.kill(pid, STACKS_SIGNAL)
    time.sleep(0.5)
    # All are stopped first, or the last ones would report the deaths of the first.
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in pids:
            os.kill(pid, number)
    for pid in pids:
        os.waitpid(pid, 0)
