"""Starts jobs of real processes, and sees that none outlives its test."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import pytest

from simulators.testbed import Testbed, available

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 90


class Job:
    def __init__(self, ask, folder):
        self._ask, self.folder = ask, folder
        self.pids, self._codes = [], {}

    def output(self, rank=None):
        return "".join(
            path.read_text() for path in sorted(self.folder.glob(f"{'*' if rank is None else rank}.out"))
        )

    def warnings(self):
        return [line for line in self.output().splitlines() if line.startswith("dynamiccl: ")]

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (result := condition()):
            assert time.monotonic() < deadline, f"the job hangs:\n{self.output()}"
            time.sleep(0.02)
        return result

    def heard(self, rank, name):
        """Waits for the rank to `say` this."""
        path = self.folder / f"{rank}.{name}"
        self.until(lambda: path.exists() or self.code(rank) is not None)
        assert path.exists(), f"rank {rank} ended with {self.code(rank)}:\n{self.output()}"
        return json.loads(path.read_text())

    def code(self, rank):
        if self._codes.get(rank) is None:
            self._codes[rank] = self._ask({"poll": self.pids[rank]})
        return self._codes[rank]

    def codes(self, ranks=None):
        """Lets lingering ranks go, and waits for their ends."""
        (self.folder / "go").touch()
        ranks = range(len(self.pids)) if ranks is None else ranks
        self.until(lambda: None not in [self.code(rank) for rank in ranks])
        return [self.code(rank) for rank in ranks]

    def succeeds(self, ranks=None):
        assert not any(self.codes(ranks)), self.output()
        return self

    def kill(self):
        for pid in self.pids:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        self.codes()


@pytest.fixture(scope="session")
def nursery():
    variables = {name: value for name, value in os.environ.items() if not name.startswith("DYNAMICCL_")}
    variables |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    variables["PYTHONWARNINGS"] = "ignore::FutureWarning"  # torch's, about names that its older versions need
    command = [sys.executable, "-m", "tests.faults.nursery"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=variables, text=True, **pipes) as process:

        def ask(request):
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


@pytest.fixture
def start(nursery, tmp_path):
    """`start(script, size, **keywords)` runs a function of ranks.py, or `module.name`, on each rank."""
    numbers = count()
    with ExitStack() as cleanup:

        def host_pid(bed, host):
            process = cleanup.enter_context(bed.popen(host, ["cat"], stdin=-1, stdout=-1, bufsize=0))
            process.stdin.write(b"\n")
            process.stdout.read(1)  # it is inside by now
            return process.pid

        def start(script, size=3, bed=None, **keywords):
            job = Job(nursery, tmp_path / f"job{next(numbers)}")
            job.folder.mkdir()
            for rank in range(size):
                interface = bed.environment(0)["GLOO_SOCKET_IFNAME"] if bed else "lo"
                request = {
                    "script": script,
                    "keywords": keywords,
                    "folder": str(job.folder),
                    "variables": {
                        "RANK": str(rank),
                        "WORLD_SIZE": str(size),
                        "GLOO_SOCKET_IFNAME": interface,
                    },
                    "host": bed and host_pid(bed, bed.topology.host_of_rank[rank]),
                }
                job.pids.append(nursery(request))
            cleanup.callback(job.kill)
            return job

        yield start


@pytest.fixture
def testbed():
    if not available():
        pytest.skip("needs network namespaces, ip and tc")
    with ExitStack() as beds:
        yield lambda **network: beds.enter_context(Testbed({"network": {"host_rate": "1 Gbit/s", **network}}))
