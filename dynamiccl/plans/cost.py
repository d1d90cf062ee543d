"""How long a plan takes on a topology."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dynamiccl.network.topology import Topology
from dynamiccl.plans.plan import REDUCING, SHARING, Plan, Trees


@dataclass(frozen=True)
class Software:
    """What an implementation adds to the wire's time. The figures are fitted on the testbed."""

    call_seconds: float
    hop_seconds: float
    """To wake the next rank along a path."""
    message_seconds: float
    """Of CPU, to send or receive one chunk."""
    network_rate: float
    """Bytes that a rank's CPU moves through sockets each second."""
    local_rate: float
    """The same, between ranks of one host."""
    efficiency: float
    """The share of a link's rate that is reached."""


OURS = Software(60e-6, 40e-6, 12e-6, 2.5e9, 10e9, 0.99)
GLOO = Software(100e-6, 200e-6, 60e-6, 2.5e9, 2.5e9, 0.94)


class Load:
    """What one set of trees asks of each link and rank. It depends on placement but not on rates."""

    def __init__(self, collective: str, trees: Trees, topology: Topology) -> None:
        self.phases = (collective in REDUCING) + (collective in SHARING)
        host_of = np.array(topology.host_of_rank, np.int32)
        rack_of = np.array(topology.rack_of_host, np.int32)[host_of]
        shares = trees.shares / trees.shares.sum()
        leaves_host = host_of[trees.parents] != host_of
        leaves_rack = rack_of[trees.parents] != rack_of

        # Depth, hosts left and racks left, summed to the top of each tree in one pass of 21 bits each.
        path = trees.to_top(1 + (leaves_host.astype(np.int64) << 21) + (leaves_rack.astype(np.int64) << 42))
        depths = path & (1 << 21) - 1
        self.hops = int(depths.max())
        self.network_hops = int((path >> 21 & (1 << 21) - 1).max())
        self.cross_hops = int((path >> 42).max())

        def levels(edges: NDArray, end_of: NDArray) -> NDArray:
            """loads[direction, level, end]: messages that each end sends up, and receives from below."""
            slices, ranks = np.nonzero(edges)
            ends = int(end_of.max()) + 1
            row, weights = depths[edges] * ends, shares[slices]
            loads = [
                np.bincount(row + end_of[side], weights, (self.hops + 1) * ends)
                for side in (ranks, trees.parents[edges])
            ]
            return np.reshape(loads, (2, -1, ends))

        links = np.concatenate([levels(leaves_host, host_of), levels(leaves_rack, rack_of)], axis=2)
        self.by_level = links.max(axis=0)
        # The way down mirrors the way up, so two phases load each direction with the sum of both.
        self.total = links.sum(axis=(0, 1)) if self.phases == 2 else links.sum(axis=1).max(axis=0)

        def busiest_rank(edges: NDArray, weights: NDArray) -> float:
            amounts = edges * weights[:, None]
            from_below = np.bincount(trees.parents.ravel(), amounts.ravel(), topology.size)
            return self.phases * float((amounts.sum(axis=0) + from_below).max())

        self.network_share = busiest_rank(leaves_host, shares)
        self.local_share = busiest_rank(trees.is_edge & ~leaves_host, shares)
        self.messages = busiest_rank(trees.is_edge, np.ones(len(shares)))

    def seconds(self, plan: Plan, topology: Topology, nbytes: int, software: Software = OURS) -> float:
        """`topology` has the placement that this load was made for, with any rates and latencies."""
        per_message = nbytes / software.efficiency / np.array(topology.host_rates + topology.uplink_rates)
        chunks = plan.chunks(nbytes)
        # The first chunk passes each level in turn. The rest follow at the pace of the slowest link.
        unpipelined = self.phases * (self.by_level * per_message).max(axis=1).sum()
        bottleneck = (self.total * per_message).max()
        wire = bottleneck + max(0.0, unpipelined - bottleneck) / chunks
        cpu = nbytes * (self.network_share / software.network_rate + self.local_share / software.local_rate)
        cpu += chunks * self.messages * software.message_seconds
        latency = self.phases * (
            self.hops * software.hop_seconds
            + (self.network_hops - self.cross_hops) * topology.latency
            + self.cross_hops * topology.cross_latency
        )
        return float(software.call_seconds + latency + max(wire, cpu) + min(wire, cpu) / (chunks + 1))


def wire_limit_seconds(topology: Topology, nbytes: int) -> float:
    """No all-reduce is faster: every link carries the message once, and a level 2(k−1) times in all."""
    levels = [topology.host_rates, topology.uplink_rates]
    limits = [max(1 / min(rates), 2 * (len(rates) - 1) / sum(rates)) for rates in levels if len(rates) > 1]
    return nbytes * max(limits, default=0.0)
