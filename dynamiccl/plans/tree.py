"""One shallow tree that follows hosts and racks: the fewest messages, with no rank overloaded."""

import numpy as np

from dynamiccl.network.topology import Topology
from dynamiccl.plans.hierarchy import leaders
from dynamiccl.plans.plan import SHARDED, Trees

FAN_OUT = 4


def tree(collective: str, topology: Topology, root: int) -> Trees:
    if collective in SHARDED:
        return leaders(collective, topology, root)
    parents = np.arange(topology.size, dtype=np.int32)
    host_of, rack_of = topology.host_of_rank, topology.rack_of_host
    # The root comes first, so it heads its host, its rack and the whole. A slow host heads nothing else.
    heads = sorted(range(topology.size), key=lambda rank: (rank != root, -topology.host_rates[host_of[rank]]))
    for level in (host_of, [rack_of[host] for host in host_of], [0] * topology.size):
        groups: dict[int, list[int]] = {}
        for rank in heads:
            groups.setdefault(level[rank], []).append(rank)
        for members in groups.values():
            for index, rank in enumerate(members[1:]):
                parents[rank] = members[index // FAN_OUT]
        heads = [members[0] for members in groups.values()]
    return Trees.even(parents[None])
