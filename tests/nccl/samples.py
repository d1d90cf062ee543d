"""Small made-up logs in the layout of nccl-tests."""

from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2].parent / "shared/nccl-tests"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the published logs are absent")

TIMES = {1024: 20.5, 4096: 31.25, 16384: 12000}
FOOTER = "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 1.5\n"


def log(times=TIMES, hosts=("node-a", "node-b"), old=False, program="all_reduce"):
    group, root, check, exact = ("", "", "error", "2e-07") if old else ("Group  0 ", "-1", "#wrong", "0")
    lines = [] if old else [f"# Collective test starting: {program}_perf"]
    lines += [
        f"#  Rank {i:2} {group}Pid {70 + i} on {host} device  0 [0x07] GPU" for i, host in enumerate(hosts)
    ]
    lines += [
        "#  size  count  type  redop  " + ("" if old else "root") + f"  time  algbw  busbw  {check}" * 2
    ]
    lines += ["#  (B)  (elements)  (us)  (GB/s)  (GB/s)  (us)  (GB/s)  (GB/s)"]
    for size, time in times.items():
        halves = f"  {time}  0.11  0.12  {exact}  {time + 1}  0.21  0.22  {exact}"
        lines.append(f"  {size}  {size // 4}  float  sum  {root}{halves}")
    return "\n".join(lines) + "\n" + FOOTER
