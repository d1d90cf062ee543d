"""Runs a program in fresh processes and returns its outcome. Several threads may use one runner."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
STALL_SECONDS = 10


@dataclass
class Outcome:
    """Each list has one entry for each rank. The counts are sums over the ranks."""

    exit_codes: list
    """None for a rank that hung."""
    results: list
    """Dicts from a step's place to what it gave, in the order in which they came."""
    outputs: list
    calls: int
    plans: int


class Runner:
    def __init__(self):
        variables = {name: value for name, value in os.environ.items() if not name.startswith("DYNAMICCL_")}
        # With -P and the repository last, PYTHONPATH can name another dynamiccl to test.
        paths = [
            str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path
        ]
        variables["PYTHONPATH"] = os.pathsep.join([*paths, str(ROOT)])
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}  # one thread, as torchrun sets
        self._nursery = subprocess.Popen(
            [sys.executable, "-P", "-m", "tests.programs.nursery"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=variables,
            text=True,
            bufsize=1,
            start_new_session=True,
        )
        if not (line := self._nursery.stdout.readline()):
            raise RuntimeError("the nursery did not start")
        self.versions = json.loads(line)
        self._changed, self._answered, self._closed = threading.Condition(), set(), False
        threading.Thread(target=self._read_answers, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._nursery.kill()  # and with it every launcher and rank
        self._nursery.wait()

    def run(self, program, enable, stall_seconds=STALL_SECONDS):
        with tempfile.TemporaryDirectory(prefix="program-", ignore_cleanup_errors=True) as name:
            request = {"program": program, "enable": enable, "stall_seconds": stall_seconds}
            Path(name, "request.json").write_text(json.dumps(request))
            with self._changed:
                self._nursery.stdin.write(f"{name}\n")
                self._changed.wait_for(lambda: name in self._answered or self._closed)
                self._answered.discard(name)
            return _read(Path(name), program["size"])

    def _read_answers(self):
        for line in self._nursery.stdout:
            with self._changed:
                self._answered.add(line.rstrip("\n"))
                self._changed.notify_all()
        with self._changed:
            self._closed = True
            self._changed.notify_all()


def _read(folder, size):
    def texts(suffix):
        paths = [folder / f"{rank}.{suffix}" for rank in range(size)]
        return [path.read_text(errors="replace") if path.exists() else "" for path in paths]

    counts = "".join(texts("counts"))
    return Outcome(
        exit_codes=json.loads((folder / "exit_codes.json").read_text()),
        results=[dict(map(json.loads, text.splitlines())) for text in texts("results")],
        outputs=texts("out"),
        calls=counts.count("c"),
        plans=counts.count("p"),
    )
