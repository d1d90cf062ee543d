"""The coordinator's part in linking and probing. Each member must serve its requests with a `LinkServer`."""

import time
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dynamiccl.control.coordinator import Coordinator
from dynamiccl.control.link_server import ClosePorts, Connect, Identify, Listen, Peer
from dynamiccl.control.prober import Prober
from dynamiccl.network.discovery import discover
from dynamiccl.network.topology import Topology
from dynamiccl.transport.links import LARGEST_CHUNK_NBYTES
from dynamiccl.transport.machine import measure_machine


class Linker:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._peers: tuple[Peer, ...] = tuple(coordinator.ask_all(Identify()))
        numbers: dict[str, int] = {}
        self.host_of_rank = tuple(numbers.setdefault(peer.host, len(numbers)) for peer in self._peers)
        self.interfaces = min(peer.interfaces for peer in self._peers)
        self._made = np.zeros((len(self._peers),) * 2, int)
        self.entries: dict[int, dict] = {}
        """Of the ranks whose ports are open."""
        self.chunk_nbytes = LARGEST_CHUNK_NBYTES
        """The most that every link carries at once."""

    def link(self, counts: NDArray) -> bool:
        """Sees that each two ranks have counts[rank, peer] links. Returns whether that took any request.

        The ranks of a host all link at once, since they share their slots.
        """
        host_of, names = np.array(self.host_of_rank), np.array([peer.name for peer in self._peers])
        same_host = (host_of[:, None] == host_of) & (names[:, None] != names)
        local = same_host & np.isin(host_of, host_of[(counts * same_host).any(axis=1)])
        counts = np.maximum(counts, local)
        if not (new := counts > self._made).any():
            return False
        sharing = bool((new & same_host).any())
        self._listen(ranks := np.flatnonzero(new.any(axis=1)).tolist(), sharing)
        calls, retry_seconds = new & (names[:, None] > names), self._coordinator.retry_seconds
        requests = {}
        for rank in ranks:
            peers = np.flatnonzero(calls[rank]).tolist()
            requests[rank] = Connect(
                tuple((self.entries[peer], int(counts[rank, peer])) for peer in peers), retry_seconds
            )
        self.chunk_nbytes = min(self.chunk_nbytes, *self._coordinator.ask(requests).values())
        self._made = np.maximum(self._made, counts)
        return True

    def probe(self, thorough: bool = True, ring_rate: float = 0.0) -> tuple[Topology, float, int]:
        """The map, and the seconds and bytes that its tests took. See `discover`."""
        rank_of = [self.host_of_rank.index(host) for host in range(max(self.host_of_rank) + 1)]
        began, names = time.perf_counter(), [self._coordinator.hosts[rank] for rank in rank_of]
        self._listen(rank_of if rank_of[1:] else [], sharing=False)
        prober = Prober(self._coordinator, rank_of, self.entries, self.interfaces)
        topology = discover(self.host_of_rank, names, prober, thorough, ring_rate)
        topology = replace(topology, interfaces=self.interfaces, machine=measure_machine())
        return topology, time.perf_counter() - began, prober.nbytes

    def close_ports(self) -> None:
        if self.entries:
            self._coordinator.ask(dict.fromkeys(self.entries, ClosePorts()))
            self.entries.clear()

    def _listen(self, ranks: Iterable[int], sharing: bool) -> None:
        if asked := [rank for rank in ranks if sharing or rank not in self.entries]:
            self.entries |= self._coordinator.ask(dict.fromkeys(asked, Listen(self._peers, sharing)))
