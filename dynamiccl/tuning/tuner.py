"""One group's tuner: learns from each round's report and decides the next epoch."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from dynamiccl.options import Options
from dynamiccl.plans import STOCK
from dynamiccl.plans.plan import REDUCING
from dynamiccl.tuning import scoring
from dynamiccl.tuning.budget import Budget
from dynamiccl.tuning.choice import Choice, Menu, promising, shortlist, stock_suffices
from dynamiccl.tuning.events import Changed, Measured, Round, Sink, Suspended, Switched
from dynamiccl.tuning.messages import Call, Decision, Key, Report, Span
from dynamiccl.tuning.pace import Pace
from dynamiccl.tuning.profile import Learned
from dynamiccl.tuning.rhythm import Rhythm

FIRST = Decision(window=Span(1, 1))
EPOCH_SECONDS = 0.25
ROUND_SHARE = 0.003
# After anything new, epochs start short and grow with the time that has passed.
GROWTH = 0.3
# Rounds that only watch for a change save no time, so they are this many times further apart.
WATCHING_FACTOR = 4
# Stock's own times are too high when it is run seldom, or beside plans.
STOCK_DOUBT = 1.5


class Reading(NamedTuple):
    throughput: float
    time: float


@dataclass
class Epoch:
    decision: Decision
    trial: bool = False
    """The whole epoch goes the other way from usual, for `Pace` to compare."""
    opened: float | None = None
    nbytes: int = 0


class Tuner:
    """Each round is `learn(report)`, then `offer(menu)` if the arms have changed, then `decide()`.

    Until the first menu, stock is the only arm. It reads no clock, so a simulation drives it as a job does.
    """

    def __init__(
        self, group: str, options: Options, sink: Sink, budget: Budget | None = None, seed: int = 0
    ) -> None:
        self.group, self.options, self.sink, self.seed = group, options, sink, seed
        self.budget = budget or Budget()
        self.busy_seconds = 0.0
        """About how long the group's collectives have taken in all."""
        self.changes: list[Changed] = []
        """Those seen in the latest report."""
        self._menu: Menu | None = None
        self._choices: dict[Key, Choice] = {}
        self._nbytes: dict[Key, int] = {}
        self._stock: dict[Key, Reading] = {}
        self._timed: set[Key] = set()
        self._stored: dict[Key, Learned] = {}
        self._announced: dict[Key, str] = {}
        self._rhythm, self._pace = Rhythm(), Pace()
        self._previous, self._current = Epoch(FIRST), Epoch(FIRST)
        self._report: Report | None = None
        self._news_time = 0.0
        self._stock_suffices = False

    def offer(self, menu: Menu, stored: list[Learned] | None = None) -> None:
        """Starts afresh with these arms. `stored` are priors that beat the menu's predictions."""
        self._menu = menu
        self._stored = {(entry.collective, entry.size): entry for entry in stored or []}
        self._nbytes |= {key: entry.nbytes for key, entry in self._stored.items()}
        for key in self._nbytes:
            self._choices[key] = self._new_choice(key)
        self._pace = Pace()
        self._news_time = self._report.time if self._report else 0.0

    def learned(self) -> list[Learned]:
        """What a profile keeps."""
        entries = dict(self._stored)
        for key, choice in self._choices.items():
            if choice.best in choice.estimates:
                estimates = (entries[key].estimates if key in entries else {}) | choice.estimates
                entries[key] = Learned(*key, self._nbytes[key], choice.best, estimates)
        return list(entries.values())

    def learn(self, report: Report) -> None:
        last, self._report = self._report, report
        seconds = report.time - last.time if last else 0.0
        if report.halted and not (last and last.halted):
            self.sink(Suspended(report.time, self.group, report.halted))
        calls = report.tail + report.overrun + report.window
        for call in calls:
            if call.key not in self._choices:
                self._nbytes[call.key] = call.nbytes
                self._choices[call.key] = self._new_choice(call.key)
                self._news_time = report.time
        self._rhythm.record(calls, seconds)
        self._judge_pace(report)

        traffic: dict[tuple[Key, str], list[int]] = defaultdict(list)
        for call in report.tail:
            tail_arm = self._previous.decision.best.get(call.key, self._previous.decision.default)
            traffic[call.key, tail_arm].append(call.nbytes)
        for call in report.overrun:
            traffic[call.key, STOCK].append(call.nbytes)
        for call in report.window:
            traffic[call.key, self._window_arm(call.key)].append(call.nbytes)
        timed: dict[tuple[Key, str], list[tuple[int, float]]] = defaultdict(list)
        for call, duration in scoring.durations(report.window, self._expected_seconds):
            timed[call.key, self._window_arm(call.key)].append((call.nbytes, duration))

        self.changes = []
        saved_seconds = sum(
            self._account(report.time, *pair, sizes, timed[pair]) for pair, sizes in traffic.items()
        )
        self.budget.earn(report.time, saved_seconds)
        # Waits are seen in the window alone, which is a sample of the epoch.
        scale = max(1, len(calls)) / max(1, len(report.window))
        self.sink(Round(report.time, self.group, seconds, tuple(scale * wait for wait in report.waits)))

    def decide(self, *, no_tail: bool = False) -> Decision:
        """`no_tail` makes the next round one during which no call runs, as a probe needs."""
        assert self._report is not None
        report, rhythm = self._report, self._rhythm
        tunable = self._tunable()
        # The latest calls, and not the step's average, which still holds the job's opening broadcast.
        latest = Counter(call[:2] for call in report.tail + report.window)
        self._stock_suffices = stock_suffices(
            [(count * call[1], self._choices[Call(*call).key].prospect()) for call, count in latest.items()]
        )
        watching = self._on_stock and not any(self._choices[key].suspected for key in tunable)
        if not watching and not all(self._choices[key].settled for key in tunable if self._matters(key)):
            self._news_time = report.time
        longest = max(EPOCH_SECONDS, report.round_seconds / ROUND_SHARE)
        longest *= WATCHING_FACTOR if self._stock_suffices else 1
        epoch_seconds = min(longest, GROWTH * (report.time - self._news_time))
        busy_seconds = sum(
            self._seconds(key, self._best(key, self._on_stock), nbytes)
            for key, nbytes in rhythm.nbytes_per_step.items()
        )
        window_steps, tail_steps = rhythm.steps(0.0 if no_tail else epoch_seconds, busy_seconds)

        trial = epoch_seconds == longest and self._trial_pays(window_steps + tail_steps)
        if trial:
            self._pace.begin_trial()
        best = {key: self._best(key, on_stock=self._on_stock != trial) for key in self._choices}
        arms = dict(best)
        if not trial and not self._on_stock:
            arms |= self._explore(window_steps)
        pinned = self.options.arm if self._free and self._menu else None
        decision = Decision(rhythm.span(window_steps), rhythm.span(tail_steps), arms, best, pinned or STOCK)
        self._previous, self._current = self._current, Epoch(decision, trial)
        return decision

    @property
    def halted(self) -> bool:
        return bool(self._report and self._report.halted)

    @property
    def _on_stock(self) -> bool:
        return self._stock_suffices or self._pace.vetoed

    @property
    def _free(self) -> bool:
        """Whether anything but stock may run."""
        return self.options.mode != "observe" and not self.halted

    def _allowed(self, key: Key) -> bool:
        repeatable = self._report is not None and self._report.deterministic and key[0] in REDUCING
        return self._free and not (repeatable and not self.options.arm)

    def _tunable(self) -> list[Key]:
        """The keys in recent use whose arm is ours to choose, most bytes first."""
        used = self._rhythm.nbytes_per_step
        keys = sorted(used, key=used.__getitem__, reverse=True)
        return [] if self.options.arm else [key for key in keys if self._allowed(key)]

    def _matters(self, key: Key) -> bool:
        """Whether the key was in the latest window and is a fair part of the step."""
        assert self._report is not None
        heavy = 4 * self._rhythm.nbytes_per_step[key] >= self._rhythm.step_nbytes
        return heavy and any(call.key == key for call in self._report.window)

    def _best(self, key: Key, on_stock: bool) -> str:
        if on_stock or not self._menu or not self._allowed(key):
            return STOCK
        return self.options.arm or self._choices[key].best

    def _window_arm(self, key: Key) -> str:
        return self._current.decision.arms.get(key, self._current.decision.default)

    def _expected_seconds(self, call: Call) -> float:
        return call.nbytes / (self._choices[call.key].throughput(self._window_arm(call.key)) or 1e9)

    def _new_choice(self, key: Key) -> Choice:
        nbytes = self._nbytes[key]
        predicted = {STOCK: 0.0}
        if self._menu and self.options.arm:
            predicted[self.options.arm] = 0.0
        elif self._menu and self.options.mode != "observe":
            predicted = self._menu.arms(key[0], nbytes)
        priors = {arm: nbytes / seconds if seconds else None for arm, seconds in shortlist(predicted).items()}
        stored = self._stored.get(key)
        if stored and stored.best in predicted:
            priors |= {arm: estimate for arm, estimate in stored.estimates.items() if arm in predicted}
            choice = Choice(priors, self.options, self.seed, stored.best)
            choice.expect(stored.best, stored.estimates[stored.best])
            return choice
        return Choice(priors, self.options, self.seed, promising(priors))

    def _account(
        self, now: float, key: Key, arm: str, sizes: list[int], timed: list[tuple[int, float]]
    ) -> float:
        """Learns from one key's calls on one arm, reports them, and returns the seconds they saved."""
        choice, decision = self._choices[key], self._current.decision
        usual_arm = decision.best.get(key, decision.default)
        exploring = bool(timed) and arm not in (usual_arm, choice.controller.best)
        lost_seconds = 0.0
        if timed:
            self._timed.add(key)
            # A first call pays for page faults and the like, so the slowest of several is left out.
            kept = sorted(timed, key=lambda call: call[1] / call[0])[: -1 if len(timed) > 3 else None]
            throughput = sum(nbytes for nbytes, _ in kept) / sum(seconds for _, seconds in kept)
            if arm != usual_arm and (usual := choice.throughput(usual_arm)):
                lost_seconds = max(0.0, sum(seconds - nbytes / usual for nbytes, seconds in timed))
                self.budget.spend(lost_seconds)
            # A size's first call is slower than the rest, and would make any plan look good beside it.
            cold = arm == STOCK and key not in self._stock and self._menu is not None
            if arm == STOCK:
                self._stock[key] = Reading(throughput, now)
            if (
                not cold
                and (before := choice.record(arm, throughput, len(kept) < len(timed)))
                and not exploring
            ):
                self.changes.append(Changed(now, self.group, *key, arm, before, throughput))
                self.sink(self.changes[-1])
                if self._stored.pop(key, None):  # the profile is out of date, so the model takes over
                    choice = self._choices[key] = self._new_choice(key)

        best = self._best(key, on_stock=self._on_stock)
        if best != (old := self._announced.get(key, STOCK)):
            self._announced[key] = best
            self.sink(Switched(now, self.group, *key, old, best))
        stock = self._stock.get(key)
        self.sink(
            Measured(
                now,
                self.group,
                *key,
                arm=arm,
                calls=len(sizes),
                nbytes=sum(sizes),
                durations=tuple(seconds for _, seconds in timed),
                exploring=exploring or (bool(timed) and self._current.trial),
                exploration_seconds=lost_seconds,
                best=best,
                estimates=({STOCK: stock.throughput} if stock else {}) | choice.estimates,
                stock_time=stock.time if stock else None,
            )
        )
        spent_seconds = self._seconds(key, arm, sum(sizes))
        self.busy_seconds += spent_seconds
        return max(0.0, self._seconds(key, STOCK, sum(sizes)) - spent_seconds)

    def _seconds(self, key: Key, arm: str, nbytes: float) -> float:
        throughput = self._choices[key].throughput(arm)
        return nbytes / throughput if throughput else 0.0

    def _explore(self, steps: int) -> dict[Key, str]:
        arms = {}
        promised_seconds = 0.0
        for key in filter(self._timed.__contains__, self._tunable()):  # or a look would teach nothing
            choice = self._choices[key]
            nbytes = max(self._nbytes[key], steps * self._rhythm.nbytes_per_step[key])

            def affords(
                loss_per_byte: float, nbytes: float = nbytes, taken: float = promised_seconds
            ) -> bool:
                return not loss_per_byte or self.budget.affords(taken + loss_per_byte * nbytes)

            arms[key] = choice.select(affords)
            promised_seconds += choice.loss_per_byte(arms[key]) * nbytes
        return arms

    def _trial_pays(self, steps: int) -> bool:
        if not self._pace.trial_due or self._current.trial or self._stock_suffices:
            return False
        per_step = {key: self._rhythm.nbytes_per_step[key] for key in self._tunable()}
        on_stock = sum(self._seconds(key, STOCK, nbytes) for key, nbytes in per_step.items())
        on_best = sum(self._seconds(key, self._choices[key].best, nbytes) for key, nbytes in per_step.items())
        if self._on_stock:
            return on_best < on_stock
        # If stock's collectives alone take longer than the whole step does now, the plans cannot lose.
        doubted = on_stock / STOCK_DOUBT
        in_question = on_best < on_stock and doubted < self._rhythm.step_seconds
        return in_question and self.budget.affords(steps * (doubted - on_best))

    def _judge_pace(self, report: Report) -> None:
        """An epoch runs from the start of its window to that of the next, so it is known a round late."""
        epoch, current = self._previous, self._current
        current.opened = report.window[0].start if report.window else None
        current.nbytes = sum(call.nbytes for call in report.window)
        if epoch.opened is None or current.opened is None or current.opened <= epoch.opened:
            return
        seconds = current.opened - epoch.opened
        seconds_per_byte = seconds / (
            epoch.nbytes + sum(call.nbytes for call in report.tail + report.overrun)
        )
        if epoch.trial:
            self.budget.spend(seconds * self._pace.record_trial(seconds_per_byte))
        else:
            self._pace.record_usual(seconds_per_byte)
