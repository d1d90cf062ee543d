"""What a round does on the first rank: reports in, through the tuner and the backend, and a decision out."""

import time
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dynamiccl.control.coordinator import Coordinator
from dynamiccl.control.messages import RankReport
from dynamiccl.debug import logger
from dynamiccl.plans import STOCK, Planner
from dynamiccl.plans.candidates import CandidateSource
from dynamiccl.runtime.backend import Backend, Map, Review, Update
from dynamiccl.runtime.job import Job
from dynamiccl.tuning.events import Probed, Started, Suspended
from dynamiccl.tuning.intervals import Batch, Decision
from dynamiccl.tuning.profile import GroupProfile
from dynamiccl.tuning.reports import Report
from dynamiccl.tuning.tuner import Tuner


class Rounds:
    def __init__(self, job: Job, coordinator: Coordinator, backend: Backend) -> None:
        self._job, self._coordinator = job, coordinator
        members, hosts = coordinator.members, coordinator.hosts
        self._name = job.group_name(members)
        options = job.options_for(members.backend)
        self._tuner = Tuner(self._name, options, job.emit, job.budget, len(set(hosts)))
        stored = job.warm_start.lookup(self._name, members.backend, members.ranks, hosts)
        self._reviewer = backend.new_reviewer(coordinator, stored)
        self._stored = stored.learned if stored else []
        """Until the tuner has them, with its first arms."""
        self._failed = False
        self._round_seconds = 0.0
        mode = options.mode or "tune"
        job.emit(
            Started(time.time(), self._name, members.ranks, hosts, members.backend, mode, options.policy)
        )

    def decide(self, batch: Batch, reports: list[RankReport], paused: bool) -> Decision:
        cpu_seconds, tuner = time.thread_time(), self._tuner
        tuner.learn(self._merge(batch, reports))
        due = tuner.probe_due()
        statuses = [each.status and each.status.backend for each in reports]
        best = {key: learner.best for key, learner in tuner.learners.items()}
        stock = {key: each.measured[STOCK] for key, each in tuner.learners.items() if STOCK in each.times}
        update = self._reviewer.review(Review(statuses, paused, bool(due), best, stock))
        if update.pause or update.map:
            logger.debug("%s: %s, because %s", self._name, update.map or "pausing", due or "a map is at hand")
        elif corrected := tuner.probes.corrected_map():
            logger.debug(
                "%s: the job's traffic shows that its long links are faster than the map", self._name
            )
            update = update._replace(map=Map(corrected))
        self._apply(update)
        # The first decision knows no step yet, so its many timed calls should not put off the second.
        ratio = self._reviewer.least_untimed_ratio if self._round_seconds else 0
        decision = tuner.decide(pause=update.pause, least_untimed_ratio=ratio)
        self._reviewer.prepare(decision, self._tuner.source)
        # The least of late, because a round that planned or probed says nothing of the others.
        waking_seconds = max(0.0, max(self._coordinator.clocks.round_trips) - tuner.probes.round_trip_seconds)
        seconds = time.thread_time() - cpu_seconds + 2 * waking_seconds
        self._round_seconds = min(seconds, 1.2 * self._round_seconds or seconds)
        if self._job.warm_start.due(self._name):
            self._keep_profile()
            self._job.pool.submit(self._job.warm_start.save)
        return decision

    def suspend(self, reason: str) -> None:
        self._failed = True
        with self._job.guard():
            self._job.emit(Suspended(time.time(), self._name, reason))

    def finish(self, batch: Batch) -> None:
        if not self._failed:
            with self._job.guard():
                if batch.calls:  # no other rank has reported them, so none counts as timed
                    self._tuner.learn(Report(time.time(), batch.calls, []))
                self._keep_profile()

    def _apply(self, update: Update) -> None:
        if (found := update.map) and self._tuner.record_map(Probed(time.time(), self._name, *found)):
            self._offer(Planner(found.topology))
        if update.candidates:
            self._offer(update.candidates)
        if update.obstacle:
            self._tuner.observing = True
            self._job.warn(f"only observing NCCL in group {self._name}, because {update.obstacle}")
            self._job.emit(Suspended(time.time(), self._name, update.obstacle))

    def _offer(self, source: CandidateSource) -> None:
        self._tuner.offer(source, self._stored)
        self._stored = []

    def _keep_profile(self) -> None:
        with self._job.guard():
            members, hosts = self._coordinator.members, self._coordinator.hosts
            entries = {(each.collective, each.size): each for each in self._tuner.learned() + self._stored}
            self._job.warm_start.keep(
                GroupProfile(
                    self._name,
                    members.backend,
                    members.ranks,
                    hosts,
                    self._tuner.probes.topology,
                    [*entries.values()],
                )
            )

    def _merge(self, batch: Batch, reports: list[RankReport]) -> Report:
        """A call counts as timed only if every rank timed it."""
        times = np.array([report.times for report in reports], float)  # [rank, call, moment]
        times -= np.array(self._coordinator.clocks.offsets)[:, None, None]
        timed = ~np.isnan(times).any(axis=(0, 2))
        calls = [
            replace(sample, start=start if is_timed else None, finish=finish if is_timed else None)
            for sample, (_, start, finish), is_timed in zip(
                batch.timed, times.max(axis=0).tolist(), timed, strict=True
            )
        ]
        statuses = [report.status for report in reports if report.status]
        return Report(
            time.time(),
            batch.calls,
            calls,
            waits(times[:, timed, 0]),
            self._round_seconds,
            max(self._coordinator.clocks.round_trips),
            batch.depth,
            deterministic=any(status.deterministic for status in statuses),
            halted=f"{self._job.options.stop_file} exists"
            if any(each.stopped for each in statuses)
            else None,
        )


def waits(arrivals: NDArray) -> tuple[float, ...]:
    """Given arrivals[rank, call], how long each rank kept the others waiting by being last."""
    ordered = np.sort(arrivals, axis=0)
    late_by = ordered[-1] - ordered[max(-2, -len(ordered))]
    return tuple(np.bincount(arrivals.argmax(axis=0), late_by, len(arrivals)).tolist())
