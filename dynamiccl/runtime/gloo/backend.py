"""Gloo's part in a round: linking the ranks, probing, and sharing the map that plans are made from."""

import math
from typing import Any

from dynamiccl.constants import TUNING
from dynamiccl.control.coordinator import Coordinator
from dynamiccl.control.link_server import LinkServer
from dynamiccl.control.linker import Linker
from dynamiccl.control.member import Member
from dynamiccl.control.messages import Sendable
from dynamiccl.control.probe_lock import ProbeLock
from dynamiccl.control.rendezvous import Directory
from dynamiccl.network.topology import Topology
from dynamiccl.plans import COLLECTIVES, STOCK, Planner
from dynamiccl.plans.candidates import CandidateSource
from dynamiccl.plans.stock import ring_share
from dynamiccl.runtime.backend import Map, Review, Update
from dynamiccl.runtime.gloo.plan_run import Plans
from dynamiccl.runtime.job import Job
from dynamiccl.transport.tcp import fit_window
from dynamiccl.tuning.intervals import Decision
from dynamiccl.tuning.profile import GroupProfile


class Adopt(Sendable):
    """A request: close the ports, and plan for this map from the next interval on."""

    topology: Topology
    chunk_nbytes: int
    """The most that every link carries at once."""


class GlooBackend(LinkServer):
    def __init__(self, job: Job, directory: Directory) -> None:
        super().__init__(job.options.shared_memory == "on")
        self._job, self._directory = job, directory
        self.setup: Plans | None = None
        self._topology: Topology | None = None

    def status(self) -> None:
        return None

    def new_reviewer(self, coordinator: Coordinator, stored: GroupProfile | None) -> "GlooReviewer":
        return GlooReviewer(self._job, coordinator, self._directory, stored.topology if stored else None)

    def close(self) -> None:
        super().close()
        self.setup = None

    def _answer(self, member: Member, request: Sendable) -> Any:
        if not isinstance(request, Adopt):
            return super()._answer(member, request)
        member.endpoint.mesh.release(self)
        members, links, topology = member.members, self.links, request.topology
        if topology != self._topology:
            self._topology, self.setup = topology, None
            self._job.share_map(members, topology)
        if not self.setup or self.setup.chunk_nbytes != request.chunk_nbytes:
            self.setup = Plans(Planner(topology), members.rank, request.chunk_nbytes)
        self.setup.use(links)
        own, host_of = topology.host_of_rank[members.rank], topology.host_of_rank
        for peer, each in links.items():
            for link in each if host_of[peer] != own else ():
                fit_window(link.connection, topology.path_rate(own, host_of[peer]) / topology.interfaces)
        return None


class GlooReviewer:
    least_untimed_ratio = 0

    def __init__(
        self, job: Job, coordinator: Coordinator, directory: Directory, stored: Topology | None
    ) -> None:
        self._job, self._coordinator, self._stored = job, coordinator, stored
        self._members = coordinator.members
        self._pinned = bool(job.options_for(self._members.backend).arm)
        self._probe_lock = ProbeLock(directory, job.pool)
        self._linker: Linker | None = None
        self._shared: Topology | None = None
        """The job's map when it was last looked at."""
        self._planner: Planner | None = None
        self._uses: set[tuple[str, str]] = set()
        """The arms and collectives that have their links, under the adopted map."""

    def review(self, review: Review) -> Update:
        first, shared = self._planner is None, self._job.shared_map(self._members, self._coordinator.hosts)
        if first:
            known = shared or self._stored
        else:
            known = shared if shared != self._shared and not self._pinned else None
        if not known and not review.probe_due:
            return Update()
        if not review.paused and (first or not known):
            return Update(pause=True)
        self._shared, self._linker = shared, self._linker or Linker(self._coordinator)
        if known and known.host_of_rank == self._linker.host_of_rank:
            return Update(Map(known))
        return self._probe(self._linker, review) if review.paused else Update()

    def prepare(self, decision: Decision, source: CandidateSource | None) -> None:
        if not (linker := self._linker):
            return
        if isinstance(planner := source, Planner):
            uses = {(arm, key[0]) for arms in (decision.arms, decision.best) for key, arm in arms.items()}
            uses |= {(decision.default, collective) for collective in COLLECTIVES}
            if is_new := planner is not self._planner:
                self._planner, self._uses = planner, set()
            uses = {use for use in uses if use[0] != STOCK} - self._uses
            self._uses |= uses
            if (uses and linker.link(planner.connections(uses))) or is_new:
                self._coordinator.ask_all(Adopt(planner.topology, linker.chunk_nbytes))
                linker.entries.clear()
            if is_new:
                self._shared = self._job.shared_map(self._members, self._coordinator.hosts)
        linker.close_ports()

    def _probe(self, linker: Linker, review: Review) -> Update:
        if not any(linker.host_of_rank):  # one host, and so no test
            return Update(Map(*linker.probe()))
        size, measured = self._members.size, review.stock_throughputs.items()
        ring_rate = max((ring_share(key[0], size) * rate for key, rate in measured), default=0.0)
        # A short job on an even network could not win back a whole probe. Later ones are budgeted.
        thorough = self._planner is not None
        # A pinned arm must start at the same call in every run.
        with self._probe_lock.held(math.inf if self._pinned else TUNING.probe_wait_seconds) as held:
            return Update(Map(*linker.probe(thorough=thorough, ring_rate=ring_rate))) if held else Update()
