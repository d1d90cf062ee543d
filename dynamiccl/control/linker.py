"""The coordinator's part in linking and probing. Each member must serve its requests with a `LinkServer`."""

import time
from collections.abc import Sequence

from dynamiccl.control.coordinator import Coordinator
from dynamiccl.control.link_server import Connect, Identify, Listen, Peer
from dynamiccl.control.prober import Prober
from dynamiccl.network.discovery import discover
from dynamiccl.network.topology import Topology


class Linker:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._peers: list[Peer] = coordinator.ask_all(Identify())
        numbers: dict[str, int] = {}
        self.host_of_rank = tuple(numbers.setdefault(peer.host, len(numbers)) for peer in self._peers)
        self.linked: set[int] = set()
        self.chunk_nbytes = 0
        """The most that every link among them carries at once."""

    def link(self, ranks: Sequence[int]) -> bool:
        """Sees that each of these ranks has a link to every other. Returns whether that took any request."""
        if needed := len(ranks) > 1 and not self.linked.issuperset(ranks):
            listen = Listen(tuple(self._peers[rank] for rank in ranks))
            addresses = self._coordinator.ask(dict.fromkeys(ranks, listen))
            limits = self._coordinator.ask(dict.fromkeys(ranks, Connect(tuple(addresses.values()))))
            self.linked, self.chunk_nbytes = set(ranks), min(limits.values())
        return needed

    def probe(self) -> tuple[Topology, float, int]:
        """The map, and the seconds and bytes that its tests took."""
        rank_of = [self.host_of_rank.index(host) for host in range(max(self.host_of_rank) + 1)]
        self.link(rank_of)
        began, prober, names = (
            time.perf_counter(),
            Prober(self._coordinator, rank_of),
            self._coordinator.hosts,
        )
        topology = discover(self.host_of_rank, [names[rank] for rank in rank_of], prober.measure)
        return topology, time.perf_counter() - began, prober.nbytes
