"""Estimators: how far each measurement moves an arm's estimate, in Q ← Q + step · (R − Q)."""

from abc import ABC, abstractmethod
from typing import Any

from dynamiccl.bandit.checks import number
from dynamiccl.errors import InputError


class Estimator(ABC):
    """A rule for the step size. It keeps no state, and `n` is a count or an array of counts."""

    @abstractmethod
    def step(self, n: Any) -> Any:
        """The weight of an arm's n-th measurement, for n ≥ 1. Estimates start at 0."""


class SampleMean(Estimator):
    """Every measurement weighs the same. Right only while nothing drifts."""

    def step(self, n: Any) -> Any:
        return 1 / n


class Ewma(Estimator):
    """A constant step, given as `alpha` (default 0.1) or as a `half_life` in measurements.

    The average starts at the first measurement, which so keeps more weight than its age earns.
    `unbiased` removes that: all weights are then in proportion to (1 − α)^age.

    >>> Ewma(half_life=1).alpha
    0.5
    """

    def __init__(self, alpha: float | None = None, *, half_life: float | None = None, unbiased: bool = False):
        if half_life is not None:
            if alpha is not None:
                raise InputError("give alpha or half_life, not both")
            alpha = 1 - 0.5 ** (1 / number("half_life", half_life, above=True))
        self.alpha = number("alpha", 0.1 if alpha is None else alpha, 0, 1, above=True)
        self.unbiased = unbiased

    def step(self, n: Any) -> Any:
        if self.unbiased:
            return self.alpha / (1 - (1 - self.alpha) ** n)
        return self.alpha ** (n > 1)
