"""The links of a probed network, named no more exactly than the probe could tell them apart."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

from dynamiccl.network.topology import Topology, Uplink

# Probes are noisy by a fifth or more, so only a link under this share of the normal rate counts as slow.
SLOW_SHARE = 0.5

Kind = Literal["host", "uplink"]


@dataclass(frozen=True)
class NamedLink:
    kind: Kind
    name: str
    rate: float
    hosts: tuple[str, ...]
    """The hosts behind it."""
    up: float
    down: float
    latency: float
    at_least: bool
    sides: tuple[tuple[str, ...], ...] = ()
    """The hosts at each end, of a link that joins two switches and nothing else."""


def switch_names(topology: Topology) -> dict[int, str]:
    """A switch is a rack if only hosts are on it, and otherwise a zone. The root is named only if a rack."""
    names, counts = {}, Counter[str]()
    for switch in range(topology.hosts, topology.root + 1):
        noun = "rack" if max(topology.children[switch]) < topology.hosts else "zone"
        if switch < topology.root or noun == "rack":
            names[switch] = f"{noun} {counts[noun]}"
            counts[noun] += 1
    return names


def hosts_of(topology: Topology, node: int) -> tuple[str, ...]:
    return tuple(topology.host_names[host] for host in topology.hosts_under[node])


def links(topology: Topology) -> list[NamedLink]:
    """The hosts' come first, in order."""
    if topology.hosts == 1:
        return []
    # Links with the same hosts behind them are one measurement.
    chains: dict[int, list[int]] = {}
    for node in range(topology.root):
        low = node
        while len(topology.children[low]) == 1:
            low = topology.children[low][0]
        chains.setdefault(low, []).append(node)
    names, found = switch_names(topology), []
    halves = [low for low, chain in chains.items() if topology.uplinks[chain[-1]].parent == topology.root]
    if len(halves) == 2 and max(halves) >= topology.hosts:
        # All traffic between two halves crosses both uplinks, so only the slower one shows.
        first, other = halves
        ours = [topology.uplinks[node] for node in chains.pop(first)]
        theirs = [
            replace(link, up=link.down, down=link.up)
            for link in map(topology.uplinks.__getitem__, chains.pop(other))
        ]
        sides = hosts_of(topology, first), hosts_of(topology, other)
        if first < topology.hosts:
            found.append((first, _named("host", sides[0][0], sides[0], ours + theirs)))
        else:
            (noun, number), (other_noun, other_number) = names[first].split(), names[other].split()
            name = (
                f"{noun}s {number} and {other_number}"
                if noun == other_noun
                else f"{names[first]} and {names[other]}"
            )
            found.append(
                (first, replace(_named("uplink", name, topology.host_names, ours + theirs), sides=sides))
            )
    for low, chain in chains.items():
        hosts, series = hosts_of(topology, low), [topology.uplinks[node] for node in chain]
        found.append(
            (
                low,
                _named("uplink", names[low], hosts, series)
                if low in names
                else _named("host", hosts[0], hosts, series),
            )
        )
    return [link for _, link in sorted(found, key=lambda entry: entry[0])]


def _named(kind: Kind, name: str, hosts: tuple[str, ...], series: list[Uplink]) -> NamedLink:
    up, down = min(link.up for link in series), min(link.down for link in series)
    at_least = all(link.at_least for link in series)
    return NamedLink(
        kind, name, min(up, down), hosts, up, down, sum(link.latency for link in series), at_least
    )


def normal_rate(found: list[NamedLink]) -> float:
    """The second-fastest host link: a rate is measured between two hosts, so the fastest may be noise."""
    return sorted(link.rate for link in found if link.kind == "host")[-2]


def slow_links(topology: Topology) -> list[NamedLink]:
    """Slowest first."""
    found = sorted(links(topology), key=lambda link: link.rate)
    limit = SLOW_SHARE * normal_rate(found) if found else 0.0
    return [link for link in found if link.rate < limit and not link.at_least]
