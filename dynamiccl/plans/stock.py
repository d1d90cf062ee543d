"""What stock Gloo does on the wire, written as plans so that the cost model can price it."""

import numpy as np

from dynamiccl.plans.plan import Plan, Trees
from dynamiccl.plans.ring import chains

STOCK = "stock"
SEGMENT_NBYTES = 1 << 20
WHOLE = 1 << 62


def stock_plans(collective: str, size: int) -> list[Plan]:
    """The phases that run one after another. A rooted collective is priced with its root at rank 0."""
    ranks = np.arange(size, dtype=np.int32)
    if collective == "broadcast":  # a binomial tree, not pipelined
        parents = [rank - (1 << rank.bit_length() >> 1) for rank in range(size)]
        return [Plan(collective, Trees.even(np.array([parents], np.int32)), WHOLE)]
    ring = chains(range(size), range(size))
    if collective == "all_gather":
        return [Plan(collective, ring, SEGMENT_NBYTES)]
    if collective == "reduce":  # a reduce-scatter, then every shard goes to the root
        to_root = np.tile(ranks, (size, 1))
        to_root[ranks, ranks] = 0
        return [Plan("reduce_scatter", ring, SEGMENT_NBYTES), Plan(collective, Trees.even(to_root), WHOLE)]
    # Gloo's reduce-scatter is an all-reduce of the whole input.
    return [Plan("all_reduce", ring, SEGMENT_NBYTES)]


def ring_share(collective: str, size: int) -> float:
    """The bytes that each rank sends to its neighbour in stock's ring, for each byte of the message."""
    return (size - 1) / size * {"broadcast": 0, "all_gather": 1, "reduce": 1}.get(collective, 2)
