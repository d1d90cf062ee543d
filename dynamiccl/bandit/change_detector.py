"""Tells noise, spikes and lasting changes apart. Ratios are logarithms, and a step is one update."""

from math import log, sqrt

from dynamiccl.constants import FITTED, TUNING

LARGEST_RATIO = 20.0  # stands for a ratio to zero


def log_ratio(this: float, that: float) -> float:
    if this and that and 1e-9 < (ratio := this / that) < 1e9:
        return log(ratio)
    return LARGEST_RATIO * ((this > that) - (this < that))


class ChangeDetector:
    """An outlier is held until a second or third measurement confirms it. Where the plain average is then
    misleading, `corrections` has the value that the arm's average should go on from.
    """

    def __init__(self, arms: int) -> None:
        self.step = self.age = 0
        self.error = self.change = 0.0
        """Of the latest measurement: `age` is the steps since its arm's last, `error` its distance from the
        estimate as a share of an outlier's, and this the lasting change that it shows."""
        self.noise, self.noise_samples = TUNING.first_noise, 1
        self.corrections: dict[int, float] = {}
        self.variances = [1.0] * arms
        """Of each estimate, in units of the noise's."""
        self.seen = [0] * arms
        self.outliers: list[list[float]] = [[] for _ in range(arms)]
        self.shared = [0.0] * arms
        """Arms share links, so this sums the squared changes of the others since each was seen."""
        self.references: list[list[float]] = [[0.0, 0]] * arms
        """The mean and the count of each arm's first few measurements since the last change of all."""
        self.rise = self.fall = 0.0

    def start(self, arm: int, throughput: float) -> None:
        """Takes an arm's first measurement."""
        self.step, self.age, self.change = self.step + 1, 0, 0.0
        self.corrections.pop(arm, None)
        self.references[arm] = [0.0, 0]
        self._accept(arm, 1.0)

    def observe(self, arm: int, throughput: float, means: list[float], alpha: float) -> None:
        """`means` are the estimates before the measurement."""
        self.step += 1
        held, variance = self.outliers[arm], self.variances[arm]
        mean, noise, samples = self.corrections.get(arm, means[arm]), self.noise, self.noise_samples
        error, age = log_ratio(throughput, mean), self.step - self.seen[arm]
        deviation, limit = abs(error) / sqrt(1 + variance), FITTED.outlier_sigmas * noise
        if (fresh := age <= TUNING.fresh_steps) and not held:
            self.noise_samples += samples < TUNING.noise_memory
            # A normal variable's deviation is 1.25 times its mean absolute value.
            noise += (1.25 * (deviation if deviation < limit else limit) - noise) / (samples + 1)
            self.noise = noise if noise > TUNING.least_noise else TUNING.least_noise
        deviation /= limit * (1 + 1 / samples)  # the limit is wider while the noise is itself uncertain
        stale = not fresh and FITTED.drift_variance * age + self.shared[arm] > self.noise**2
        if held and (held[-1] > mean) != (error > 0):
            held.clear()

        if held or (age == 1 and self.error * error > 0):  # the one before was on the same side
            deviation += TUNING.repeat_weight * (1.0 if held or (last := abs(self.error)) > 1 else last)
        self.age, self.error, self.change = age, deviation if error > 0 else -deviation, 0.0
        if deviation <= 1 and not stale:
            if arm in self.corrections:
                self.corrections[arm] += alpha * (throughput - mean)
            return self._accept(arm, variance * (1 - alpha) * (1 - alpha) + alpha * alpha)
        if deviation <= 1:
            self._restart(arm, throughput, 1.0, 0.0)
        elif held and log_ratio(mean, min(held[-1], throughput)) < TUNING.least_spike:
            self._restart(arm, level := (throughput + held[-1]) / 2, 0.5, log_ratio(level, mean))
        elif len(held) >= 2:
            self._restart(arm, level := max(throughput, held[-1]), 1.0, log_ratio(level, mean))
        elif stale and not held and throughput <= max(means):  # likelier a change than a spike
            self._restart(arm, throughput, 1.0, max(0.0, error))
        else:
            held.append(throughput)
            self.corrections[arm] = mean

    def _restart(self, arm: int, level: float, variance: float, change: float) -> None:
        self.corrections[arm], self.change = level, change
        for other, seen in enumerate(self.seen) if change else ():
            # The change came at some time in this arm's age, so the other may have been seen since.
            self.shared[other] += min(change**2, 2.0) * min(1.0, (self.step - seen) / self.age)
        self._accept(arm, variance)

    def _accept(self, arm: int, variance: float) -> None:
        self.variances[arm], self.seen[arm], self.shared[arm] = variance, self.step, 0.0
        self.outliers[arm].clear()

    def accumulate(self, arm: int, throughput: float) -> float | None:
        """Returns the arm's earlier throughput, once the network has changed by a jump or a slide.

        It is one CUSUM for all arms, since a policy may go from one slowed arm to the next.
        """
        reference, count = self.references[arm]
        slack = max(log(TUNING.least_change_ratio), self.noise * sqrt(1 + 1 / count)) if count else 1.0
        # Clipped, so that it takes three measurements.
        error = max(-2.5, min(log_ratio(throughput, reference) / slack, 2.5)) if count else 0.0
        self.rise, self.fall = max(0.0, self.rise + error - 1), max(0.0, self.fall - error - 1)
        if max(self.rise, self.fall) > 4:
            self.references, self.rise, self.fall = [[0.0, 0]] * len(self.seen), 0.0, 0.0
            return reference
        if count < TUNING.fresh_steps and abs(error) < 2.5:
            self.references[arm] = [reference + (throughput - reference) / (count + 1), count + 1]
        return None
