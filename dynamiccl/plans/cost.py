"""How long a plan takes on a topology."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dynamiccl.network.topology import LONG_SECONDS, Machine, Topology
from dynamiccl.plans.plan import REDUCING, SHARDED, SHARING, Plan, Trees


class Software(NamedTuple):
    """An implementation's costs in messages of the machine at hand. The ratios are fitted on the testbed."""

    call: float
    hop: float
    """To wake the next rank along a path."""
    chunk: float
    efficiency: float
    """The share of a link's rate that is reached."""
    queued: float
    """On a full link, the share of a window's turn that it spends in queues."""
    segments: int = 0
    """If it has one connection and waits for each segment to be asked for: how many it asks for at once."""


OURS = Software(5, 3.3, 1, 0.99, 0.25)
GLOO = Software(8.3, 16.7, 5, 0.94, 0.5, segments=2)
# Without pacing, the connections of a long link overfill its queue, and then back off.
UNPACED_EFFICIENCY = 0.9
# While the wire is the limit, this share of the CPU's time still shows: other work needs the same cores.
CPU_SHARE = 0.1


def link_rates(topology: Topology) -> NDArray:
    """rates[direction, node]: up, then down."""
    return np.array([(link.up, link.down) for link in topology.uplinks]).T


@lru_cache(1)
def host_latencies(topology: Topology) -> NDArray:
    """latencies[host, other], one way."""
    latencies = np.array([link.latency for link in topology.uplinks])
    half = np.zeros((topology.hosts, topology.hosts))
    for nodes, own in _levels(topology):
        half += (nodes[:, None] != nodes) * (latencies[nodes] * own)[:, None]
    return half + half.T


class Load:
    """What one set of trees asks of each link and rank. It depends on placement and latency only."""

    def __init__(self, collective: str, trees: Trees, topology: Topology) -> None:
        reducing, sharing = collective in REDUCING, collective in SHARING
        self.phases, size, links = reducing + sharing, topology.size, len(topology.uplinks)
        host_of = np.array(topology.host_of_rank, np.int32)
        shares = trees.shares / trees.shares.sum()
        self.hops = int(trees.depths.max())
        latencies, remote = _between_ranks(topology)

        # The top of a tree is its own parent. That crosses no link, and is taken out of the rest.
        parents, weights = trees.parents.astype(np.intp), np.repeat(shares, size)
        pairs = np.arange(size) * size + parents
        self.latency = float(trees.to_top(latencies.take(pairs)).max())
        self.is_long = self.latency >= LONG_SECONDS
        upwards = np.bincount(pairs.ravel(), weights, size * size).reshape(size, size)
        np.fill_diagonal(upwards, 0)
        # loads[end, depth, link]: the messages on the edges of that depth, at their lower and upper ends
        loads, rows = np.zeros((2, self.hops + 1, links)), trees.depths * np.intp(links)
        for nodes, own in _levels(topology):
            lower = nodes[host_of]
            upper, counted = lower.take(parents), np.isin(np.arange(links), nodes[own])
            crossing = weights * (lower != upper).ravel()
            for load, end in zip(loads, (lower, upper), strict=True):
                load += counted * np.bincount((rows + end).ravel(), crossing, load.size).reshape(load.shape)
        # Data leaves an edge's lower end on the way up a tree, and its upper end on the way down.
        self.by_level = np.stack([loads] * reducing + [loads[::-1]] * sharing)
        """[phase, direction, depth, link]"""
        self.total = self.by_level.sum(axis=(0, 2))

        self.pairs = upwards + upwards.T if reducing and sharing else upwards if reducing else upwards.T
        """The messages that each rank sends to each other."""
        self.in_flight = 2 * float((self.pairs * latencies).max())
        """The most round-trip seconds that a pair spends, for each window of the message."""
        in_all, far = (each.sum(axis=0) + each.sum(axis=1) for each in (self.pairs, self.pairs * remote))
        self.network_share, self.local_share = float(far.max()), float((in_all - far).max())
        ends = np.bincount(parents.ravel(), minlength=size) + 2 * trees.is_edge.sum(axis=0) - len(shares)
        self.messages = self.phases * float(ends.max())

    def wire_seconds(self, topology: Topology, nbytes: float, sure: bool = False) -> float:
        """The busiest link's time. With `sure`, only of the links that a probe is sure to have filled."""
        counted = [not (sure and (link.at_least or link.is_long)) for link in topology.uplinks]
        return nbytes * float((self.total / link_rates(topology) * counted).max())

    def seconds(self, plan: Plan, topology: Topology, nbytes: int, software: Software = OURS) -> float:
        """`topology` has the placement and latencies that this load was made for, with any rates."""
        machine, chunks, rates = topology.machine, plan.chunks(nbytes), link_rates(topology)
        efficiency, window_nbytes = software.efficiency, plan.connections * machine.window_nbytes
        if software.segments:
            rates[:, : topology.hosts] /= topology.interfaces
            window_nbytes = min(window_nbytes, software.segments * plan.chunk_nbytes)
            machine = Machine(machine.message_seconds, machine.network_rate, machine.network_rate)
        elif self.is_long and not plan.paced:
            efficiency *= UNPACED_EFFICIENCY
        per_message = nbytes / efficiency / rates
        # The first chunk passes each level in turn. The rest follow at the pace of the slowest link.
        unpipelined = (self.by_level * per_message[:, None]).max(axis=(1, 3)).sum()
        direction, link = np.unravel_index((self.total * per_message).argmax(), rates.shape)
        by_phase = self.by_level[:, direction, :, link].sum(axis=1) * per_message[direction, link]
        bottleneck = by_phase.sum()
        wire = bottleneck + max(0.0, unpipelined - bottleneck) / chunks
        # Each connection carries a chunk at its share of the rate, and they do not all end together.
        wire += (plan.connections - 1) * by_phase.max() / chunks
        wire = max(wire, software.queued * wire + self.in_flight * nbytes / window_nbytes)
        cpu = nbytes * (self.network_share / machine.network_rate + self.local_share / machine.local_rate)
        cpu += chunks * self.messages * software.chunk * machine.message_seconds
        waking = machine.message_seconds * (software.call + self.phases * self.hops * software.hop)
        latency = self.phases * self.latency * (2 if software.segments else 1)  # it must ask first
        if not software.segments:  # a link that carries both phases sends one while it waits for the other
            latency -= min(self.latency, bottleneck - by_phase.max())
        return float(waking + latency + max(wire + CPU_SHARE * cpu, cpu) + min(wire, cpu) / (chunks + 1))


