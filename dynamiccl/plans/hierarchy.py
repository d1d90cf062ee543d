"""Plans that combine under each switch before going above it, so that uplinks carry the least they can."""

from collections.abc import Sequence
from math import fsum
from statistics import median_high

import numpy as np
from numpy.typing import NDArray

from dynamiccl.network.topology import Topology
from dynamiccl.plans.plan import ROOTED, SHARDED, Ints, Trees

# Links count as equal while their rates are within these ratios. Uplinks are the bottleneck and are
# measured well. A fast host link is measured against the CPU's noise.
UPLINK_TOLERANCE = 1.15
HOST_TOLERANCE = 1.25
SHARE_UNITS = 1 << 20


def hierarchy(collective: str, topology: Topology, root: int) -> Trees:
    """Every rank carries part of its rack's traffic, in proportion to what its link can take."""
    host_of = np.array(topology.host_of_rank)
    return _trees(collective, topology, root, _node_shares(topology), 1 / np.bincount(host_of)[host_of])


def leaders(collective: str, topology: Topology, root: int) -> Trees:
    """One rank carries all of its rack's traffic, in fewer and larger messages."""
    shares, in_host = _node_shares(topology), np.zeros(topology.size)
    for nodes in topology.children[topology.hosts :]:
        if max(nodes) < topology.hosts:
            rates = _levelled([topology.uplinks[host].rate for host in nodes], HOST_TOLERANCE)
            shares[nodes] = np.arange(len(nodes)) == rates.index(max(rates))
    in_host[np.unique(topology.host_of_rank, return_index=True)[1]] = 1
    return _trees(collective, topology, root, shares, in_host)


def _node_shares(topology: Topology) -> NDArray:
    """Each host's or switch's share of the work of the switch above it."""
    shares = np.ones(topology.root)
    for switch in range(topology.hosts, topology.root + 1):
        nodes = topology.children[switch]
        tolerance = HOST_TOLERANCE if max(nodes) < topology.hosts else UPLINK_TOLERANCE
        slope = len(nodes) - 2 + (switch != topology.root)
        shares[nodes] = _balance([topology.uplinks[node].rate for node in nodes], slope, tolerance)
    return shares


def _trees(collective: str, topology: Topology, root: int, node_shares: NDArray, in_host: NDArray) -> Trees:
    """A slice has one *head* under each node: a rank that sums what is there, and speaks for it above."""
    levels = np.array(topology.levels)[:, topology.host_of_rank]
    # within[d] is each rank's share of the work of its node at level d − 1, and within[0] of the whole.
    within = [in_host]
    for nodes, above in zip(levels[::-1], [*levels[-2::-1], -1], strict=True):
        within.insert(0, within[0] * np.where(nodes != above, node_shares[nodes], 1))
    units = np.rint(np.array([*within[:-1], np.ones(topology.size)]) * SHARE_UNITS).astype(np.int64)
    if collective in ROOTED:
        tops, shares = np.array([0]), np.ones(1, np.int64)
    elif collective in SHARDED:
        tops, shares = np.arange(topology.size), np.ones(topology.size, np.int64)
    else:
        tops = np.flatnonzero(units[0])
        shares = units[0][tops]

    slices, ranks = np.arange(len(tops))[:, None], np.arange(topology.size)
    heads: list[Ints] = [tops[:, None]]
    for nodes, weights in zip(levels, units[1:], strict=True):
        group_of = np.unique(nodes, return_inverse=True)[1]
        chosen = _heads(group_of, weights, tops, shares)
        chosen[slices, group_of[heads[-1]]] = heads[-1]  # a switch's head is also the head where it is
        heads.append(chosen[:, group_of])
    parents = heads.pop()
    while heads:
        parents = np.where(parents == ranks, heads.pop(), parents)
    trees = Trees(parents.astype(np.int32), shares)
    return trees.rerooted(root) if collective in ROOTED else trees


def _heads(group_of: Ints, units: Ints, tops: Ints, shares: Ints) -> Ints:
    """heads[slice, group]: the member that speaks for each group, spread in proportion to `units`.

    A slice goes to the member at the same relative position as the slice has among those of its own
    group, so between equal groups each rank talks to one twin.
    """
    by_group = [np.flatnonzero(group_of == group) for group in range(group_of.max() + 1)]
    position = np.zeros(len(tops))
    for group in np.unique(group_of[tops]):
        own = np.flatnonzero(group_of[tops] == group)
        position[own] = (np.cumsum(shares[own]) - shares[own] / 2) / shares[own].sum()
    columns = [
        members[np.searchsorted(np.cumsum(units[members]), position * units[members].sum())]
        for members in by_group
    ]
    return np.stack(columns, axis=1)


def _balance(rates: Sequence[float], slope: int, tolerance: float) -> list[float]:
    """How much each of a switch's k children should sum, so that the slowest link ends soonest.

    One that sums a share w sends the other 1 − w away, and its w of the result to k − 1 others. So its link
    carries 1 + (k − 2)·w messages each way. One that also takes its share higher up carries w more.
    Either way the load is 1 + slope·w.

    If all links end at time T, then 1 + slope·wᵢ = T·rᵢ, so wᵢ = (T·rᵢ − 1) / slope. The shares add up to 1,
    so T = (slope + k) / Σrᵢ. A link with T·rᵢ < 1 would need a negative share: it gets none, and T is
    found again without it. With no slope, the shares make no difference.
    """
    if slope <= 0:
        return [1 / len(rates)] * len(rates)
    rates = _levelled(rates, tolerance)
    working = sorted(rates, reverse=True)
    while (seconds := (slope + len(working)) / fsum(working)) * working[-1] < 1:
        working.pop()
    return [max(0.0, (seconds * rate - 1) / slope) for rate in rates]


def _levelled(rates: Sequence[float], tolerance: float) -> list[float]:
    usual = median_high(rates)
    return [usual if usual / tolerance < rate < usual * tolerance else rate for rate in rates]
