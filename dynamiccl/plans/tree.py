"""One shallow tree that follows the network's: the fewest messages, with no rank overloaded."""

import numpy as np

from dynamiccl.network.topology import Topology
from dynamiccl.plans.hierarchy import leaders
from dynamiccl.plans.plan import SHARDED, Trees

FAN_OUT = 4


def tree(collective: str, topology: Topology, root: int) -> Trees:
    if collective in SHARDED:
        return leaders(collective, topology, root)
    parents = np.arange(topology.size, dtype=np.int32)
    host_of, links = topology.host_of_rank, topology.uplinks
    # Rank 0 comes first, so it heads all that it is under. A slow host heads nothing else.
    heads = sorted(range(topology.size), key=lambda rank: (rank != 0, -links[host_of[rank]].rate))
    for level in *topology.levels[::-1], [topology.root] * topology.hosts:
        groups: dict[int, list[int]] = {}
        for rank in heads:
            groups.setdefault(level[host_of[rank]], []).append(rank)
        for members in groups.values():
            for index, rank in enumerate(members[1:]):
                parents[rank] = members[index // FAN_OUT]
        heads = [members[0] for members in groups.values()]
    return Trees.even(parents[None]).rerooted(root)
