"""However a job or a group ends, nothing of ours is left, and nothing aborts."""

import os
import signal
import threading

import pytest

from dynamiccl.transport.threads import Pool

NOTHING = {"threads": [], "memory": []}


@pytest.mark.parametrize(
    ("how", "steps"), [("return", 1), ("return", 2), ("return", 50), ("unwaited", 0), ("unwaited", 50)]
)
def test_exit_without_destroying_the_group(start, how, steps):
    job = start("ends", how=how, steps=steps).succeeds()
    assert not job.output()
    assert all(job.heard(rank, "leftovers") == NOTHING for rank in range(3))


@pytest.mark.parametrize("steps", [1, 2, 3, 50])
def test_os_exit_after_the_last_call(start, steps):
    assert not start("ends", how="os._exit", steps=steps).succeeds().output()


@pytest.mark.parametrize(
    ("number", "ranks"),
    [(signal.SIGINT, [0, 1, 2]), (signal.SIGINT, [1]), (signal.SIGTERM, [0, 1, 2]), (signal.SIGKILL, [0])],
)
def test_signals(start, number, ranks):
    job = start("ends", how="signal")
    for rank in range(3):  # memory with no name, which ends with the process
        assert job.heard(rank, "running")["memory"] == ["/memfd:dynamiccl"]
    for rank in ranks:
        os.kill(job.pids[rank], number)
    assert set(job.codes()) <= {-number, 1}, job.output()
    for rank, pid in enumerate(job.pids):
        with pytest.raises(ProcessLookupError):
            os.killpg(pid, 0)
        if job.code(rank) == 1 or number == signal.SIGINT:
            assert not job.heard(rank, "leftovers")["threads"]


@pytest.mark.parametrize("arm", ["ring", "stock"])
def test_an_exception_with_calls_in_flight(start, arm):
    """The peer leaves while this rank's exit handler runs, or later."""
    jobs = [start("crashes_with_calls_in_flight", 2, arm=arm, peer_seconds=seconds) for seconds in (0.5, 6)]
    for job in jobs:
        assert job.codes() == [1, 0], job.output()


@pytest.mark.parametrize(
    ("root", "leave", "shared_memory"),
    [(0, "destroy", "on"), (0, "os._exit", "off"), (2, "destroy", "off"), (2, "os._exit", "on")],
)
def test_a_broadcast_root_runs_ahead_and_leaves(start, root, leave, shared_memory):
    assert (
        not start("root_runs_ahead", root=root, leave=leave, shared_memory=shared_memory).succeeds().output()
    )


@pytest.mark.parametrize("arm", ["ring", "stock"])
def test_a_signal_handler_that_calls_a_collective(start, arm):
    start("handles_signal", size=2, arm=arm).succeeds()


@pytest.mark.parametrize("whole", [False, True])
def test_recreated_groups_leak_nothing(start, whole):
    job = start("recreates", size=2, whole=whole).succeeds()
    for rank in range(2):
        early, late = job.heard(rank, "early"), job.heard(rank, "late")
        assert late["descriptors"] <= early["descriptors"] + 2
        assert late["all_threads"] <= early["all_threads"] + 2
        assert late["objects"] - early["objects"] < 5000
        assert late["rss"] - early["rss"] < 16 << 20


def test_a_pool_closed_while_busy_still_serves():
    errors, free, served = [], threading.Event(), threading.Semaphore(0)
    pool = Pool(errors.append)
    pool.submit(free.wait)
    pool.close()
    for _ in range(3):
        pool.submit(served.release)
        assert served.acquire(timeout=30)
    free.set()
    pool.close()
    pool.join(seconds=30)
    assert not errors
