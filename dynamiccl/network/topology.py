"""A network as the planner sees it: ranks on hosts, and a tree of links that joins the hosts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import Self

# TCP carries 1448 bytes in each 1514-byte Ethernet frame.
PAYLOAD_SHARE = 1448 / 1514
MOST_LEVELS = 64
LONG_SECONDS = 1e-3
"""From this latency a path is *long*: TCP's window and its ramp matter more than the hosts' own delays."""


@dataclass(frozen=True)
class Uplink:
    """Joins a host or a switch to the switch above it. Rates are payload bytes per second."""

    parent: int
    up: float
    down: float
    latency: float = 0.0
    """One way, in seconds."""
    at_least: bool = False
    """The probe's cores could not fill it, so its true rates are higher."""

    def __post_init__(self) -> None:
        if not (0 < self.up < inf and 0 < self.down < inf):
            raise ValueError("link rates must be positive and finite")
        if not 0 <= self.latency < inf:
            raise ValueError("latencies must be finite and not negative")

    @property
    def rate(self) -> float:
        return min(self.up, self.down)

    @property
    def is_long(self) -> bool:
        """A path's latency is shared by its two top links."""
        return 2 * self.latency >= LONG_SECONDS


@dataclass(frozen=True)
class Machine:
    """What a rank's own software costs. A job measures them, and a simulation takes these."""

    message_seconds: float = 12e-6
    """Of CPU, to send or receive one chunk."""
    network_rate: float = 2.5e9
    """Bytes that a core moves through sockets each second."""
    local_rate: float = 10e9
    """The same, through shared memory."""
    window_nbytes: float = 2.8e6
    """The most that the kernel lets one connection have in flight."""

    def __post_init__(self) -> None:
        if not all(0 < value < inf for value in vars(self).values()):
            raise ValueError("a machine's figures must be positive and finite")


