"""The links of a probed network, named no more exactly than the probe could tell them apart."""

from dataclasses import dataclass
from typing import Literal

from dynamiccl.network.topology import Topology

# Probes are noisy by a fifth or more, so only a link under this share of the normal rate counts as slow.
SLOW_SHARE = 0.5


@dataclass(frozen=True)
class NamedLink:
    kind: Literal["host", "uplink"]
    name: str
    rate: float
    hosts: tuple[str, ...]
    """The hosts behind it."""


def rack_hosts(topology: Topology) -> list[tuple[str, ...]]:
    racks: list[list[str]] = [[] for _ in topology.uplink_rates]
    for name, rack in zip(topology.host_names, topology.rack_of_host, strict=True):
        racks[rack].append(name)
    return [tuple(names) for names in racks]


def links(topology: Topology) -> list[NamedLink]:
    if len(topology.host_names) == 1:
        return []
    racks, uplinks = rack_hosts(topology), topology.uplink_rates
    found = []
    for name, rate, rack in zip(topology.host_names, topology.host_rates, topology.rack_of_host, strict=True):
        # For a host alone in its rack, its link and the uplink are one measurement.
        alone = len(racks[rack]) == 1
        found.append(NamedLink("host", name, min(rate, uplinks[rack]) if alone else rate, (name,)))
    if len(racks) > 2:
        found += [
            NamedLink("uplink", f"rack {i}", uplinks[i], racks[i]) for i in range(len(racks)) if racks[i][1:]
        ]
    elif len(racks) == 2 and all(len(names) > 1 for names in racks):
        # All traffic between two racks crosses both uplinks, so only the slower one shows.
        found.append(NamedLink("uplink", "racks 0 and 1", min(uplinks), topology.host_names))
    return found


def normal_rate(found: list[NamedLink]) -> float:
    """The second-fastest host link: a rate is measured between two hosts, so the fastest may be noise."""
    return sorted(link.rate for link in found if link.kind == "host")[-2]


def slow_links(topology: Topology) -> list[NamedLink]:
    """Slowest first."""
    found = sorted(links(topology), key=lambda link: link.rate)
    limit = SLOW_SHARE * normal_rate(found) if found else 0.0
    return [link for link in found if link.rate < limit]
