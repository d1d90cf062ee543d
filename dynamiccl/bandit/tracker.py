"""What the default policy believes: each arm's level, the noise on it, and how much the network has changed.

A level is the logarithm of a time, so lower is better and 0.1 is about 10%. The clock counts measurements.
"""

from dataclasses import dataclass
from math import log, sqrt

from dynamiccl.bandit.ledger import Ledger

DEAD = 40.0  # the level of a throughput of 0
LARGEST_CHANGE = 1.5  # a larger one says no more about other arms

FIRST_NOISE = 0.1
LEAST_NOISE = 0.002
NOISE_MEMORY = 60
WANDER = 3e-5  # the variance that a level gains each step; with the noise, it sets the filter's constant α

OUTLIER_SIGMAS = 2.8
LEAST_SPIKE = 0.6
FRESH_STEPS = 50
CALM_CHURN = 0.06
BIAS_STEP = 0.17
BIAS_SIGMAS = 0.87

PRIOR_ERROR = 0.32
FLOOR_SIGMAS = 1.5
FLOOR_BAND = 0.2
FLOOR_FADE = 1e-4


@dataclass(slots=True)
class Belief:
    level: float | None  # a prior until `measured`
    measured: bool = False
    variance: float = 1.0  # of the level, in units of the noise's
    bias: float = 0.0  # an EWMA of residuals, which shows changes too small to be outliers
    outlier: float | None = None  # held back until later measurements tell a spike from a change
    outliers: int = 0
    floor: float = 2 * DEAD  # the best level it has had, and so may have again
    at_floor: int = 0  # the clock when it was last there
    absence: int = 0  # how long it stayed away the time before
    # The tracker's clock, churn and relief when the arm was last measured.
    seen: int = 0
    churn: float = 0.0
    relief: float = 0.0


@dataclass(slots=True)
class Tracker:
    """Arms share links, so news of one is news of all, and two running totals carry it.

    `churn` sums the squares of changes. `relief` sums how far idle arms were found to beat their floors.
    """

    beliefs: list[Belief]
    origin: float | None = None  # the log of the first throughput, which takes the unit out of levels
    clock: int = 0
    churn: float = 0.0
    relief: float = 0.0
    noise: float = FIRST_NOISE
    noise_samples: int = 1
    prior_offset: float = 0.0  # how much slower than their priors arms turn out to be
    priors_checked: int = 0

    @classmethod
    def from_priors(cls, ledger: Ledger) -> "Tracker":
        tracker = cls([])
        tracker.beliefs = [
            Belief(None if prior is None else tracker.level_of(prior)) for prior in ledger.priors
        ]
        return tracker

    def level_of(self, throughput: float) -> float:
        if throughput <= 0:
            return DEAD
        if self.origin is None:
            self.origin = log(throughput)
        return self.origin - log(throughput)

    def observe(self, belief: Belief, throughput: float, to_beat: float) -> bool:
        """Takes in a measurement, and says whether it was news. `to_beat` is the level of the arm in use."""
        sample = self.level_of(throughput)
        self.clock += 1
        level = belief.level
        if level is None or not belief.measured:
            self._first(belief, sample)
            return True
        age, churn = self.clock - belief.seen, self.churn - belief.churn
        error = sample - level
        spread = sqrt(1 + belief.variance)
        # Wider while the noise is itself uncertain.
        limit = OUTLIER_SIGMAS * self.noise * spread * (1 + 1 / self.noise_samples)
        if age <= FRESH_STEPS:
            # A normal variable's deviation is 1.25 times its mean absolute value.
            self._learn_noise(1.25 * min(abs(error), limit) / spread)

        if belief.outlier is not None and (belief.outlier > level) == (error > 0):
            # A second measurement on the same side needs to be less extreme.
            limit *= 0.6
        if abs(error) <= limit:
            change = self._filter(belief, level, error, WANDER * age + churn)
            news = change != 0 or belief.outlier is not None
        elif (confirmed := self._confirm(belief, level, sample)) is not None:
            belief.level, belief.variance, belief.bias = confirmed, 0.5, 0.0
            change, news = confirmed - level, True
        elif (age <= FRESH_STEPS and churn < CALM_CHURN) or belief.outliers or sample < min(level, to_beat):
            belief.outlier = sample
            belief.outliers += 1
            return True
        else:
            # Stale enough that a change is likelier than a spike, and not worth a second look.
            belief.level, belief.variance, belief.bias = sample, 1.0, 0.0
            change, news = min(error, 0.0), True

        if change:
            self.churn += min(abs(change), LARGEST_CHANGE) ** 2
        self._settle(belief, age, error < -0.7 * limit)
        return news

    def _first(self, belief: Belief, sample: float) -> None:
        prior = belief.level
        belief.level, belief.measured = sample, True
        self._settle(belief, 0, False)
        if prior is None or DEAD in (prior, sample):
            return
        miss = sample - prior - self.prior_offset
        self.priors_checked += 1
        self.prior_offset += miss / (self.priors_checked + 2)
        # A spike or a passing load may have spoilt this measurement, so the prior has a say in the floor.
        belief.floor -= 0.7 * max(miss, 0.0)
        if miss > 2 * PRIOR_ERROR:
            belief.churn -= PRIOR_ERROR**2

    def _learn_noise(self, deviation: float) -> None:
        if self.noise_samples < NOISE_MEMORY:
            self.noise_samples += 1
        self.noise = max(LEAST_NOISE, self.noise + (deviation - self.noise) / self.noise_samples)

    def _filter(self, belief: Belief, level: float, error: float, wandered: float) -> float:
        """A Kalman step. Returns the change that the residuals reveal, if any."""
        variance = belief.variance + wandered / (self.noise * self.noise)
        belief.variance = gain = variance / (1 + variance)
        belief.bias += BIAS_STEP * (error * (1 - gain) - belief.bias)
        change = 0.0
        if abs(belief.bias) > BIAS_SIGMAS * self.noise * (1 + 2 / self.noise_samples):
            change, belief.bias, belief.variance = belief.bias, 0.0, max(gain, 0.3)
        belief.level = level + gain * error + change
        return change

    def _confirm(self, belief: Belief, level: float, sample: float) -> float | None:
        """The new level, if this outlier and those before it make a change."""
        held = belief.outlier
        if held is None or (held > level) != (sample > level):
            return None
        # Two spikes in a row are common enough, but they are large and seldom agree.
        if max(sample, held) < level + LEAST_SPIKE or abs(sample - held) < 0.3 * self.noise + 0.02:
            return (sample + held) / 2
        return min(sample, held) if belief.outliers >= 2 else None

    def _settle(self, belief: Belief, age: int, improved: bool) -> None:
        level = belief.level
        assert level is not None
        if improved and age > 10 and level < belief.floor:
            self.relief += min(belief.floor - level, 0.5)
        # The margin keeps a lucky measurement from setting the floor.
        above = level + FLOOR_SIGMAS * self.noise * sqrt(belief.variance) - belief.floor
        if above < FLOOR_BAND:
            if belief.at_floor < belief.seen:
                belief.absence = self.clock - belief.at_floor
            belief.at_floor = self.clock
        belief.floor += above if above < 0 else min(above, LARGEST_CHANGE) * min(1.0, FLOOR_FADE * age)
        belief.outlier, belief.outliers = None, 0
        belief.seen, belief.churn, belief.relief = self.clock, self.churn, self.relief
