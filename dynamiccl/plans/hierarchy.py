"""Plans that combine within a host, then within a rack, so that each uplink carries the least it can."""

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
    rack_of_host = np.array(topology.rack_of_host)
    several_racks = len(topology.uplink_rates) > 1
    host_shares = np.zeros(len(rack_of_host))
    for rack in range(len(topology.uplink_rates)):
        hosts = np.flatnonzero(rack_of_host == rack)
        rates = [topology.host_rates[host] for host in hosts]
        host_shares[hosts] = _balance(rates, len(hosts) - 2 + several_racks, HOST_TOLERANCE)
    host_of = np.array(topology.host_of_rank)
    return _trees(collective, topology, root, (host_shares / np.bincount(host_of))[host_of])


def leaders(collective: str, topology: Topology, root: int) -> Trees:
    """One rank carries all of its rack's traffic, in fewer and larger messages."""
    in_rack = np.zeros(topology.size)
    for ranks in topology.racks:
        rates = _levelled(
            [topology.host_rates[topology.host_of_rank[rank]] for rank in ranks], HOST_TOLERANCE
        )
        in_rack[ranks[rates.index(max(rates))]] = 1
    return _trees(collective, topology, root, in_rack)


def _trees(collective: str, topology: Topology, root: int, in_rack: NDArray) -> Trees:
    """`in_rack` is each rank's share of its rack's work."""
    host_of = np.array(topology.host_of_rank)
    rack_of = np.array(topology.rack_of_host)[host_of]
    units = np.rint(in_rack * SHARE_UNITS).astype(np.int64)
    if collective in ROOTED:
        tops, shares = np.array([root]), np.ones(1, np.int64)
    elif collective in SHARDED:
        tops, shares = np.arange(topology.size), np.ones(topology.size, np.int64)
    else:
        rack_shares = _balance(topology.uplink_rates, len(topology.uplink_rates) - 2, UPLINK_TOLERANCE)
        shares = np.rint(np.array(rack_shares)[rack_of] * units).astype(np.int64)
        tops = np.flatnonzero(shares)
        shares = shares[tops]

    slices = np.arange(len(tops))
    rack_heads = _heads(rack_of, units, tops, shares)
    rack_heads[slices, rack_of[tops]] = tops
    host_heads = _heads(host_of, np.ones_like(units), tops, shares)
    host_heads[slices[:, None], host_of[rack_heads]] = rack_heads

    ranks = np.arange(topology.size)
    parents = host_heads[:, host_of]
    parents = np.where(parents == ranks, rack_heads[:, rack_of], parents)
    return Trees(np.where(parents == ranks, tops[:, None], parents).astype(np.int32), shares)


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
    """How much of the message each of k hosts or racks should sum, so that the slowest link ends soonest.

    One that sums a share w sends the other 1 − w away, and its w of the result to k − 1 others. So its link
    carries 1 + (k − 2)·w messages each way. A host that also takes its share to other racks carries w more.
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
