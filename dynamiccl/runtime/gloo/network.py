"""Gloo's part in a round: connecting the mesh, probing it, and sharing the map that plans are made from."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, cast

from dynamiccl.network.discovery import discover
from dynamiccl.network.topology import Topology
from dynamiccl.plans import Planner
from dynamiccl.runtime.gloo.executor import Executor
from dynamiccl.runtime.gloo.flood import Readings, flood
from dynamiccl.runtime.gloo.links import SocketLink
from dynamiccl.runtime.gloo.mesh import Mesh
from dynamiccl.runtime.gloo.prober import Prober
from dynamiccl.runtime.gloo.tcp import fit_window, latency_seconds
from dynamiccl.runtime.job import Job
from dynamiccl.runtime.leader import Leader
from dynamiccl.runtime.meeting import Members
from dynamiccl.tuning.events import Probed
from dynamiccl.tuning.surveyor import Surveyor


class Network:
    """The `Supplier` for Gloo. An epoch's context is the `Executor` for its map."""

    def __init__(self, job: Job, members: Members, timeout_seconds: Callable[[], float]) -> None:
        self._job, self._members, self._timeout_seconds = job, members, timeout_seconds
        self.mesh = Mesh(members.rank)
        self._executor: Executor | None = None
        self._surveyor: Surveyor | None = None
        self._host_of_rank: tuple[int, ...] = ()
        self._borrowed: Topology | None = None
        self._windows_fit = False

    def note(self) -> None:
        return None

    def serve(self, request: dict) -> Any:
        if "flood" in request:
            return self._flood(request["flood"], request["seconds"])
        try:
            if "listen" in request:
                return self.mesh.listen(share_memory=request["listen"])
            self.mesh.connect(request["connect"])
        except OSError as error:
            self.mesh.close()
            return {"error": str(error)}
        return {}

    def adopt(self, news: dict | None) -> Executor | None:
        if news:
            fields: dict[str, Any] = {
                name: tuple(each) if type(each) is list else each for name, each in news.items()
            }
            topology = Topology(**fields)
            self._job.share_map(self._members.ranks, topology)
            self._borrowed = self._job.shared_map(self._members.ranks)
            self._executor, self._windows_fit = Executor(Planner(topology), self.mesh), False
        if self._executor and not self._windows_fit:
            self._fit_windows(self._executor.topology)
        return self._executor

    def review(self, leader: Leader, notes: list[Any], quiet: bool) -> tuple[dict | None, bool]:
        surveyor = self._surveyor = self._surveyor or Surveyor(leader.tuner, len(set(leader.hosts)))
        first, stored = surveyor.topology is None, leader.stored
        shared = self._job.shared_map(self._members.ranks)
        if first:
            known = shared or (stored.topology if stored else None)
        else:
            known = shared if shared != self._borrowed and not leader.tuner.options.arm else None
        if not known and not surveyor.due(time.time()):
            return None, False
        if not quiet and (first or not known):
            return None, True

        self._borrowed = shared
        if first:
            self._connect(leader)
        began, nbytes = time.perf_counter(), 0
        if known and known.host_of_rank == self._host_of_rank:
            topology, seconds = known, None
        elif quiet:
            topology, nbytes = self._probe(leader)
            seconds = time.perf_counter() - began
        else:
            return None, False
        self._job.emit(Probed(time.time(), leader.name, topology, seconds or 0.0, nbytes))
        if not surveyor.record(time.time(), topology, seconds):
            return None, False
        leader.topology = topology
        leader.tuner.offer(Planner(topology), stored.learned if first and stored else None)
        return asdict(topology), False

    def _connect(self, leader: Leader) -> None:
        """Ranks count as one host only if the handshake proves that they share memory."""
        everyone = range(self._members.size)
        for share_memory in (True, False) if self._job.options.shared_memory == "on" else (False,):
            answers = leader.ask({rank: {"listen": share_memory} for rank in everyone})
            cards = [answers[rank] for rank in everyone]
            if not any("error" in card for card in cards):
                answers = leader.ask({rank: {"connect": cards} for rank in everyone})
            if not (
                errors := {rank: answer["error"] for rank, answer in answers.items() if "error" in answer}
            ):
                numbers: dict[str, int] = {}
                self._host_of_rank = tuple(numbers.setdefault(card["host"], len(numbers)) for card in cards)
                return
        raise ConnectionError(
            f"rank {self._members.ranks[min(errors)]} could not connect: {errors[min(errors)]}"
        )

    def _probe(self, leader: Leader) -> tuple[Topology, int]:
        rank_of = [self._host_of_rank.index(host) for host in range(max(self._host_of_rank) + 1)]
        prober = Prober(leader, rank_of)
        return discover(
            self._host_of_rank, [leader.hosts[rank] for rank in rank_of], prober.measure
        ), prober.nbytes

    def _flood(self, peers: list[tuple[int, float]], seconds: float) -> list[tuple[Readings, float]]:
        links = [cast(SocketLink, self.mesh.links[peer]) for peer, _ in peers]
        for link, (_, rate) in zip(links, peers, strict=True):
            fit_window(link.connection, rate)
        self._windows_fit = False
        readings = flood(links, seconds, self._timeout_seconds())
        return [(each, latency_seconds(link.connection)) for each, link in zip(readings, links, strict=True)]

    def _fit_windows(self, topology: Topology) -> None:
        self._windows_fit = True
        host_of = topology.host_of_rank
        for peer, link in self.mesh.links.items():
            if isinstance(link, SocketLink):
                fit_window(link.connection, topology.path_rate(host_of[self._members.rank], host_of[peer]))
