"""Builds a scenario's network, runs commands on its hosts, and changes its links while they run."""

import contextlib
import itertools
import os
import subprocess
import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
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
        self.hosts = len(self.topology.host_names)
        if self.hosts > MAX_HOSTS:
            raise InputError(f"{self.scenario.name}: the testbed builds at most {MAX_HOSTS} hosts")
        assert self.scenario.network
        if self.scenario.network.model_fields_set & {"latency", "cross_latency"}:
            warnings.warn(f"{self.scenario.name}: the testbed plays rates, but not latency", stacklevel=2)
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
            pids = [host.pid for host in self._hosts]
            self._switches.configure(["ip", "-batch", "-"], wiring.switch_links(self.topology, pids))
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
            "GLOO_SOCKET_IFNAME": wiring.INTERFACE,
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
        """Give a rack's uplink a line rate such as '100 Mbit/s', both ways."""
        self._shape_uplink(rack, parse_rate(rate) * PAYLOAD_SHARE)

    def set_host_link(self, host: int, rate: str) -> None:
        """Give a host's link a line rate such as '100 Mbit/s', both ways."""
        self._shape_host(host, parse_rate(rate) * PAYLOAD_SHARE)

    def cut(self, host: int) -> None:
        """Lose every packet to and from a host, with no word to either end."""
        self._switches.configure(["ip", "-batch", "-"], [f"link set dev port{host} nomaster"])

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
        for rack, rate in enumerate(new.uplink_rates):
            if old is None or old.uplink_rates[rack] != rate:
                self._shape_uplink(rack, rate)
        for host, rate in enumerate(new.host_rates):
            if old is None or old.host_rates[host] != rate:
                self._shape_host(host, rate)

    def _shape_uplink(self, rack: int, payload_rate: float) -> None:
        self._shape(self._switches, [f"out{rack}", f"in{rack}"], payload_rate)

    def _shape_host(self, host: int, payload_rate: float) -> None:
        self._shape(self._hosts[host], [wiring.INTERFACE], payload_rate)
        self._shape(self._switches, [f"port{host}"], payload_rate)

    def _shape(self, where: Namespaces, devices: list[str], payload_rate: float) -> None:
        shapers = [self._shapers.setdefault((where, device), wiring.Shaper(device)) for device in devices]
        where.configure(["tc", "-batch", "-"], [shaper.command(payload_rate) for shaper in shapers])


@cache
def available() -> bool:
    """Whether this machine lets this user build a testbed."""
    try:
        with Testbed({"network": {"hosts": 1, "host_rate": "1 Gbit/s"}}):
            return True
    except (TestbedError, OSError):
        return False
