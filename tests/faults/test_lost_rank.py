"""A rank is killed, stopped or cut off: the others raise in time, name it, and return no wrong result."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

TIMEOUT_SECONDS = 3
MOMENTS = ["memory plan", "tcp plan", "probe", "round"]


def await_stop(job, victim):
    job.heard(victim, "stopped")
    job.until(lambda: psutil.Process(job.pids[victim]).status() == psutil.STATUS_STOPPED)


def errors_of(job, victim):
    """Each survivor's error, which must name the victim. They check every result that they are given."""
    survivors = [rank for rank in range(3) if rank != victim]
    errors = [job.heard(rank, "error") for rank in survivors]
    for error in errors:
        assert re.match(rf"(.*\s)?dynamiccl: (rank \d, )*rank {victim}\b", error["text"], re.S), errors
    job.succeeds(survivors)
    return errors


def assert_one_timeout(errors):
    for error in errors:
        assert "did not answer" in error["text"]
        assert error["raised"] - error["began"] < 2 * TIMEOUT_SECONDS


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("moment", MOMENTS)
def test_killed(start, moment, victim):
    job = start("struck", victim=victim, moment=moment, async_op=victim == 2)
    await_stop(job, victim)
    killed = time.monotonic()
    os.kill(job.pids[victim], signal.SIGKILL)
    for error in errors_of(job, victim):
        assert "closed the connection" in error["text"]
        assert error["raised"] - killed < 10  # no timeout of ours, or of the group's, ran out


@pytest.mark.parametrize("victim", [0, 2])
def test_killed_while_peers_connect_to_it(start, victim):
    """A peer's failed connection may be heard of first. Then the call goes to stock, and Gloo raises."""
    job = start("struck", victim=victim, moment="connecting", async_op=victim == 2)
    await_stop(job, victim)
    killed = time.monotonic()
    os.kill(job.pids[victim], signal.SIGKILL)
    survivors = [rank for rank in range(3) if rank != victim]
    job.succeeds(survivors)  # in Gloo's ring, one may notice only the other's exit
    for error in (job.heard(rank, "error") for rank in survivors):
        assert re.search(rf"rank {victim} closed the connection|gloo/transport/tcp", error["text"])
        assert error["raised"] - killed < 10


@pytest.mark.parametrize("moment", [*MOMENTS, "connecting"])
def test_stopped(start, moment):
    jobs = {
        victim: start("struck", victim=victim, moment=moment, async_op=victim == 0, seconds=TIMEOUT_SECONDS)
        for victim in (0, 2)
    }
    for victim, job in jobs.items():
        await_stop(job, victim)
        assert_one_timeout(errors_of(job, victim))


@pytest.mark.parametrize("arm", [None, "ring"])
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("killed", [False, True])
def test_lost_before_the_ranks_agree(start, killed, victim, arm):
    """The calls go to stock, which notices. In its ring, one survivor may notice only the other's exit."""
    job = start(
        "struck", victim=victim, moment="joining", arm=arm, seconds=600 if killed else TIMEOUT_SECONDS
    )
    await_stop(job, victim)
    if killed:
        os.kill(job.pids[victim], signal.SIGKILL)
        job.codes()
    for rank in {0, 1, 2} - {victim}:
        error = job.heard(rank, "error")
        assert "gloo/transport" in error["text"] or "pair closure" in error["text"]
        assert error["raised"] - error["began"] < 3 * TIMEOUT_SECONDS


@pytest.mark.parametrize("moment", MOMENTS[1:])
def test_cut_off(testbed, start, moment):
    beds, jobs = {victim: testbed(hosts=3) for victim in (0, 2)}, {}
    for victim, bed in beds.items():
        job = jobs[victim] = start("struck", bed=bed, victim=victim, moment=moment, seconds=TIMEOUT_SECONDS)
        await_stop(job, victim)
        bed.cut(victim)
        os.kill(job.pids[victim], signal.SIGCONT)
    for victim, job in jobs.items():
        assert_one_timeout([*errors_of(job, victim), job.heard(victim, "error")])
        job.succeeds()


def test_a_forked_worker_does_not_hide_its_parents_death(start):
    job = start("forks_then_dies")
    [worker] = job.heard(1, "workers")
    for rank in 0, 2:
        assert "rank 1 closed the connection" in job.heard(rank, "error")["text"]
    assert psutil.Process(worker).status() != psutil.STATUS_ZOMBIE


def test_a_restart_resumes_tuning(tmp_path):
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = Path(__file__).with_name("ranks.py")
    command = [sys.executable, "-m", "dynamiccl", "run", *flags, "--local-addr=127.0.0.1", script]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("[01].attempt[01]"))) == 4
