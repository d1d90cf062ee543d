"""The first rank's side of a round: gathers the ranks' times, asks the tuner, and announces its decision."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from dynamiccl.network.topology import Topology
from dynamiccl.runtime.agreement import Supplier, encode
from dynamiccl.runtime.clocks import Clocks
from dynamiccl.runtime.control import Control
from dynamiccl.runtime.epochs import Window
from dynamiccl.runtime.job import Job, Trouble
from dynamiccl.runtime.meeting import Members
from dynamiccl.runtime.sockets import PeerError
from dynamiccl.tuning import scoring
from dynamiccl.tuning.events import Started
from dynamiccl.tuning.messages import Call, Report
from dynamiccl.tuning.profile import GroupProfile
from dynamiccl.tuning.tuner import Tuner


class Leader:
    def __init__(
        self, job: Job, members: Members, hosts: tuple[str, ...], control: Control, supplier: Supplier
    ) -> None:
        self.job, self.members, self.hosts = job, members, hosts
        self._control, self._supplier = control, supplier
        # A job on GPUs often has a Gloo group of the same ranks too.
        self.name = job.group_name(members.ranks) + ("/nccl" if members.backend == "nccl" else "")
        self.tuner = Tuner(self.name, job.options_for(members.backend), job.emit, job.budget)
        self.stored = job.warm_start.lookup(self.name, members.backend, members.ranks, hosts)
        self.topology: Topology | None = None
        self.clocks = Clocks(members.size)
        self._round_seconds = 0.0
        self._started = self._ended = False

    def lead(self, window: Window, own_report: dict) -> dict:
        """Returns the message that every rank got."""
        cpu_seconds = time.thread_time()
        reports = [own_report, *(report for _, report in sorted(self._control.receive(self._control.peers)))]
        if odd := [
            rank for rank, report in enumerate(reports) if len(report["times"]) != len(window.samples)
        ]:
            raise PeerError(odd, f"made other collective calls than rank {self.members.ranks[0]}")
        self._read_clocks(
            [rank for rank, report in enumerate(reports) if report["clock"] != own_report["clock"]]
        )
        try:
            message = self._decide(window, reports)
        except PeerError:
            raise
        except BaseException as error:  # a policy may even call sys.exit
            message = self._give_up(self.job.trouble_of(error))
        self._control.send(self._control.peers, message)
        # The least of late, because a round that planned or probed says nothing of the others.
        seconds = time.thread_time() - cpu_seconds + 2 * max(self.clocks.round_trips)
        self._round_seconds = min(seconds, 1.2 * self._round_seconds or seconds)
        if not self._ended and self.job.warm_start.due(self.name):
            self._keep_profile()
            self.job.pool.submit(self.job.warm_start.save)
        return message

    def ask(self, requests: Mapping[int, Any]) -> dict[int, Any]:
        """Has these ranks serve their requests at the same time, and returns the answers."""
        others = [rank for rank in requests if rank]
        for rank in others:
            self._control.send([rank], {"request": requests[rank]})
        with self._control.away():
            answers = {0: self._supplier.serve(requests[0])} if 0 in requests else {}
        return answers | {rank: message["answer"] for rank, message in self._control.receive(others)}

    def finish(self, window: Window) -> None:
        """Accounts for the calls that no round will cover."""
        calls = [Call(sample.collective, sample.nbytes) for sample in window.samples]
        if self._started and not self._ended:
            with self.job.guard():
                if calls or window.tail:
                    self.tuner.learn(Report(time.time(), calls, [Call(*call) for call in window.tail]))
                self._keep_profile()

    def _keep_profile(self) -> None:
        with self.job.guard():
            learned, members = self.tuner.learned(), self.members
            self.job.warm_start.keep(
                GroupProfile(self.name, members.backend, members.ranks, self.hosts, self.topology, learned)
            )

    def _give_up(self, trouble: Trouble) -> dict:
        self._ended = True
        return {"decision": None, "trouble": self.job.give_up(self.name, trouble)}

    def _read_clocks(self, ranks: list[int]) -> None:
        asked = {}
        for rank in ranks:
            asked[rank] = time.perf_counter()
            self._control.send([rank], {"clock": None})
        for rank, message in self._control.receive(ranks):
            self.clocks.record(rank, asked[rank], message["answer"], time.perf_counter())

    def _decide(self, window: Window, reports: list[dict]) -> dict:
        options, members = self.tuner.options, self.members
        if not self._started:
            self._started = True
            mode = options.mode or "tune"
            self.job.emit(
                Started(
                    time.time(), self.name, members.ranks, self.hosts, members.backend, mode, options.policy
                )
            )
        if troubles := [Trouble(*report["trouble"]) for report in reports if report["trouble"]]:
            return self._give_up(max(troubles, key=lambda trouble: trouble.announced))
        self.tuner.learn(self._merge(window, reports))
        news, no_tail = self._supplier.review(self, [report["note"] for report in reports], window.quiet)
        return {"decision": encode(self.tuner.decide(no_tail=no_tail)), "news": news}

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
            [Call(*call) for call in window.tail],
            scoring.waits(times[:, timed, 0]),
            self._round_seconds,
            deterministic=any(report["deterministic"] for report in reports),
            halted=f"{self.job.options.stop_file} exists" if stopped else None,
        )
