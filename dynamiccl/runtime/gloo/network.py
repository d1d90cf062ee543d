"""Gloo's part in a round: linking the ranks, probing, and sharing the map that plans are made from."""

import os
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, cast

from dynamiccl.network.discovery import discover
from dynamiccl.network.topology import Topology
from dynamiccl.plans import STOCK, Planner
from dynamiccl.runtime import sockets
from dynamiccl.runtime.clocks import machine
from dynamiccl.runtime.gloo.executor import Task
from dynamiccl.runtime.gloo.flood import Flow, Readings, flood
from dynamiccl.runtime.gloo.links import Link, LinkError, SocketLink, Stream
from dynamiccl.runtime.gloo.outcome import Outcome
from dynamiccl.runtime.gloo.plan_run import Plans, blame
from dynamiccl.runtime.gloo.prober import Prober
from dynamiccl.runtime.gloo.tcp import fit_window, latency_seconds
from dynamiccl.runtime.job import Job
from dynamiccl.runtime.leader import Leader
from dynamiccl.runtime.rendezvous import Members
from dynamiccl.tuning.events import Probed
from dynamiccl.tuning.messages import Decision
from dynamiccl.tuning.surveyor import Surveyor

if TYPE_CHECKING:
    from dynamiccl.runtime.member import Member

PROBE_TAG = 0


