"""What a round does on the first rank: merges the ranks' times, and has the tuner learn and decide."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from dynamiccl.network.topology import Topology
from dynamiccl.runtime.clocks import Clocks
from dynamiccl.runtime.epochs import Window
from dynamiccl.runtime.job import Job
from dynamiccl.runtime.rendezvous import Members
from dynamiccl.tuning import scoring
from dynamiccl.tuning.events import Started
from dynamiccl.tuning.messages import Call, Decision, Report
from dynamiccl.tuning.profile import GroupProfile
from dynamiccl.tuning.tuner import Tuner

if TYPE_CHECKING:
    from dynamiccl.runtime.coordinator import Coordinator
    from dynamiccl.runtime.member import Member


class Supplier(Protocol):
    """A backend's part in a round: it finds out which arms there are. All that it sends is JSON.

    Whatever can fail happens in a request, before the decision, while all ranks can still go to stock.
    """

    context: Any
    """What the next epoch's arms need in order to run."""

    def note(self) -> Any:
        """What this rank adds to its report."""

    def serve(self, member: "Member", request: Any) -> Any:
        """This rank's answer to a request that was made through `leader.ask`."""

    def review(self, leader: "Leader", notes: list[Any], quiet: bool) -> bool:
        """On the first rank, before it decides: offers the tuner new arms, if there are any.

        Returns whether the next round must be a quiet one.
        """

    def prepare(self, leader: "Leader", decision: Decision) -> None:
        """On the first rank: brings every rank's `context` up to date for this decision."""

    def interrupt(self) -> None:
        """The round will not end, so `serve` must not wait for peers."""

    def close(self) -> None:
        """Frees what the group took."""


class Leader:
    def __init__(
        self,
        job: Job,
        members: Members,
        hosts: tuple[str, ...],
        coordinator: "Coordinator",
        supplier: Supplier,
    ) -> None:
        self.job, self.members, self.hosts = job, members, hosts
        self._coordinator, self._supplier = coordinator, supplier
        # A job on GPUs often has a Gloo group of the same ranks too.
        self.name = job.group_name(members.ranks) + ("/nccl" if members.backend == "nccl" else "")
        options = job.options_for(members.backend)
        self.tuner = Tuner(self.name, options, job.emit, job.budget)
        self.stored = job.warm_start.lookup(self.name, members.backend, members.ranks, hosts)
        self.topology: Topology | None = None
        self.clocks = Clocks(members.size)
        self.failed = False
        self._round_seconds = 0.0
        mode = options.mode or "tune"
        job.emit(Started(time.time(), self.name, members.ranks, hosts, members.backend, mode, options.policy))

    def lead(self, window: Window, reports: list[dict], quiet: bool) -> Decision:
        """`quiet` says that no call runs until the decision."""
        cpu_seconds, own = time.thread_time(), reports[0]["clock"]
        self._read_clocks(
            [rank for rank, each in enumerate(reports) if rank and (not own or each["clock"] != own)]
        )
        self.tuner.learn(self._merge(window, reports))
        no_tail = self._supplier.review(self, [report["note"] for report in reports], quiet)
        decision = self.tuner.decide(no_tail=no_tail)
        self._supplier.prepare(self, decision)
        # The least of late, because a round that planned or probed says nothing of the others.
        seconds = time.thread_time() - cpu_seconds + 2 * max(self.clocks.round_trips)
        self._round_seconds = min(seconds, 1.2 * self._round_seconds or seconds)
        if self.job.warm_start.due(self.name):
            self._keep_profile()
            self.job.pool.submit(self.job.warm_start.save)
        return decision

    def ask(self, requests: Mapping[int, Any]) -> dict[int, Any]:
        """Has these ranks serve their requests at the same time, and returns the answers."""
        return self._coordinator.ask(requests)

    def ask_all(self, request: Any) -> list[Any]:
        answers = self.ask(dict.fromkeys(range(self.members.size), request))
        return [answer for _, answer in sorted(answers.items())]

    def finish(self, window: Window) -> None:
        """Accounts for the calls that no round will cover."""
        calls = [Call(sample.collective, sample.nbytes) for sample in window.samples]
        tail, overrun = _calls(window.tail), _calls(window.overrun)
        if not self.failed:
            with self.job.guard():
                if calls or tail or overrun:
                    self.tuner.learn(Report(time.time(), calls, tail, overrun=overrun))
                self._keep_profile()

    def _keep_profile(self) -> None:
        with self.job.guard():
            learned, members = self.tuner.learned(), self.members
            self.job.warm_start.keep(
                GroupProfile(self.name, members.backend, members.ranks, self.hosts, self.topology, learned)
            )

    def _read_clocks(self, ranks: list[int]) -> None:
        self.ask({rank: {"clock": None} for rank in ranks})
        for rank in ranks:
            self.clocks.record(rank, *self._coordinator.exchange(rank))

    def _merge(self, window: Window, reports: list[dict]) -> Report:
        """A call counts as timed only if every rank timed it."""
        times = np.array([report["times"] for report in reports], float)  # [rank, call, moment]
        times -= np.array(self.clocks.offsets)[:, None, None]
        timed = ~np.isnan(times).any(axis=(0, 2))
        calls = [
            Call(sample.collective, sample.nbytes, *(last[1:] if is_timed else ()))
            for sample, last, is_timed in zip(window.samples, times.max(axis=0).tolist(), timed, strict=True)
        ]
        stopped = any(report["stopped"] for report in reports)
        return Report(
            time.time(),
            calls,
            _calls(window.tail),
            scoring.waits(times[:, timed, 0]),
            self._round_seconds,
            deterministic=any(report["deterministic"] for report in reports),
            halted=f"{self.job.options.stop_file} exists" if stopped else None,
            overrun=_calls(window.overrun),
        )


def _calls(calls: list[tuple[str, int]]) -> list[Call]:
    return [Call(*call) for call in calls]
