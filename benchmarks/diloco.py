"""The torchft example across two sites, with one killed and brought back: `python -m benchmarks.diloco`"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.harness import DYNAMICCL, HERE, cluster, show, sites

EXAMPLE = HERE.parent / "integrations/examples/with_torchft.py"
LIGHTHOUSE = Path(sys.executable).with_name("torchft_lighthouse")


class Outcome(NamedTuple):
    sync_seconds: list[float]
    """Of each sync of both sites, but the first before the loss and after it."""
    alone_seconds: float
    """From the kill to the survivor's next sync."""
    back_seconds: float
    """From the restart to the next sync of both."""
    outputs: tuple[str, str]
    """Of both sites, before the loss and after it."""


def run(bed, folder, wrapper, width, syncs=5, victim=1):
    """Each site makes `syncs` syncs with the other before the loss, and as many after it."""
    with ExitStack() as stack:

        def start(host, argv, **options):
            variables = {"TORCHFT_LIGHTHOUSE": f"http://{bed.address(0)}:29510"}
            process = bed.popen(
                host, argv, variables, cwd=folder, text=True, stderr=subprocess.STDOUT, **options
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def site(host, stdout=None):
            argv = [*wrapper, sys.executable, EXAMPLE, str(host), f"--width={width}", "--syncs=1000000"]
            return start(
                host, argv, stdout=stdout or stack.enter_context(Path(folder, "other.out").open("w"))
            )

        def wait_for(count, participants):
            times = []
            for line in survivor.stdout:
                lines.append(line)
                if match := re.fullmatch(rf"sync \d+ of {participants} sites at (\S+)\n", line):
                    times.append(float(match[1]))
                if len(times) == count:
                    return times
            raise RuntimeError("".join(lines))

        def output():
            text = "".join(lines) + Path(folder, "other.out").read_text()
            lines.clear()
            return text

        lighthouse = [LIGHTHOUSE, "--min_replicas=1"]
        start(0, lighthouse, stdout=subprocess.DEVNULL)
        survivor, other, lines = site(1 - victim, subprocess.PIPE), site(victim), []
        before = wait_for(syncs, 2)
        time.sleep((before[-1] - before[-2]) / 2)
        other.kill()
        first = output()
        killed = time.time()
        (alone,) = wait_for(1, 1)
        restarted = time.time()
        site(victim)
        after = wait_for(syncs, 2)
    gaps = [later - earlier for times in (before, after) for earlier, later in pairwise(times)]
    return Outcome(gaps, alone - killed, after[0] - restarted, (first, output()))


if __name__ == "__main__":
    rows = []
    with cluster(sites(2, 70)) as bed, tempfile.TemporaryDirectory() as folder:
        for victim in 1, 0:
            for name, wrapper in ("stock", []), ("tuned", [*DYNAMICCL, "exec"]):
                gaps, *recovery, _ = run(bed, folder, wrapper, width=3000, victim=victim)
                seconds = median(gaps[:4]), *recovery, median(gaps[4:])
                rows.append([f"site {victim}", name, *(f"{each:.2f} s" for each in seconds)])
    headings = (
        "killed",
        "",
        "a sync",
        "until the other syncs alone",
        "restart to a sync of both",
        "a sync after",
    )
    show("DiLoCo with 37 MB of weights, 1 Gbit/s and a 70 ms round trip", headings, rows)
