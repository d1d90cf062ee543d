"""Phrases that the exit summary and the report share."""

from collections import Counter
from collections.abc import Sequence

from dynamiccl.network.topology import Topology
from dynamiccl.observe.links import links, switch_names
from dynamiccl.observe.records import STOCK, Calls
from dynamiccl.tuning.events import Changed
from dynamiccl.units import rate_text, size_text, time_text

LEAST_TOLD_SECONDS = 1e-3


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def few_text(names: Sequence[str], limit: int = 4) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def group_text(group: str) -> str:
    return f"group {few_text(group.split(','))}"


def workload_text(record: Calls | Changed) -> str:
    where = "" if record.group == "world" else f" in {group_text(record.group)}"
    return f"{record.collective} of up to {size_text(record.size)}{where}"


def unprobed_text(host_of_rank: Sequence[str]) -> str:
    ranks, hosts = count_text(len(host_of_rank), "rank"), len(set(host_of_rank))
    return f"{ranks} on {hosts} hosts, links not probed" if hosts > 1 else f"{ranks} on one host"


def network_text(topology: Topology) -> str:
    if topology.hosts == 1:
        return unprobed_text(topology.host_names * topology.size)
    counts = Counter(name.split()[0] for name in switch_names(topology).values())
    places = " in ".join(count_text(count, noun) for noun, count in counts.items())
    parts = [f"{topology.size} ranks on {topology.hosts} hosts in {places}"]
    for kind, noun in ("host", "host links"), ("uplink", "uplinks"):
        if found := sorted(
            (link for link in links(topology) if link.kind == kind), key=lambda link: link.rate
        ):
            rates = " to ".join(dict.fromkeys(rate_text(link.rate) for link in (found[0], found[-1])))
            parts.append(f"{noun} {rates}{' or more' * found[-1].at_least}")
    if (round_trip := 2 * topology.longest_latency) >= LEAST_TOLD_SECONDS:
        parts.append(f"round trips of up to {time_text(round_trip)}")
    return ", ".join(parts)


def arm_text(calls: Calls) -> str:
    """The arm in use, with its throughput beside stock's."""
    if not calls.best_throughput:
        own = f"{calls.best}, not timed"
    else:
        own = f"{calls.best} at {rate_text(calls.best_throughput)}"
    if calls.best == STOCK:
        return own
    if not calls.stock_throughput:
        return f"{own}; stock was not measured"
    both = f"{own}; stock {rate_text(calls.stock_throughput)}"
    if calls.stock_stale:
        return f"{both}, measured before throughput changed"
    if calls.stock_cold:
        return f"{both} in its cold first call"
    return f"{both} ({calls.speedup:.2f}x)" if calls.speedup else both


def printable(line: str) -> str:
    """Host and arm names must not move a terminal's cursor."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)
