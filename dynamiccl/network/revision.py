"""Compares a map with what was seen later: a new probe, or the job's own traffic."""

from dataclasses import replace

from dynamiccl.constants import TUNING
from dynamiccl.network.topology import Topology


def is_alike(old: Topology, new: Topology) -> bool:
    """Whether two maps differ by no more than a probe's error."""
    return old.parents == new.parents and all(
        max(this.up / that.up, that.up / this.up, this.down / that.down, that.down / this.down)
        < (TUNING.host_change_ratio if node < old.hosts > 2 or this.at_least else TUNING.least_change_ratio)
        for node, (this, that) in enumerate(zip(old.uplinks, new.uplinks, strict=True))
    )


def has_slow_link(topology: Topology) -> bool:
    """Whether a later probe might find that a link has recovered."""
    rates = [link.rate for link in topology.uplinks]
    return len(rates) > topology.hosts or max(rates) >= TUNING.host_change_ratio * min(rates)


def corrected(topology: Topology, excess: float) -> Topology | None:
    """A better map, if there is one, given that calls ran at `excess` times the rate that this one allows.

    A test is too short to fill a link that is both long and fast, but the job's calls are not.
    """
    if excess < TUNING.least_change_ratio or not min(topology.uplinks, key=lambda link: link.rate).is_long:
        return None
    links = (
        replace(link, up=link.up * excess, down=link.down * excess) if link.is_long else link
        for link in topology.uplinks
    )
    return replace(topology, uplinks=tuple(links))
