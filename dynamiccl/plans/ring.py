"""A ring that visits each host and each switch once, and so crosses every link as little as a ring can."""

from collections.abc import Sequence

import numpy as np

from dynamiccl.network.topology import Topology
from dynamiccl.plans.plan import REDUCING, ROOTED, Trees


def ring(collective: str, topology: Topology, root: int) -> Trees:
    def place(rank: int) -> tuple:
        # From rank 0 outwards, slowest last: the end of a chain does not have to pass data on.
        path = topology.paths[topology.host_of_rank[rank]]
        return [(node not in first, -topology.uplinks[node].rate, node) for node in path], rank

    first = topology.paths[topology.host_of_rank[0]]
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
