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
    series = {low: [topology.uplinks[node] for node in chain] for low, chain in chains.items()}
    halves = [low for low in sorted(series) if series[low][-1].parent == topology.root]
    # All traffic between two halves crosses both uplinks, so only the slower one shows.
    if joined := len(halves) == 2 and halves[1] >= topology.hosts:
        series[halves[0]] += [replace(link, up=link.down, down=link.up) for link in series.pop(halves[1])]
    names, found = switch_names(topology), []
    for low in sorted(series):
        hosts = hosts_of(topology, low)
        if low < topology.hosts:
            found.append(_named("host", hosts[0], hosts, series[low]))
        elif joined and low == halves[0]:
            link = _named(
                "uplink", _pair_name(*(names[half] for half in halves)), topology.host_names, series[low]
            )
            found.append(replace(link, sides=(hosts, hosts_of(topology, halves[1]))))
        else:
            found.append(_named("uplink", names[low], hosts, series[low]))
    return found


def _pair_name(first: str, other: str) -> str:
    (noun, number), (other_noun, other_number) = first.split(), other.split()
    return f"{noun}s {number} and {other_number}" if noun == other_noun else f"{first} and {other}"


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