def wire_limit_seconds(topology: Topology, nbytes: int, collective: str = "all_reduce") -> float:
    """No call is faster, unless it sends fewer bytes. A rooted one has rank 0 as its root.

    Each link carries what one side has and the other needs, and the last byte must travel. In an all-reduce,
    the k links of a level also carry 2(k − 1) messages between them.
    """
    if topology.hosts == 1:
        return 0.0
    rates, ranks = link_rates(topology), np.bincount(topology.host_of_rank)
    inside = np.array([ranks[hosts].sum() for hosts in topology.hosts_under[:-1]]) / topology.size
    if collective not in SHARDED:
        inside = np.isin(np.arange(topology.root), topology.paths[topology.host_of_rank[0]]) * 1.0
    shared = np.stack([inside, 1 - inside])
    needed = shared * (collective in SHARING) + shared[::-1] * (collective in REDUCING)
    limits = [(needed / rates).max()]
    for nodes in map(np.unique, topology.levels) if collective == "all_reduce" else ():
        limits.append(2 * (len(nodes) - 1) / rates[:, nodes].sum(axis=1).min())
    latency = topology.longest_latency
    if collective not in (*SHARDED, "all_reduce"):
        latency = host_latencies(topology)[topology.host_of_rank[0]].max()
    return float(nbytes * max(limits) + latency)


@lru_cache(1)
def _between_ranks(topology: Topology) -> tuple[NDArray, NDArray]:
    """For each two ranks: their latency, and whether they are on different hosts."""
    host_of = np.array(topology.host_of_rank)
    return host_latencies(topology).take(host_of, 0).take(host_of, 1), host_of[:, None] != host_of


def _levels(topology: Topology) -> list[tuple[NDArray, NDArray]]:
    """Each level's node for each host, and whether it is the host's first level with that node."""
    levels = np.array([[topology.root] * topology.hosts, *topology.levels], np.int32)
    return list(zip(levels[1:], levels[1:] != levels[:-1], strict=True))
