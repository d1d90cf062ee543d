"""What the live benchmarks share: their networks, and launching ranks on them."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from simulators.testbed import Testbed

HERE = Path(__file__).parent
DYNAMICCL = [sys.executable, "-m", "dynamiccl"]
TIMEOUT_SECONDS = 900


def racks(placement: Sequence[int], uplink: str | list[str] = "250 Mbit/s", **network: object) -> dict:
    """Hosts with 4 Gbit/s links, in the racks that `placement` gives."""
    layout = {"hosts": len(placement), "racks": max(placement) + 1, "placement": list(placement)}
    return {"network": {**layout, "host_rate": "4 Gbit/s", "uplink_rate": uplink, **network}}


def sites(hosts: int, round_trip_ms: float, rate: str = "1 Gbit/s", **network: object) -> dict:
    """Two sites, joined by a link with a drop-tail queue of 30 ms."""
    far = {"cross_latency": f"{round_trip_ms / 2} ms", "queue": "30 ms"}
    return racks([2 * host // hosts for host in range(hosts)], rate, **far | network)


def even(hosts: int, rate: str | list[str] = "1 Gbit/s", **network: object) -> dict:
    return {"network": {"hosts": hosts, "host_rate": rate, **network}}


@contextmanager
def cluster(network: dict | int) -> Iterator[Testbed | int]:
    """A testbed for a scenario. A number stands for that many ranks on this host."""
    if isinstance(network, int):
        yield network
    else:
        with Testbed(network) as bed:
            yield bed


def launch(
    where: Testbed | int, argv: Sequence[str | Path], on_line: Callable[[str], None] | None = None
) -> dict | list:
    """Runs a process for each rank, and returns the JSON that rank 0 printed last."""
    if isinstance(where, int):
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        shared |= {"WORLD_SIZE": str(where), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        environments = [
            os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(where)
        ]
        ranks = [subprocess.Popen(argv, env=each, stdout=subprocess.PIPE) for each in environments]
    else:
        ranks = where.start(argv, per_rank=True, stdout=subprocess.PIPE).processes
    try:
        line = b""
        for line in ranks[0].stdout:
            if on_line:
                on_line(line.decode().strip())
        if any(rank.wait(TIMEOUT_SECONDS) for rank in ranks):
            raise SystemExit(f"a rank failed: {' '.join(map(str, argv))}")
    finally:
        for rank in ranks:
            rank.kill()
    return json.loads(line)


def train(
    where: Testbed | int,
    flags: str,
    tuned: str | None,
    on_line: Callable[[str], None] | None = None,
    script: str = "train.py",
    prefix: Sequence[str] = (),
) -> dict:
    """`tuned` holds dynamiccl's flags, or is None for plain torch."""
    wrapper = [] if tuned is None else [*DYNAMICCL, "exec", *tuned.split()]
    return launch(where, [*prefix, *wrapper, sys.executable, HERE / script, *flags.split()], on_line)


def both(
    where: Testbed | int, script: str, flags: str, on_line: Callable[[str], None] | None = None
) -> list[dict]:
    """The results on stock, and tuned."""
    results = []

    def read(line: str) -> None:
        if line.startswith("{"):
            results.append(json.loads(line))
        elif on_line:
            on_line(line)

    launch(where, [sys.executable, HERE / "both.py", HERE / script, *flags.split()], read)
    return results


def show(title: str, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(*headings, title=title, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=200, markup=False, emoji=False).print(table)


def chosen(cases: dict) -> dict:
    """The cases named on the command line, or all of them."""
    if unknown := set(sys.argv[1:]) - cases.keys():
        raise SystemExit(f"no case {', '.join(unknown)}; the cases are {', '.join(cases)}")
    return {name: cases[name] for name in sys.argv[1:] or cases}
