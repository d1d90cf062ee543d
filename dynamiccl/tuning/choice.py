"""The arms of one collective at one size class, and the controller that chooses among them."""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from statistics import median_low
from typing import NamedTuple, Protocol

from dynamiccl.bandit import Controller
from dynamiccl.options import Options
from dynamiccl.plans import STOCK
from dynamiccl.tuning.shift import Shift

MOST_PLANS, MOST_PER_FAMILY = 5, 2
# The model is good where the wire is the limit, and rough where software is.
HOPELESS_RATIO, HOPELESS_SECONDS = 1.25, 1e-3
UNPROVEN_GAIN = 1.1
# Of a whole step's collectives: against stock as modelled, or else as measured.
MODELLED_GAIN, MEASURED_GAIN = 1.15, 1.4
# Equal arms would otherwise take turns as the best.
LEAST_GAIN = 0.01
UNPROVEN_RISK = 0.25
RECENT = 3


class Menu(Protocol):
    """A source of arms, such as a `Planner`."""

    def arms(self, collective: str, nbytes: int) -> dict[str, float]:
        """Stock and every other arm, with the predicted seconds of each, or 0 for all with no model."""


def shortlist(predicted_seconds: Mapping[str, float]) -> dict[str, float]:
    """Stock, and the few plans that the model does not think hopeless."""
    least = min(predicted_seconds.values())
    if not least:
        return dict(predicted_seconds)
    kept = {STOCK: predicted_seconds[STOCK]}
    families: Counter[str] = Counter()
    for arm, seconds in sorted(predicted_seconds.items(), key=lambda item: item[1]):
        families[family := arm.partition(":")[0]] += 1
        hopeful = seconds <= HOPELESS_RATIO * least + HOPELESS_SECONDS
        if hopeful and families[family] <= MOST_PER_FAMILY and len(kept) <= MOST_PLANS:
            kept[arm] = seconds
    return kept


def promising(priors: Mapping[str, float | None]) -> str:
    """The model alone may move a job off stock, but only for a clear gain."""
    favourite = max(priors, key=lambda arm: priors[arm] or 0)
    return favourite if (priors[favourite] or 0) > UNPROVEN_GAIN * (priors[STOCK] or 0) else STOCK


class Prospect(NamedTuple):
    """Seconds for each byte."""

    best_modelled: float
    stock_modelled: float
    stock_measured: float


def stock_suffices(step: list[tuple[float, Prospect | None]]) -> bool:
    """Whether stock is about as quick as any plans could be, given a step's bytes at each size.

    Plans take CPU from the job, and a few looks at them among overlapping calls cannot show a small gain.
    """
    known = [[nbytes * seconds for seconds in prospect] for nbytes, prospect in step if prospect]
    if not known or len(known) < len(step):
        return False
    best, modelled, measured = map(sum, zip(*known, strict=True))
    return modelled < MODELLED_GAIN * best and measured < MEASURED_GAIN * best


class Choice:
    """`priors` has a guess at each arm's throughput, or None. `best` is trusted until it is measured."""

    def __init__(
        self, priors: Mapping[str, float | None], options: Options, seed: int, best: str = STOCK
    ) -> None:
        self._priors = {arm: prior for arm, prior in priors.items() if prior}
        self.controller = Controller(priors, options.policy, options.alpha, seed, priors=self._priors)
        self.best = best
        self._recent: dict[str, deque[float]] = {}
        self._shifts: dict[str, Shift] = {}
        self._pending: str | None = None
        self._cold = True

    @property
    def estimates(self) -> dict[str, float]:
        return {arm: estimate for arm, estimate in self.controller.estimates.items() if arm in self._recent}

    @property
    def suspected(self) -> bool:
        """Whether an arm in use may have just shifted."""
        return any(
            self._shifts[arm].suspected for arm in {self.best, self.controller.best} & self._shifts.keys()
        )

    @property
    def settled(self) -> bool:
        return self.best in self._recent and not self.suspected

    def expect(self, arm: str, throughput: float) -> None:
        """Counts it as a shift if the arm turns out far from this."""
        self._shifts[arm] = Shift(throughput)

    def throughput(self, arm: str) -> float | None:
        """The best guess for now: quicker to follow than the EWMA, and deaf to one spike."""
        if arm in self._recent:
            return median_low(self._recent[arm])
        if (
            STOCK not in (arm, self.best)
            and {arm, self.best} <= self._priors.keys()
            and self.best in self._recent
        ):
            # The model errs alike for all plans.
            return self._priors[arm] / self._priors[self.best] * median_low(self._recent[self.best])
        return self._priors.get(arm)

    def loss_per_byte(self, arm: str) -> float:
        """Seconds that running this arm is expected to lose against the best."""
        best = self.throughput(self.best)
        if arm == self.best or not best:
            return 0.0
        risk = 0.0 if arm in self._recent else UNPROVEN_RISK / best
        return max(risk, 1 / (self.throughput(arm) or best) - 1 / best)

    def select(self, affords_per_byte: Callable[[float], bool]) -> str:
        """A selection stands until it is measured: not every window has a call of every size."""
        if self.best not in self._recent:
            return self.best
        among = [arm for arm in self.controller.arms if affords_per_byte(self.loss_per_byte(arm))]
        # The shortlisted plans are close, and the model cannot rank them, so each gets one look first.
        # So does stock, unless it is far behind.
        unseen = [arm for arm in among if arm in self._priors and arm not in self._recent]
        if STOCK in unseen and self._priors[STOCK] * HOPELESS_RATIO < median_low(self._recent[self.best]):
            unseen.remove(STOCK)
        if unseen:
            return max(unseen, key=lambda arm: (arm == STOCK, self._priors[arm]))
        if self._pending not in among:
            self._pending = self.controller.select(among)
        return self._pending

    def record(self, arm: str, throughput: float, trimmed: bool) -> float | None:
        """Returns the arm's old throughput if it has shifted. `trimmed`: the slowest call was left out."""
        self._pending = None
        if self._cold and arm != STOCK and arm in self._priors:
            # The first plan after a probe finds cold connections and buffers, which are not its fault.
            self._cold = False
            if not trimmed:
                return None
        self.controller.update(arm, throughput)
        self._recent.setdefault(arm, deque(maxlen=RECENT)).append(throughput)
        old = self._shifts.setdefault(arm, Shift(throughput)).record(throughput)
        self._rank()
        return old

    def prospect(self) -> Prospect | None:
        if STOCK not in self._priors:
            return None
        recent = self._recent.get(STOCK, ())
        seen = max(recent) if len(recent) == RECENT else self._priors[STOCK]
        return Prospect(1 / max(self._priors.values()), 1 / self._priors[STOCK], 1 / seen)

    def _rank(self) -> None:
        now = {arm: median_low(recent) for arm, recent in self._recent.items()}
        favourite = self.controller.best
        if list(now) == [STOCK]:
            self.best = promising(self._priors | now)
        elif favourite not in now:
            self.best = max(now, key=now.__getitem__)
        else:
            margin = 0.0 if favourite == STOCK else max(LEAST_GAIN, self._shifts[favourite].noise)
            if now[favourite] > now.get(self.best, 0) * (1 + margin):
                self.best = favourite
