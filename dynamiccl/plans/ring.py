"""A ring that visits each host and each rack once, and so crosses every link as little as a ring can."""

from collections.abc import Sequence

import numpy as np

from dynamiccl.network.topology import Topology
from dynamiccl.plans.plan import REDUCING, ROOTED, Trees


def ring(collective: str, topology: Topology, root: int) -> Trees:
    def place(rank: int) -> tuple:
        host = topology.host_of_rank[rank]
        rack = topology.rack_of_host[host]
        # From the root outwards, slowest last: the end of a chain does not have to pass data on.
        return (
            (rack != topology.rack_of_host[topology.host_of_rank[root]], -topology.uplink_rates[rack], rack),
            (host != topology.host_of_rank[root], -topology.host_rates[host], host),
            (rank != root, rank),
        )

    order = sorted(range(topology.size), key=place)
    if collective in ROOTED:
        return chains(order, [root])
    return chains(order[::-1] if collective in REDUCING else order, range(topology.size))


def chains(order: Sequence[int], tops: Sequence[int]) -> Trees:
    """One slice for each of `tops`, whose tree is the ring cut open just before that rank."""
    previous = np.empty(len(order), np.int32)
    previous[list(order)] = np.roll(order, 1)
    parents = np.tile(previous, (len(tops), 1))
    parents[np.arange(len(tops)), tops] = tops
    return Trees.even(parents)
