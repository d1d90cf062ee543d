"""The controller: named arms and checked throughputs in front of a ledger and a policy."""

from collections.abc import Hashable, Iterable, Mapping
from copy import copy, deepcopy
from math import inf
from typing import Any

import numpy as np

from dynamiccl.bandit.change_detector import ChangeDetector
from dynamiccl.bandit.checks import number
from dynamiccl.bandit.estimators import Estimator, Ewma
from dynamiccl.bandit.ledger import Ledger
from dynamiccl.bandit.policy import Policy
from dynamiccl.bandit.registry import make_policy
from dynamiccl.errors import InputError

STATE_VERSION = 1


class Controller[Arm: Hashable]:
    """Learns which arm has the highest throughput, in any unit, and follows it as it drifts.

    `estimator` replaces the EWMA of step `alpha`. `priors` are guesses, each of which stands as its arm's
    estimate until the first measurement. Updates may come late, in batches, or for arms never selected.

    >>> controller = Controller(["ring", "tree"], seed=0)
    >>> for _ in range(20):
    ...     arm = controller.select()
    ...     controller.update(arm, {"ring": 2.0, "tree": 5.0}[arm])
    >>> controller.best, controller.estimates
    ('tree', {'ring': 2.0, 'tree': 5.0})
    """

    def __init__(
        self,
        arms: Iterable[Arm],
        policy: str | Policy = "adaptive",
        alpha: float = 0.1,
        seed: int | None = None,
        *,
        estimator: Estimator | None = None,
        priors: Mapping[Arm, float] | None = None,
    ):
        self.arms = tuple(arms)
        try:
            self._indices = {arm: index for index, arm in enumerate(self.arms)}
        except TypeError as error:
            raise InputError(f"arms must be hashable: {error}") from None
        if not self.arms or len(self._indices) < len(self.arms):
            raise InputError(f"arms={list(self.arms)!r}: expected at least one arm, and none twice")
        self._all = range(len(self.arms))
        ewma = Ewma(alpha)
        if not isinstance(estimator, Estimator | None):
            raise InputError(f"estimator={estimator!r}: expected an Estimator, such as SampleMean()")
        self._ledger = Ledger(estimator or ewma, [None] * len(self.arms))
        self.set_priors(priors or {})
        self._rng = np.random.default_rng(seed)
        self.policy = make_policy(policy)
        if hasattr(self.policy, "ledger"):
            # It already serves another controller, which must not lose what it has learnt.
            self.policy = copy(self.policy)
        self.policy.start(self._ledger, self._rng)

    def select(self, among: Iterable[Arm] | None = None) -> Arm:
        """The arm to use next, out of `among` if that is given."""
        allowed = self._all if among is None else sorted({self._index(arm) for arm in among})
        if not allowed:
            raise InputError("among is empty: expected at least one arm")
        index = self.policy.select(allowed)
        if index not in allowed:
            raise InputError(f"{type(self.policy).__name__} selected {index!r}, not one of {list(allowed)}")
        return self.arms[index]

    def update(self, arm: Arm, throughput: float) -> None:
        index = self._index(arm)
        if type(throughput) is not float or not 0.0 <= throughput < inf:
            throughput = number("throughput", throughput)
        self._ledger.observe(index, throughput)
        self.policy.update(index, throughput)

    def set_priors(self, priors: Mapping[Arm, float]) -> None:
        """Replaces the guesses for these arms. No measurement is affected."""
        guesses = {self._index(arm): number(f"priors[{arm!r}]", prior) for arm, prior in priors.items()}
        self._ledger.priors = [guesses.get(index, old) for index, old in enumerate(self._ledger.priors)]

    def forget(self, arm: Arm) -> None:
        """The arm's next measurement is its first."""
        self._ledger.means[index := self._index(arm)], self._ledger.counts[index] = 0.0, 0
        self._ledger.detector.corrections.pop(index, None)

    def observe(self, arm: Arm, throughput: float) -> float | None:
        """An update that the policy acts on at once. If it confirms a change, returns the old throughput."""
        self.update(arm, throughput)
        self.policy.review()
        return self._ledger.detector.accumulate(self._indices[arm], float(throughput))

    def suspects(self, arm: Arm) -> bool:
        """Whether the arm's latest measurement may be the start of a change."""
        detector = self._ledger.detector
        return bool(detector.outliers[self._index(arm)]) or max(detector.rise, detector.fall) > 1

    @property
    def estimates(self) -> dict[Arm, float]:
        """Each arm's throughput. One not yet measured stands at its prior, or else at 0."""
        books = zip(self.arms, self._ledger.means, self._ledger.counts, self._ledger.priors, strict=True)
        return {arm: mean if count else prior or 0.0 for arm, mean, count, prior in books}

    @property
    def pulls(self) -> dict[Arm, int]:
        """How many updates each arm has had."""
        return dict(zip(self.arms, self._ledger.counts, strict=True))

    @property
    def best(self) -> Arm:
        """The arm that the policy would exploit now."""
        return self.arms[self.policy.best()]

    def state_dict(self) -> dict[str, Any]:
        """All that was learnt, as plain data, for a controller made with the same arguments."""
        detector = deepcopy(vars(self._ledger.detector))
        return {
            "version": STATE_VERSION,
            "arms": list(self.arms),
            "policy": type(self.policy).__qualname__,
            "priors": list(self._ledger.priors),
            "means": list(self._ledger.means),
            "counts": list(self._ledger.counts),
            "detector": detector | {"corrections": [[*each] for each in detector["corrections"].items()]},
            "rng": self._rng.bit_generator.state,
            "policy_state": self.policy.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues where `state` was taken. A state that does not fit changes nothing."""
        before = self.state_dict()
        try:
            for key in ("version", "arms", "policy"):
                if state[key] != before[key]:
                    raise InputError(f"it has {key} {state[key]!r}, not {before[key]!r}")
            if any(len(state[key]) != len(self.arms) for key in ("priors", "means", "counts")):
                raise InputError("it does not have an entry for each arm")
            self._restore(state)
        except (KeyError, TypeError, ValueError) as error:
            self._restore(before)
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"cannot restore this controller state: {cause}") from None

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._ledger.priors = [None if prior is None else number("prior", prior) for prior in state["priors"]]
        self._ledger.means = [number("mean", mean) for mean in state["means"]]
        self._ledger.counts = [int(number("count", pulls)) for pulls in state["counts"]]
        detector = deepcopy(state.get("detector", vars(ChangeDetector(len(self.arms)))))
        vars(self._ledger.detector).update(detector, corrections=dict(detector["corrections"]))
        self._rng.bit_generator.state = state["rng"]
        self.policy.load_state_dict(state["policy_state"])

    def _index(self, arm: Arm) -> int:
        try:
            return self._indices[arm]
        except (KeyError, TypeError):
            raise InputError(f"unknown arm {arm!r}; the arms are {list(self.arms)!r}") from None
