"""Plans of the fewest hops, for small messages, high latency and shared memory."""

import numpy as np

from dynamiccl.network.topology import Topology
from dynamiccl.plans.plan import ROOTED, SHARDED, Trees


def star(collective: str, topology: Topology, root: int) -> Trees:
    """Everything goes straight to one rank and straight back."""
    if collective in SHARDED:
        return direct(collective, topology, root)
    centre = root if topology.hosts == 1 else 0  # or each root would need connections of its own
    return Trees.even(np.full((1, topology.size), centre, np.int32)).rerooted(root)


def direct(collective: str, topology: Topology, root: int) -> Trees:
    """Every rank is the centre of a star for its own slice."""
    if collective in ROOTED:
        return star(collective, topology, root)
    return Trees.even(np.repeat(np.arange(topology.size, dtype=np.int32)[:, None], topology.size, axis=1))