class Network:
    """The `Supplier` for Gloo. An epoch's context is the `Plans` for its map."""

    def __init__(self, job: Job, members: Members) -> None:
        self._job, self._members = job, members
        self.context: Plans | None = None
        self._member: Member | None = None
        self._names: dict[int, str] = {}
        """Each linked peer's name in the mesh."""
        self._topology: Topology | None = None
        self._flood: Task | None = None
        self._lock, self._interrupted = threading.Lock(), False
        # The rest is the first rank's.
        self._surveyor: Surveyor | None = None
        self._cards: list[dict] = []
        self._host_of_rank: tuple[int, ...] = ()
        self._borrowed: Topology | None = None
        self._linked: set[int] = set()
        self._chunk_nbytes = 0
        self._news: dict[str, Any] | None = None
        """What the ranks have yet to adopt."""

    def note(self) -> None:
        return None

    def serve(self, member: "Member", request: dict) -> Any:
        self._member = member
        [(kind, fields)] = request.items()
        try:
            return getattr(self, f"_serve_{kind}")(member, **fields)
        finally:
            if self._interrupted:
                member.endpoint.mesh.release(self)

    def interrupt(self) -> None:
        with self._lock:
            self._interrupted = True
            if self._member and self._flood:
                self._member.transport.executor.cancel(self._flood, InterruptedError("the round has ended"))
        if self._member:
            self._member.endpoint.mesh.release(self)

    def close(self) -> None:
        self.interrupt()
        for link in self._links().values():
            link.early.pop(self._member.channel if self._member else 0, None)
        self._member = self.context = None

    def review(self, leader: Leader, notes: list[Any], quiet: bool) -> bool:
        surveyor = self._surveyor = self._surveyor or Surveyor(leader.tuner, len(set(leader.hosts)))
        first, stored = surveyor.topology is None, leader.stored
        shared = self._job.shared_map(self._members.ranks)
        if first:
            known = shared or (stored.topology if stored else None)
        else:
            known = shared if shared != self._borrowed and not leader.tuner.options.arm else None
        if not known and not surveyor.due(time.time()):
            return False
        if not quiet and (first or not known):
            return True

        self._borrowed = shared
        if first:
            self._cards = leader.ask_all({"card": {}})
            numbers: dict[str, int] = {}
            self._host_of_rank = tuple(numbers.setdefault(card["host"], len(numbers)) for card in self._cards)
        seconds, nbytes = None, 0
        if known and known.host_of_rank == self._host_of_rank:
            topology = known
        elif quiet:
            topology, seconds, nbytes = self._probe(leader)
        else:
            return False
        self._job.emit(Probed(time.time(), leader.name, topology, seconds or 0.0, nbytes))
        if surveyor.record(time.time(), topology, seconds):
            leader.topology = topology
            leader.tuner.offer(Planner(topology), stored.learned if first and stored else None)
            self._news = {"topology": asdict(topology)}
        return False

    def prepare(self, leader: Leader, decision: Decision) -> None:
        if {decision.default, *decision.arms.values(), *decision.best.values()} != {STOCK}:
            self._link(leader, range(self._members.size))
        if (news := self._news) is not None:
            self._news = None
            linked = len(self._linked) == self._members.size
            leader.ask_all({"adopt": {"chunk_nbytes": self._chunk_nbytes if linked else None, **news}})

    def _link(self, leader: Leader, ranks: Sequence[int]) -> None:
        """Sees that each of these ranks has a link to every other."""
        if len(ranks) > 1 and not self._linked.issuperset(ranks):
            cards = [(rank, self._cards[rank]) for rank in ranks]
            entries = list(leader.ask({rank: {"listen": {"cards": cards}} for rank in ranks}).values())
            limits = leader.ask({rank: {"connect": {"entries": entries}} for rank in ranks})
            self._linked, self._chunk_nbytes, self._news = set(ranks), min(limits.values()), self._news or {}

    def _probe(self, leader: Leader) -> tuple[Topology, float, int]:
        rank_of = [self._host_of_rank.index(host) for host in range(max(self._host_of_rank) + 1)]
        self._link(leader, rank_of)
        began, prober = time.perf_counter(), Prober(leader, rank_of)
        topology = discover(self._host_of_rank, [leader.hosts[rank] for rank in rank_of], prober.measure)
        self._news = self._news or {}  # the windows must be fitted anew
        return topology, time.perf_counter() - began, prober.nbytes

    def _links(self) -> dict[int, Link]:
        links = self._member.endpoint.mesh.links if self._member else {}
        return {peer: links[name] for peer, name in self._names.items() if name in links}

    def _serve_card(self, member: "Member") -> dict:
        """Ranks with one `host` try to share memory. Should that fail, they use TCP."""
        name = host = member.endpoint.name
        if self._job.options.shared_memory == "on":
            if not (kernel := machine("net")):
                with sockets.listen(self._members.interface) as listener:
                    kernel = listener.getsockname()[0]
            host = f"{kernel} {socket.gethostname()} {os.getuid()}"
        return {"name": name, "host": host}

    def _serve_listen(self, member: "Member", cards: list[tuple[int, dict]]) -> dict:
        peers = dict(cards)
        own = peers.pop(self._members.rank)
        self._names |= {peer: card["name"] for peer, card in peers.items()}
        local = [card["name"] for card in peers.values() if card["host"] == own["host"]]
        return member.endpoint.mesh.listen(self, [card["name"] for card in peers.values()], local)

    def _serve_connect(self, member: "Member", entries: list[dict]) -> int:
        return member.endpoint.mesh.connect(entries)

    def _serve_adopt(self, member: "Member", chunk_nbytes: int | None, topology: dict | None = None) -> None:
        """`chunk_nbytes` is None until a plan has needed all the links."""
        member.endpoint.mesh.release(self)
        rank, links = self._members.rank, self._links()
        if topology:
            fields: dict[str, Any] = {
                name: tuple(each) if type(each) is list else each for name, each in topology.items()
            }
            self._topology = Topology(**fields)
            self._job.share_map(self._members.ranks, self._topology)
            self._borrowed = self._job.shared_map(self._members.ranks)
        assert self._topology is not None
        if chunk_nbytes and (topology or not self.context):
            if len(links) < self._members.size - 1:
                raise ConnectionError("a link has closed")
            self.context = Plans(Planner(self._topology), rank, links, chunk_nbytes)
        host_of = self._topology.host_of_rank
        for peer, link in links.items():
            if isinstance(link, SocketLink) and host_of[peer] != host_of[rank]:
                fit_window(link.connection, self._topology.path_rate(host_of[rank], host_of[peer]))

    def _serve_flood(
        self, member: "Member", peers: list[tuple[int, float]], seconds: float
    ) -> list[tuple[Readings, float]]:
        links, outcome, executor = self._links(), Outcome(), member.transport.executor
        flows = [
            Flow(cast(SocketLink, links[peer]), Stream(member.channel, PROBE_TAG, 1), seconds)
            for peer, _ in peers
        ]
        for flow, (_, rate) in zip(flows, peers, strict=True):
            fit_window(flow.link.connection, rate)

        def end(error: BaseException | None) -> None:
            self._flood = None
            outcome.finish(None, blame(error, links) if isinstance(error, LinkError) else error)

        with self._lock:
            if self._interrupted:
                raise InterruptedError("the round has ended")
            task = self._flood = Task(member.channel, flood(flows), end)
            drives = executor.submit(task, can_drive=True)
        if drives:
            executor.drive(task)
        outcome.wait()
        return [(flow.readings, latency_seconds(flow.link.connection)) for flow in flows]
