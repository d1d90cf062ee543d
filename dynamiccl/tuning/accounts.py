"""Gives each round's measurements to the learners, charges the budget, and tells the observers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from math import log

from dynamiccl.constants import TUNING
from dynamiccl.debug import logger
from dynamiccl.plans import STOCK
from dynamiccl.tuning.budget import Budget
from dynamiccl.tuning.events import Changed, Measured, Sink, Switched
from dynamiccl.tuning.intervals import Key, Sample, size_class
from dynamiccl.tuning.learner import Learner
from dynamiccl.tuning.reports import Report, durations

Timings = list[tuple[int, float]]
"""The bytes and seconds of each of some calls."""


class Accounts:
    def __init__(self, group: str, learners: Mapping[Key, Learner], budget: Budget, sink: Sink) -> None:
        self._group, self._learners, self._budget, self._sink = group, learners, budget, sink
        self.busy_seconds = 0.0
        """About how long the group's collectives have taken in all."""
        self.changes: list[Changed] = []
        """Those in the latest report."""
        self._announced: dict[Key, str] = {}
        self._moved: dict[Key, float] = {}
        """The log of the factor by which throughput has changed since stock was measured."""

    def record(self, report: Report, usual: Mapping[Key, str], best: Callable[[Key], str]) -> None:
        """`usual` are the arms that would have run but for exploring. `best` gives their successors."""
        totals: dict[tuple[Key, str], dict[int, int]] = defaultdict(dict)
        for (collective, nbytes, arm), count in Counter(report.calls).items():
            totals[(collective, size_class(nbytes)), arm][nbytes] = count
        timings: dict[tuple[Key, str], Timings] = defaultdict(list)
        for call, seconds in durations(report.timed, self._expected_seconds):
            timings[call.key, call.arm].append((call.nbytes, seconds))
        looks = {(call.key, call.arm) for call in report.timed if call.arm != usual.get(call.key, call.arm)}

        now, self.changes, saved_seconds = report.time, [], 0.0
        for (key, arm), sizes in totals.items():
            learner, timed, exploring = self._learners[key], timings[key, arm], (key, arm) in looks
            nbytes = sum(size * count for size, count in sizes.items())
            lost = _lost_seconds(learner, arm, usual[key], timed, nbytes) if exploring else 0.0
            self._budget.spend(lost)
            if timed:
                self._learn(now, key, arm, timed)
            if (new := best(key)) != (old := self._announced.get(key, STOCK)):
                self._announced[key] = new
                self._sink(Switched(now, self._group, *key, old, new))
            stale = STOCK in learner.times and abs(self._moved.get(key, 0.0)) > log(TUNING.stale_ratio)
            event = Measured(
                *(now, self._group, *key, arm, sum(sizes.values()), nbytes),
                durations=tuple(seconds for _, seconds in timed),
                exploring=exploring,
                exploration_seconds=max(0.0, lost),
                best=new,
                estimates={arm: learner.measured[arm] for arm in learner.times},
                stock_time=learner.times.get(STOCK),
                stock_stale=stale,
                stock_cold=learner.stock_is_cold,
            )
            self._sink(event)
            self.busy_seconds += (spent_seconds := learner.seconds(arm, nbytes))
            saved_seconds += max(0.0, learner.seconds(STOCK, nbytes) - spent_seconds)
        self._budget.earn(now, saved_seconds)

    def _expected_seconds(self, call: Sample) -> float:
        return self._learners[call.key].seconds(call.arm, call.nbytes) or call.nbytes / 1e9

    def _learn(self, now: float, key: Key, arm: str, timed: Timings) -> None:
        # The slowest of several is left out, so that one stall does not speak for them all.
        kept = sorted(timed, key=lambda call: call[1] / call[0])[: -1 if len(timed) > 3 else None]
        throughput = sum(nbytes for nbytes, _ in kept) / sum(seconds for _, seconds in kept)
        logger.debug("%s: %s of %d bytes measured %.3g B/s on %s", self._group, *key, throughput, arm)
        if before := self._learners[key].record(now, arm, throughput):
            self._moved[key] = self._moved.get(key, 0.0) + log(throughput / before)
            self.changes.append(Changed(now, self._group, *key, arm, before, throughput))
            self._sink(self.changes[-1])
        if arm == STOCK:
            self._moved[key] = 0.0


def _lost_seconds(learner: Learner, arm: str, usual: str, timed: Timings, nbytes: int) -> float:
    """As measured, or else as expected. Noise makes it negative as often as too high."""
    if timed and learner.seconds(usual, 1):
        return sum(seconds - learner.seconds(usual, size) for size, seconds in timed)
    return learner.loss_seconds(arm, nbytes)
