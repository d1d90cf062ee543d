"""A network as the planner sees it: ranks on hosts, hosts in racks, and the rate of each link."""

from dataclasses import dataclass, replace
from typing import Self

# TCP carries 1448 bytes in each 1514-byte Ethernet frame.
PAYLOAD_SHARE = 1448 / 1514


@dataclass(frozen=True)
class Topology:
    """Rates are payload bytes per second, each way. Latencies are one-way seconds.

    Ranks on one host share memory. Each host has one link to its rack, and each rack one uplink to
    the others. With a single rack, the uplink carries nothing and its rate is not used.
    """

    host_of_rank: tuple[int, ...]
    rack_of_host: tuple[int, ...]
    host_names: tuple[str, ...]
    host_rates: tuple[float, ...]
    uplink_rates: tuple[float, ...]
    latency: float = 50e-6
    """Between two hosts of one rack."""
    cross_latency: float = 100e-6
    """Between two hosts in different racks."""

    def __post_init__(self) -> None:
        hosts, racks = len(self.rack_of_host), len(self.uplink_rates)
        if set(self.host_of_rank) != set(range(hosts)) or set(self.rack_of_host) != set(range(racks)):
            raise ValueError("every host needs a rank, and every rack a host")
        if not hosts or len(self.host_names) != hosts or len(self.host_rates) != hosts:
            raise ValueError("every host needs one name and one rate")
        if not all(0 < rate < float("inf") for rate in self.host_rates + self.uplink_rates):
            raise ValueError("link rates must be positive and finite")
        if not (0 <= self.latency < float("inf") and 0 <= self.cross_latency < float("inf")):
            raise ValueError("latencies must be finite and not negative")

    @property
    def size(self) -> int:
        return len(self.host_of_rank)

    @property
    def racks(self) -> list[list[int]]:
        """The ranks of each rack."""
        racks: list[list[int]] = [[] for _ in self.uplink_rates]
        for rank, host in enumerate(self.host_of_rank):
            racks[self.rack_of_host[host]].append(rank)
        return racks

    def path_rate(self, host: int, other: int) -> float:
        """What one flow between two hosts gets on an idle network."""
        rates = [self.host_rates[host], self.host_rates[other]]
        if self.rack_of_host[host] != self.rack_of_host[other]:
            rates += [self.uplink_rates[self.rack_of_host[end]] for end in (host, other)]
        return min(rates)

    def restricted(self, ranks: list[int]) -> Self:
        """The part of the network that a subgroup of these ranks uses, renumbered from 0."""
        hosts = _renumbered([self.host_of_rank[rank] for rank in ranks])
        racks = _renumbered([self.rack_of_host[host] for host in hosts])
        return replace(
            self,
            host_of_rank=tuple(hosts[self.host_of_rank[rank]] for rank in ranks),
            rack_of_host=tuple(racks[self.rack_of_host[host]] for host in hosts),
            host_names=tuple(self.host_names[host] for host in hosts),
            host_rates=tuple(self.host_rates[host] for host in hosts),
            uplink_rates=tuple(self.uplink_rates[rack] for rack in racks),
        )


def _renumbered(labels: list[int]) -> dict[int, int]:
    return {label: number for number, label in enumerate(dict.fromkeys(labels))}
