"""The bandit for one collective at one size class: the cost model's candidates, under one controller."""

from collections.abc import Mapping
from math import inf, log

from dynamiccl.bandit import Controller
from dynamiccl.constants import TUNING
from dynamiccl.options import Options
from dynamiccl.plans import STOCK
from dynamiccl.plans.candidates import Candidate, priors, shortlist
from dynamiccl.tuning.budget import Budget
from dynamiccl.tuning.intervals import Key
from dynamiccl.tuning.profile import Learned


class Learner:
    """The model's figure is an arm's prior. A measurement, from this run or a profile, is its estimate."""

    def __init__(self, nbytes: int, options: Options, seed: int) -> None:
        self.nbytes, self._options, self._seed = nbytes, options, seed
        self.controller = Controller([STOCK], options.policy, options.alpha, seed)
        self.times: dict[str, float] = {}
        """When each arm was last measured, in this run."""
        self.best = STOCK
        self.measured: dict[str, float] = {}
        """The controller's estimates for the arms that have been measured, and those withheld."""
        self._throughputs: dict[str, float] = {}
        self._candidates = {STOCK: Candidate()}
        self._withheld: dict[str, float] = {}
        """The estimates of arms that are not on offer now, but may be again."""
        self._stored_best = ""
        self._selected: str | None = None
        self._stock_calls = self._turns = 0
        self._stock_was_stored, self._steady = False, True
        """No change in throughput has been confirmed since the last offer."""

    def learned(self, key: Key) -> Learned | None:
        best = self.best if self.best in self.measured and not self._withheld else None
        best = best or max(self.measured, key=self.measured.__getitem__, default=None)
        return Learned(*key, self.nbytes, best, self.measured) if best else None

    @property
    def stock_is_cold(self) -> bool:
        """Its estimate is from a size's first call alone, and so is a lower bound."""
        return self._stock_calls == 1 and not self._stock_was_stored

    def against_map(self) -> tuple[float, float]:
        """The best arm's time over the model's, and the wire's over its time. Both are 1 until it is sure."""
        candidate = self._candidates[self.best]
        if not candidate.seconds or self.best not in self.times or self.controller.pulls[self.best] < 2:
            return 1.0, 1.0
        seconds = self.seconds(self.best, self.nbytes)
        return seconds / candidate.seconds, candidate.wire_seconds / seconds

    def seconds(self, arm: str, nbytes: float) -> float:
        """By the arm's estimate or else its prior. 0 if it has neither."""
        throughput = self._throughputs.get(arm)
        return nbytes / throughput if throughput else 0.0

    def offer(self, offered: Mapping[str, Candidate], stored: Learned | None = None) -> bool:
        """Keeps each estimate that the new map leaves valid. Returns whether anything changed."""
        old, latest = self._candidates, max(self.times.values(), default=None)
        # What the model says of the arm in use, while that arm ran as before, is the probes' error.
        error = (self._steady and offered.get(self.best, Candidate()).slowdown(old.get(self.best))) or 1.0
        kept = (stored.estimates if stored else {}) | {
            arm: estimate
            for arm, estimate in self.measured.items()
            if _unchanged(old.get(arm), offered.get(arm), error, current=self.times.get(arm, -1) == latest)
        }
        self._stock_was_stored |= bool(stored and STOCK in stored.estimates)
        if stored and self._stock_calls == 1 and STOCK in stored.estimates:
            kept[STOCK] = max(kept[STOCK], stored.estimates[STOCK])
        self._candidates = shortlist(offered) | {arm: offered[arm] for arm in offered if arm in kept}
        if changed := bool(stored) or self._candidates.keys() != old.keys() or kept != self.measured:
            self._stored_best = stored.best if stored else self._stored_best
            self._restart(kept)
        self._steady = True
        self._refresh()
        return changed

    def record(self, now: float, arm: str, throughput: float) -> float | None:
        """Returns the arm's earlier throughput, if this confirms a change."""
        if arm not in self._candidates:  # it ran under an earlier offer
            return None
        self._stock_calls += arm == STOCK
        # A size's first call is on stock, and cold. So it is a lower bound, which stands until the second.
        if arm == STOCK and self._stock_calls <= 2:
            throughput = max(throughput, self.measured.get(STOCK, 0.0) if self._stock_calls == 1 else 0.0)
            self.controller.forget(STOCK)
        self.times[arm], before = now, self.controller.observe(arm, throughput)
        self._steady &= not before
        self._refresh()
        return before

    def select(self, nbytes: float, share: float, budget: Budget, promised_seconds: float) -> tuple[str, str]:
        """The arm for timed calls of these bytes, this share of an interval's, and the reason."""
        if self.best not in self.times:
            return self.best, "it is the best guess, and has yet to be measured"
        baseline_seconds = self.loss_seconds(STOCK, nbytes) / TUNING.baseline_share
        if self.stock_is_cold and budget.affords(promised_seconds + baseline_seconds):
            return STOCK, "stock's only call was cold"
        # An arm that even at the wire's limit would hardly beat the best is not worth a look.
        to_beat = self.seconds(self.best, self.nbytes) / TUNING.wire_ratio
        hopeful = [arm for arm, each in self._candidates.items() if each.least_seconds <= to_beat]
        losses = {arm: self.loss_seconds(arm, nbytes) for arm in (self.best, *hopeful)}
        among = [arm for arm, loss in losses.items() if not loss or budget.affords(promised_seconds + loss)]
        if self._selected not in among:
            self.controller.policy.look_share = share
            self._selected, self._turns = self.controller.select(among), 0
        afforded = f"the wire and the budget allow {len(among)} of {len(self._candidates)} arms"
        return self._selected, f"{self.controller.policy.reason}; {afforded}"

    def ran(self) -> None:
        """A look whose calls were cold, and so not timed, gets a second turn."""
        self._turns += 1
        self._selected = None if self._selected in self.times or self._turns > 1 else self._selected

    def loss_seconds(self, arm: str, nbytes: float) -> float:
        """What running this arm is expected to lose against the best."""
        best, seconds = self.seconds(self.best, nbytes), self.seconds(arm, nbytes)
        if arm == STOCK and self.stock_is_cold:  # one lost packet in that call must not rule stock out
            seconds = min(seconds, (self._candidates[STOCK].seconds or inf) * nbytes / self.nbytes)
        risk = 0.0 if arm in self.times or arm == self.best else TUNING.unmeasured_loss_share * best
        return max(risk, seconds - best)

    def _restart(self, estimates: dict[str, float]) -> None:
        arms, options, self._selected = self._candidates, self._options, None
        modelled = priors(arms, self.nbytes, {})
        self.controller = Controller(arms, options.policy, options.alpha, self._seed, priors=modelled)
        self.times = {arm: time for arm, time in self.times.items() if arm in estimates}
        self._withheld = {arm: value for arm, value in estimates.items() if arm not in self._candidates}
        for arm in self._candidates:
            if arm in estimates:
                self.controller.observe(arm, estimates[arm])

    def _refresh(self) -> None:
        controller, stored = self.controller, self._stored_best
        estimates, pulls = controller.estimates, controller.pulls
        self.measured = self._withheld | {arm: estimates[arm] for arm in pulls if pulls[arm]}
        controller.set_priors(guesses := priors(self._candidates, self.nbytes, self.measured))
        self._throughputs = guesses | self.measured
        # A profile's best arm stands until it has been measured again.
        best = stored if pulls.get(stored) and stored not in self.times else controller.best
        # What slowed the arm in use may have slowed its rival, which is timed before it gets every call.
        outdated = self.best in pulls and self.times.get(best, inf) < self.times.get(self.best, -inf)
        self.best = self.best if outdated else best


def _unchanged(old: Candidate | None, new: Candidate | None, error: float, current: bool) -> bool:
    """Whether an arm's estimate holds under a new map. A `current` one was measured on the new network."""
    if not (slowdown := new and new.slowdown(old)):
        return not (old and old.seconds)
    return current or min(abs(log(slowdown)), abs(log(slowdown / error))) < log(TUNING.least_change_ratio)
