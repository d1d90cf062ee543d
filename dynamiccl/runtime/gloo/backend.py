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
from dynamiccl.plans import STOCK, Planner
from dynamiccl.runtime.backend import Map, Review, Update
from dynamiccl.runtime.gloo.plan_run import Plans
from dynamiccl.runtime.job import Job
from dynamiccl.transport.links import SocketLink
from dynamiccl.transport.tcp import fit_window
from dynamiccl.tuning.intervals import Decision
from dynamiccl.tuning.profile import GroupProfile


class Adopt(Sendable):
    """A request: plan for this map from the next interval on."""

    topology: Topology
    chunk_nbytes: int | None
    """None until a plan has needed all the links."""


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
            self._job.share_map(members.ranks, topology)
        if request.chunk_nbytes and not self.setup:
            if len(links) < members.size - 1:
                raise ConnectionError("a link has closed")
            self.setup = Plans(Planner(topology), members.rank, links, request.chunk_nbytes)
        own, host_of = topology.host_of_rank[members.rank], topology.host_of_rank
        for peer, link in links.items():
            if isinstance(link, SocketLink) and host_of[peer] != own:
                fit_window(link.connection, topology.path_rate(own, host_of[peer]))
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
        self._adopted: Topology | None = None
        self._shared: Topology | None = None
        """The job's map when it was last looked at."""
        self._links_changed = False

    def review(self, review: Review) -> Update:
        first, shared = self._adopted is None, self._job.shared_map(self._members.ranks)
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
        return self._probe(self._linker) if review.paused else Update()

    def prepare(self, decision: Decision, topology: Topology | None) -> None:
        if not (topology and (linker := self._linker)):
            return
        if {decision.default, *decision.arms.values(), *decision.best.values()} != {STOCK}:
            self._links_changed |= linker.link(range(self._members.size))
        if self._links_changed or topology is not self._adopted:
            linked = len(linker.linked) == self._members.size
            self._coordinator.ask_all(Adopt(topology, linker.chunk_nbytes if linked else None))
            if topology is not self._adopted:
                self._shared = self._job.shared_map(self._members.ranks)
            self._adopted, self._links_changed = topology, False

    def _probe(self, linker: Linker) -> Update:
        if not any(linker.host_of_rank):  # one host, and so no test
            return Update(Map(*linker.probe()))
        # A pinned arm must start at the same call in every run.
        with self._probe_lock.held(math.inf if self._pinned else TUNING.probe_wait_seconds) as held:
            self._links_changed |= held  # the windows must be fitted anew
            return Update(Map(*linker.probe())) if held else Update()
