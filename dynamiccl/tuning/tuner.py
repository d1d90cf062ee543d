"""One group's tuner: learns from each round's report, and decides the next interval."""

from collections.abc import Iterable
from operator import add

from dynamiccl.constants import TUNING
from dynamiccl.debug import logger
from dynamiccl.options import Options
from dynamiccl.plans import STOCK
from dynamiccl.plans.candidates import Candidate, CandidateSource
from dynamiccl.plans.plan import REDUCING
from dynamiccl.tuning.accounts import Accounts
from dynamiccl.tuning.budget import Budget
from dynamiccl.tuning.events import Probed, Sink, Suspended, Waits
from dynamiccl.tuning.intervals import Decision, Key, Span, size_class
from dynamiccl.tuning.learner import Learner
from dynamiccl.tuning.probe_scheduler import ProbeScheduler
from dynamiccl.tuning.profile import Learned
from dynamiccl.tuning.reports import Report
from dynamiccl.tuning.step_detector import StepDetector
from dynamiccl.tuning.step_guard import StepGuard

DECISION = "%s: %s of %d bytes runs %s, then %s: %s"


class Tuner:
    """Each round is `learn(report)`, then `offer(source)` if the arms have changed, then `decide()`.

    The user's settings may fix an arm. Otherwise the policy chooses, within two guards: the `Budget` and the
    `StepGuard`. It reads no clock, so a simulation drives it as a job does.
    """

    def __init__(
        self, group: str, options: Options, sink: Sink, budget: Budget, hosts: int, seed: int = 0
    ) -> None:
        self._group, self._options, self._sink, self._budget, self._seed = group, options, sink, budget, seed
        self.observing = options.mode == "observe"
        self.learners: dict[Key, Learner] = {}
        self.probes = ProbeScheduler(budget, hosts, pinned=bool(options.arm))
        self._accounts = Accounts(group, self.learners, budget, sink)
        self.source: CandidateSource | None = None
        self._steps, self._guard = StepDetector(), StepGuard()
        self._report = Report(0.0, [], [])
        self._overhang = Span(0, 0)
        self._usual: dict[Key, str] = {}
        self._unsettled_time, self._confirming = 0.0, False

    def offer(self, source: CandidateSource, stored: Iterable[Learned] = ()) -> None:
        """Until the first offer, stock is the only arm. `stored` is what a profile holds."""
        self.source = source
        entries = {(entry.collective, entry.size): entry for entry in stored}
        for key in entries.keys() - self.learners.keys():
            self.learners[key] = Learner(entries[key].nbytes, self._options, self._seed)
        if sum(self._offer(key, entries.get(key)) for key in self.learners):
            self._unsettled_time = self._report.time
            self._guard = StepGuard() if self._guard.vetoed else self._guard  # new arms get a new chance

    def learned(self) -> list[Learned]:
        """What a profile keeps."""
        return [entry for key, learner in self.learners.items() if (entry := learner.learned(key))]

    def learn(self, report: Report) -> None:
        last, self._report = self._report, report
        seconds = report.time - last.time if last.calls else 0.0
        if report.halted and not last.halted:
            self._sink(Suspended(report.time, self._group, report.halted))
        calls = [call[:2] for call in report.calls]
        for collective, nbytes in dict.fromkeys(calls):
            if (key := (collective, size_class(nbytes))) not in self.learners:
                self.learners[key] = Learner(nbytes, self._options, self._seed)
                self._unsettled_time = report.time
                self._offer(key)
        self._steps.record(calls, seconds, report.depth)
        self._budget.spend(self._guard.learn(report))
        self._accounts.record(report, self._usual, lambda key: self._best(key, self._guard.vetoed)[0])
        if report.waits:  # seen in the timed calls alone, which are a sample
            self._sink(
                Waits.of(report.time, self._group, seconds, report.waits, len(calls) / len(report.timed))
            )
        self._confirming = False
        for key in {call.key for call in report.timed}:
            (learner := self.learners[key]).ran()
            if learner.times.get(self._usual.get(key, "")) == report.time:
                if learner.best not in learner.times:
                    self._unsettled_time = report.time
                # An outlier shortens only the next interval, or a noisy job would hold rounds all the time.
                self._confirming |= learner.controller.suspects(learner.best)

    def probe_due(self) -> str | None:
        """The reason to probe the network now, if there is one."""
        now, accounts, weights = self._report.time, self._accounts, self._steps.nbytes_per_step
        if (heaviest := max(weights, key=weights.__getitem__))[1] >= TUNING.least_telling_nbytes:
            self.probes.against_map = self.learners[heaviest].against_map()
        if self._report.halted:
            return None
        return self.probes.due(now, accounts.busy_seconds, accounts.changes, self._report.round_trip_seconds)

    def record_map(self, event: Probed) -> bool:
        """Returns whether the map calls for a new offer. One that was not probed just now took no seconds."""
        self._sink(event)
        self._guard.skip()
        return self.probes.record(event.time, self._accounts.busy_seconds, event.topology, event.seconds)

    def decide(self, *, pause: bool = False, least_untimed_ratio: int = 0) -> Decision:
        """With `pause`, no call runs during the next round, as a probe needs.

        Otherwise there are at least `least_untimed_ratio` times as many untimed calls as timed ones.
        """
        on_best, on_stock = self._busy_seconds(False), self._busy_seconds(True)
        if self._guard.vetoed and on_best >= on_stock:
            self._guard = StepGuard()  # nothing is left to veto, and the policy must be free to explore
        report, steps, guard = self._report, self._steps, self._guard
        busy_seconds = on_stock if guard.vetoed else on_best or on_stock
        speedup = 1 + max(0.0, on_stock - busy_seconds) / max(
            steps.recent_step_seconds[-1], busy_seconds, 1e-6
        )
        longest = max(TUNING.interval_seconds, report.round_seconds / TUNING.round_share / speedup)
        settled_seconds = 0.0 if self._confirming else report.time - self._unsettled_time
        interval_seconds = min(longest, TUNING.interval_growth * settled_seconds)
        timed_steps, untimed_steps = steps.split(
            interval_seconds * (not pause), busy_seconds, self.probes.round_trip_seconds * (not pause)
        )
        untimed_steps = max(untimed_steps, least_untimed_ratio * timed_steps)
        usual, self._usual = self._usual, {key: self._best(key, guard.vetoed)[0] for key in self.learners}
        if any((arm == STOCK) != (usual.get(key, STOCK) == STOCK) for key, arm in self._usual.items()):
            guard.skip()
        all_steps = timed_steps + untimed_steps
        guard.in_trial = (
            interval_seconds == longest and not pause and self._trial_pays(all_steps, on_best, on_stock)
        )
        choices = {key: self._best(key, guard.vetoed != guard.in_trial) for key in self.learners}
        best = {key: arm for key, (arm, _) in choices.items()}
        arms, promised_seconds = dict(best), 0.0
        # The heaviest first, since they share the budget.
        for key, nbytes in sorted(steps.nbytes_per_step.items(), key=lambda item: -item[1]):
            learner, reason = self.learners[key], choices[key][1]
            if not (reason or guard.in_trial or pause):
                nbytes = max(learner.nbytes, timed_steps * nbytes)
                arms[key], reason = learner.select(
                    nbytes, timed_steps / all_steps, self._budget, promised_seconds
                )
                promised_seconds += learner.loss_seconds(arms[key], nbytes)
            reason = reason or ("a probe is due" if pause else "the step-time guard is comparing")
            logger.debug(DECISION, self._group, *key, arms[key], best[key], reason)
        pinned = self._options.arm if self.source and not (self.observing or report.halted) else None
        return self._aligned(
            Decision(steps.span(timed_steps), steps.span(untimed_steps), arms, best, pinned or STOCK)
        )

    def _aligned(self, decision: Decision) -> Decision:
        """Keeps the calls that are in flight together on one side of the end of the timed calls."""
        if decision.mixes_stock and self._report.depth > 1:
            decision = decision._replace(untimed=Span(0, 0))
        # A lengthened interval's own timed calls are still out of step.
        self._overhang = Span(0, 0) if self._overhang.calls else self._steps.overhang(self._report.timed)
        if decision.untimed.calls:
            return decision._replace(untimed=Span(*map(add, decision.untimed, self._overhang)))
        return decision._replace(timed=Span(*map(add, decision.timed, self._overhang)))

    def _offer(self, key: Key, stored: Learned | None = None) -> bool:
        offered = {STOCK: Candidate()}
        if self.source and self._options.arm:
            offered[self._options.arm] = Candidate()
        elif self.source and not self.observing:
            offered = self.source.candidates(key[0], self.learners[key].nbytes)
        return self.learners[key].offer(offered, stored)

    def _best(self, key: Key, on_stock: bool) -> tuple[str, str | None]:
        """The arm to run when not exploring and, unless it is the policy's, why."""
        if self.observing or not self.source:
            return STOCK, "only observing" if self.observing else "no other arm is known yet"
        if self._report.halted:
            return STOCK, self._report.halted
        if self._options.arm:
            return self._options.arm, "it is pinned"
        if self._report.deterministic and key[0] in REDUCING:
            return STOCK, "torch is set to deterministic algorithms"
        return (STOCK, "the step-time guard") if on_stock else (self.learners[key].best, None)

    def _busy_seconds(self, on_stock: bool) -> float:
        """What a step's collectives should take."""
        steps, learners = self._steps.nbytes_per_step, self.learners
        return sum(learners[key].seconds(self._best(key, on_stock)[0], steps[key]) for key in steps)

    def _trial_pays(self, steps: int, on_best: float, on_stock: float) -> bool:
        if not self._guard.trial_due or self._guard.vetoed:
            return self._guard.trial_due
        # If stock's collectives alone take longer than the whole step does now, the best arms cannot lose.
        doubted = on_stock / TUNING.stock_doubt
        # A stall must not start a trial, which would then be compared with that stall.
        in_question = on_best < on_stock and doubted < min(self._steps.recent_step_seconds)
        return in_question and self._budget.affords(steps * (doubted - on_best))
