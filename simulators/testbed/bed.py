"""Builds a scenario's network, runs commands on its hosts, and changes its links while they run."""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, Self

from dynamiccl.errors import InputError
from dynamiccl.network.quantities import parse_rate
from dynamiccl.network.scenario import Source, load_scenario
from dynamiccl.network.topology import PAYLOAD_SHARE, Topology
from simulators.testbed import wiring
from simulators.testbed.job import Job
from simulators.testbed.namespaces import Namespaces, TestbedError

MAX_HOSTS = 64
DRIFT_TICK_SECONDS = 0.05
CLOCK_GAP_SECONDS = 1000

Argv = Sequence[str | os.PathLike[str]]


class Testbed:
    """Use it in a `with` block. `scenario` is anything that `load_scenario` takes."""

    __test__ = False

    def __init__(self, scenario: Source) -> None:
        self.scenario = load_scenario(scenario)
        self.topology = self.scenario.topology()
        """The network at the scenario's start."""
        self.hosts = self.topology.hosts
        if self.hosts > MAX_HOSTS:
            raise InputError(f"{self.scenario.name}: the testbed builds at most {MAX_HOSTS} hosts")
        assert self.scenario.network
        self._cables = wiring.cables(self.topology, self.scenario.network.impairments())
        self._ports = itertools.count(29501)
        self._shapers: dict[tuple[Namespaces, str], wiring.Shaper] = {}
        self._stopping = threading.Event()
        self._player: Future[None] | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._switches = stack.enter_context(contextlib.closing(Namespaces()))
            self._hosts = [
                stack.enter_context(
                    contextlib.closing(Namespaces(self._switches, CLOCK_GAP_SECONDS * (n + 1)))
                )
                for n in range(self.hosts)
            ]
            for number, cable in enumerate(cable for cable in self._cables if cable.is_delayed):
                stack.enter_context(self._delay_line(cable, number))
            self._switches.configure(["sh"], [wiring.NO_BRIDGE_FILTERS])
            pids = [host.pid for host in self._hosts]
            self._switches.configure(
                ["ip", "-batch", "-"], wiring.switch_links(self.topology, self._cables, pids)
            )
            for number, host in enumerate(self._hosts):
                host.configure(["sh", "-e"], wiring.host_setup(self.topology, number))
            self._reshape(None, self.topology)
            self._thread = stack.enter_context(ThreadPoolExecutor(1))
            stack.callback(self._stop_playing)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def address(self, host: int) -> str:
        return wiring.address(host)

    def command(self, host: int, argv: Argv = ()) -> list[str]:
        """The command line that runs `argv` on a host. It works from outside and from any other host."""
        return self._hosts[host].command(argv)

    def environment(self, host: int, port: int = 29500) -> dict[str, str]:
        """What torchrun and Gloo need on this host."""
        return {
            "PET_NNODES": str(self.hosts),
            "PET_NODE_RANK": str(host),
            "PET_NPROC_PER_NODE": str(self.topology.host_of_rank.count(host)),
            "PET_MASTER_ADDR": self.address(0),
            "PET_MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": ",".join(map(wiring.interface_name, range(self.topology.interfaces))),
            # Every host would otherwise start a thread for each of the one machine's cores.
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
        }

    def popen(
        self, host: int, argv: Argv, env: Mapping[str, str] | None = None, **options: Any
    ) -> "subprocess.Popen[Any]":
        """Start a process on a host. `env` adds to this process's variables and to `environment(host)`."""
        variables = {**os.environ, **self.environment(host), **(env or {})}
        return subprocess.Popen(self.command(host, argv), env=variables, **options)

    def start(
        self,
        argv: Argv,
        per_rank: bool = False,
        env: Mapping[str, str] | None = None,
        capture: bool = False,
        **options: Any,
    ) -> Job:
        """Start `argv` once on each host, or once for each rank with the variables that torchrun sets."""
        port = next(self._ports)
        job = Job(argv, capture)
        for number, host in enumerate(self.topology.host_of_rank if per_rank else range(self.hosts)):
            variables = self.environment(host, port) | (
                self._rank_variables(number, port) if per_rank else {}
            )
            streams = {"stdin": subprocess.DEVNULL, **job.streams(), **options}
            job.processes.append(self.popen(host, argv, {**variables, **(env or {})}, **streams))
        return job

    def run(
        self, argv: Argv, per_rank: bool = False, timeout: float | None = None, **options: Any
    ) -> "subprocess.CompletedProcess[str]":
        """`start`, then `Job.wait`."""
        return self.start(argv, per_rank, **options).wait(timeout)

    def _rank_variables(self, rank: int, port: int) -> dict[str, str]:
        hosts = self.topology.host_of_rank
        return {
            "RANK": str(rank),
            "WORLD_SIZE": str(len(hosts)),
            "LOCAL_RANK": str(rank - hosts.index(hosts[rank])),
            "LOCAL_WORLD_SIZE": str(hosts.count(hosts[rank])),
            "GROUP_RANK": str(hosts[rank]),
            "MASTER_ADDR": self.address(0),
            "MASTER_PORT": str(port),
        }

    def set_uplink(self, rack: int, rate: str) -> None:
        """Give an uplink a line rate such as '100 Mbit/s', both ways. Tiers are numbered after the racks."""
        self._set(self.hosts + rack, rate)

    def set_host_link(self, host: int, rate: str, interface: int | None = None) -> None:
        """Give one of a host's interfaces, or each, a line rate such as '100 Mbit/s', both ways."""
        self._set(host, rate, interface)

    def cut(self, host: int | None = None, *, uplink: int = 0) -> None:
        """Lose every packet on a host's link, or else on an uplink, with no word to either end."""
        self._plug(self.hosts + uplink if host is None else host, "nomaster")

    def restore(self, host: int | None = None, *, uplink: int = 0) -> None:
        """Undo `cut`."""
        node = self.hosts + uplink if host is None else host
        self._plug(node, f"master switch{self.topology.uplinks[node].parent}")

    def play(self) -> None:
        """Play the scenario's drift from its start, in the background, until the testbed closes."""
        self._stop_playing()
        self._reshape(None, self.topology)
        if any(change.changes_link for change in self.scenario.drift):
            self._player = self._thread.submit(self._play, time.monotonic())

    def _play(self, start: float) -> None:
        old = self.topology
        while not self._stopping.wait(DRIFT_TICK_SECONDS):
            new = self.scenario.topology(time.monotonic() - start)
            self._reshape(old, new)
            old = new

    def _stop_playing(self) -> None:
        player, self._player = self._player, None
        if player:
            self._stopping.set()
            player.result()  # Raises if a change could not be played.
            self._stopping.clear()

    def _reshape(self, old: Topology | None, new: Topology) -> None:
        for cable in self._cables:
            if old is None or old.uplinks[cable.node] != new.uplinks[cable.node]:
                link, copies = new.uplinks[cable.node], new.interfaces if cable.node < self.hosts else 1
                self._shape(cable, link.up / copies, link.down / copies)

    def _set(self, node: int, rate: str, interface: int | None = None) -> None:
        for cable in self._cables:
            if cable.node == node and interface in (None, cable.interface):
                self._shape(cable, *[parse_rate(rate) * PAYLOAD_SHARE] * 2)

    def _shape(self, cable: wiring.Cable, up: float, down: float) -> None:
        below = self._hosts[cable.node] if cable.node < self.hosts else self._switches
        for where, device, rate in (below, cable.lower, up), (self._switches, cable.upper, down):
            shaper = wiring.Shaper(device, cable.impairment.queue_seconds)
            command = self._shapers.setdefault((where, device), shaper).command(rate)
            where.configure(["tc", "-batch", "-"], [command])

    def _plug(self, node: int, setting: str) -> None:
        ports = [wiring.upper_port(cable) for cable in self._cables if cable.node == node]
        self._switches.configure(["ip", "-batch", "-"], [f"link set dev {port} {setting}" for port in ports])

    @contextlib.contextmanager
    def _delay_line(self, cable: wiring.Cable, number: int) -> Iterator[None]:
        argv = [sys.executable, "-IS", str(Path(__file__).with_name("delay.py")), *cable.taps]
        argv = self._switches.command([*argv, *map(str, cable.impairment[:2]), str(number)])
        with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            try:
                assert process.stdout
                if (answer := process.stdout.readline()) != "ready\n":
                    cause = (answer + process.stdout.read()).strip().rpartition("\n")[2]
                    raise TestbedError(f"cannot play latency or loss, which need /dev/net/tun: {cause}")
                yield
            finally:
                process.terminate()


@cache
def available() -> bool:
    """Whether this machine lets this user build a testbed."""
    try:
        with Testbed({"network": {"hosts": 1, "host_rate": "1 Gbit/s"}}):
            return True
    except (TestbedError, OSError):
        return False