@dataclass(frozen=True)
class Topology:
    """Ranks on one host share memory. Hosts and switches are the tree's *nodes*.

    The hosts are numbered first, and each switch after all that is below it. The last is the root, and every
    other node has an uplink. A switch with hosts on it is a *rack*.
    """

    host_of_rank: tuple[int, ...]
    host_names: tuple[str, ...]
    uplinks: tuple[Uplink, ...]
    interfaces: int = 1
    """Of each host. Its uplink stands for them all together."""
    machine: Machine = Machine()

    def __post_init__(self) -> None:
        if not self.hosts or set(self.host_of_rank) != set(range(self.hosts)):
            raise ValueError("every host needs a name and a rank")
        parents = [link.parent for link in self.uplinks]
        switches = set(range(self.hosts, self.root + 1))
        if not switches or set(parents) != switches or any(up <= node for node, up in enumerate(parents)):
            raise ValueError("the uplinks must form a tree, with each switch after all that is below it")
        depths = [0] * (self.root + 1)
        for node in reversed(range(self.root)):
            depths[node] = depths[parents[node]] + 1
        if max(depths) > MOST_LEVELS or self.interfaces < 1:
            raise ValueError(f"expected at most {MOST_LEVELS} levels, and at least one interface")

    @classmethod
    def of_racks(
        cls,
        host_of_rank: Sequence[int],
        rack_of_host: Sequence[int],
        host_names: Sequence[str],
        host_rates: Sequence[float],
        uplink_rates: Sequence[float],
        latency: float = 50e-6,
        cross_latency: float = 100e-6,
    ) -> Self:
        """Racks on one switch. The latencies are between two hosts of one rack, and of two."""
        hosts, racks = len(host_names), len(uplink_rates)
        if set(rack_of_host) != set(range(racks)) or not len(rack_of_host) == len(host_rates) == hosts:
            raise ValueError("every host needs a name, a rate and a rack, and every rack a host")
        pairs = zip(rack_of_host, host_rates, strict=True)
        links = [Uplink(hosts + rack, rate, rate, latency / 2) for rack, rate in pairs]
        more = max(0.0, cross_latency - latency) / 2
        links += [Uplink(hosts + racks, rate, rate, more) for rate in uplink_rates if racks > 1]
        return cls(tuple(host_of_rank), tuple(host_names), tuple(links))

    @property
    def size(self) -> int:
        return len(self.host_of_rank)

    @property
    def hosts(self) -> int:
        return len(self.host_names)

    @property
    def root(self) -> int:
        return len(self.uplinks)

    @property
    def uplink_rates(self) -> tuple[float, ...]:
        """Of the switches' uplinks, the racks' first."""
        return tuple(link.rate for link in self.uplinks[self.hosts :])

    @property
    def parents(self) -> tuple[int, ...]:
        return tuple(link.parent for link in self.uplinks)

    @cached_property
    def children(self) -> list[list[int]]:
        """Of each node."""
        children: list[list[int]] = [[] for _ in range(self.root + 1)]
        for node, link in enumerate(self.uplinks):
            children[link.parent].append(node)
        return children

    @cached_property
    def paths(self) -> list[tuple[int, ...]]:
        """For each node, those on the way down to it from the root, which is left out."""
        paths: list[tuple[int, ...]] = [()] * (self.root + 1)
        for node in reversed(range(self.root)):
            paths[node] = (*paths[self.uplinks[node].parent], node)
        return paths

    @cached_property
    def levels(self) -> list[list[int]]:
        """levels[depth][host]: the node that it is under, from the root's children down to the hosts."""
        paths = self.paths[: self.hosts]
        return [[path[min(depth, len(path) - 1)] for path in paths] for depth in range(max(map(len, paths)))]

    @cached_property
    def hosts_under(self) -> list[list[int]]:
        """Each node."""
        under: list[list[int]] = [[] for _ in range(self.root + 1)]
        for host in range(self.hosts):
            for node in self.root, *self.paths[host]:
                under[node].append(host)
        return under

    @property
    def racks(self) -> list[list[int]]:
        """The ranks of each rack."""
        racks: dict[int, list[int]] = {}
        for rank, host in enumerate(self.host_of_rank):
            racks.setdefault(self.uplinks[host].parent, []).append(rank)
        return [ranks for _, ranks in sorted(racks.items())]

    def route(self, host: int, other: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The nodes whose uplinks a packet goes up, and then those whose uplinks it goes down."""
        here, there = self.paths[host], self.paths[other]
        shared = sum(this == that for this, that in zip(here, there, strict=False))
        return here[shared:], there[shared:]

    def path_rate(self, host: int, other: int) -> float:
        """What a flow from one host to another gets on an idle network."""
        ups, downs = self.route(host, other)
        rates = [self.uplinks[node].up for node in ups] + [self.uplinks[node].down for node in downs]
        return min(rates, default=inf)

    def path_latency(self, host: int, other: int) -> float:
        ups, downs = self.route(host, other)
        return sum(self.uplinks[node].latency for node in ups) + sum(self.uplinks[n].latency for n in downs)

    @cached_property
    def longest_latency(self) -> float:
        """Between any two hosts."""
        reach, longest = [0.0] * (self.root + 1), 0.0
        for switch in range(self.hosts, self.root + 1):
            below = sorted(reach[node] + self.uplinks[node].latency for node in self.children[switch])
            reach[switch], longest = below[-1], max(longest, sum(below[-2:]) * (len(below) > 1))
        return longest

    def restricted(self, ranks: Sequence[int]) -> Self:
        """The part of the network that a subgroup of these ranks uses, renumbered from 0."""
        hosts = list(dict.fromkeys(self.host_of_rank[rank] for rank in ranks))
        paths = [(self.root, *self.paths[host][:-1]) for host in hosts]
        common = set(paths[0]).intersection(*paths)
        nodes = hosts + sorted(set().union(*paths) - common) + [min(common)]
        numbers = {node: number for number, node in enumerate(nodes)}
        links = [self.uplinks[node] for node in nodes[:-1]]
        return replace(
            self,
            host_of_rank=tuple(numbers[self.host_of_rank[rank]] for rank in ranks),
            host_names=tuple(self.host_names[host] for host in hosts),
            uplinks=tuple(replace(link, parent=numbers[link.parent]) for link in links),
        )
