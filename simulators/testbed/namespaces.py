"""Nameless namespaces, which the kernel removes together with their links and mounts once they are empty."""

import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

# Debian keeps ip and tc off an ordinary user's PATH.
_TOOL_PATH = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"

# Every step is an exec, so the command keeps the pid that its caller sees, and gets its signals.
# Entering one's own user namespace is an error, and entering a mount namespace changes directory.
_ENTER = """
ns=/proc/$1/ns; shift
[ /proc/self/ns/user -ef $ns/user ] && user= || user="--user=$ns/user --preserve-credentials"
exec nsenter $user --net=$ns/net --mount=$ns/mnt --uts=$ns/uts --ipc=$ns/ipc --time=$ns/time_for_children \
    env --chdir="$PWD" "$@"
"""


class TestbedError(RuntimeError):
    """The machine refused to build or change the network."""

    __test__ = False


class Namespaces:
    """One machine's network, mount, hostname, IPC and time namespaces."""

    def __init__(self, parent: "Namespaces | None" = None, clock_offset_seconds: int = 0) -> None:
        offset = str(clock_offset_seconds)
        unshare = ["unshare", "--net", "--mount", "--uts", "--ipc", "--time"]
        unshare += ["--monotonic", offset, "--boottime", offset]
        if parent is None and os.geteuid() != 0:
            unshare.append("--map-root-user")
        outside = Path("/proc/self/ns/net").stat().st_ino
        argv = [*unshare, sys.executable, "-IS", str(Path(__file__).with_name("keeper.py")), str(outside)]
        # In a session of its own, the keeper outlives a signal to the testbed's process group.
        self._keeper = subprocess.Popen(
            parent.command(argv) if parent else argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            text=True,
        )
        assert self._keeper.stdout
        if (answer := self._keeper.stdout.readline()) != "ready\n":
            self.close()
            raise TestbedError(f"cannot create namespaces: {answer.strip()}")
        self.pid = self._keeper.pid

    def command(self, argv: Sequence[str | os.PathLike[str]]) -> list[str]:
        return ["sh", "-c", _ENTER, "enter", str(self.pid), *map(str, argv)]

    def configure(self, argv: Sequence[str], lines: Iterable[str]) -> None:
        """Run a tool inside, with these lines as its input."""
        done = subprocess.run(
            self.command(argv),
            input="".join(line + "\n" for line in lines),
            capture_output=True,
            text=True,
            env={"PATH": _TOOL_PATH},
            cwd="/",
        )
        if done.returncode:
            raise TestbedError(f"{argv[0]} failed: {' '.join(done.stderr.split())}")

    def close(self) -> None:
        """Kill whatever still runs inside."""
        # A byte, and not only the pipe's end, since a forked child may hold the pipe open too.
        self._keeper.communicate("\n")
