"""The processes of one command across the testbed, waited for as one."""

import math
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from typing import IO, Any

# After one process fails, the others get this long to end by themselves, and as long again after SIGTERM.
GRACE_SECONDS = 3.0


class Job:
    def __init__(self, argv: Sequence[str | os.PathLike[str]], capture: bool) -> None:
        self.processes: list[subprocess.Popen[Any]] = []
        """In the order of hosts, or of ranks."""
        self._argv = list(argv)
        self._files: dict[str, list[IO[str]]] = {"stdout": [], "stderr": []} if capture else {}

    def streams(self) -> dict[str, IO[str]]:
        """Where the next process writes. Files and not pipes, so that it never waits for a reader."""
        for files in self._files.values():
            files.append(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        return {name: files[-1] for name, files in self._files.items()}

    def wait(self, timeout: float | None = None) -> "subprocess.CompletedProcess[str]":
        """The first failing exit code, or 0, with any captured output joined in the order of `processes`."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        code = 0
        try:
            while True:
                codes = [process.poll() for process in self.processes]
                if not code and (code := next(filter(None, codes), 0)):
                    deadline = time.monotonic() + GRACE_SECONDS
                if None not in codes or time.monotonic() >= deadline:
                    break
                time.sleep(0.02)
        finally:
            self._stop()
            stdout, stderr = self._text("stdout"), self._text("stderr")
        if None in codes and not code:
            raise subprocess.TimeoutExpired(self._argv, timeout or 0, stdout, stderr)
        return subprocess.CompletedProcess(self._argv, code, stdout, stderr)

    def _stop(self) -> None:
        for process in self.processes:
            process.terminate()
        deadline = time.monotonic() + GRACE_SECONDS
        for process in self.processes:
            try:
                process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _text(self, stream: str) -> str:
        parts = []
        for file in self._files.pop(stream, []):
            with file:
                file.seek(0)
                parts.append(file.read())
        return "".join(parts)
