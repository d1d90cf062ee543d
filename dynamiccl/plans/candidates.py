"""What a source of arms offers for one message, and what the cost model makes of it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from math import exp, log
from statistics import fmean
from typing import NamedTuple, Protocol

from dynamiccl.constants import TUNING
from dynamiccl.plans.stock import STOCK


class Candidate(NamedTuple):
    seconds: float | None = None
    """The cost model's figure, or None where there is no model."""
    family: str = ""
    """The model errs alike for the arms of one family."""
    plan: Hashable = None
    """Equal under two maps of the network if the arm does the same under both."""
    wire_seconds: float = 0.0
    """What the map's rates alone allow."""
    least_seconds: float = 0.0
    """What the rates that are known for sure allow."""

    def slowdown(self, earlier: "Candidate | None") -> float | None:
        """The model's figure over that under an earlier map, if the plan is the same."""
        if earlier and earlier.seconds and self.seconds and self.plan == earlier.plan:
            return self.seconds / earlier.seconds
        return None


class CandidateSource(Protocol):
    def candidates(self, collective: str, nbytes: int) -> dict[str, Candidate]:
        """Stock and every other arm, by name."""


def shortlist(offered: Mapping[str, Candidate]) -> dict[str, Candidate]:
    """Stock, and of each family the few plans that the model's error could make the best."""
    ranked = sorted((each.seconds or 0.0, order, arm) for order, (arm, each) in enumerate(offered.items()))
    kept = {STOCK: offered[STOCK]}
    families: Counter[str] = Counter()
    for seconds, _, arm in ranked:
        families[family := offered[arm].family] += 1
        hopeful = seconds <= TUNING.candidate_ratio * ranked[0][0] + TUNING.candidate_seconds
        if not seconds or (hopeful and families[family] <= TUNING.candidates_per_family):
            kept[arm] = offered[arm]
    return kept


def priors(
    candidates: Mapping[str, Candidate], nbytes: int, measured: Mapping[str, float]
) -> dict[str, float]:
    """The model's throughputs for the arms that are not `measured`.

    Each is corrected by the model's error on the arm's family, or partly by that on others.
    """
    modelled = {arm: nbytes / each.seconds for arm, each in candidates.items() if each.seconds}
    errors = defaultdict(list)
    for arm in [arm for arm in modelled if arm in measured]:
        errors[candidates[arm].family].append(log(measured[arm] / modelled.pop(arm)))
    by_family = {family: fmean(each) for family, each in errors.items()}
    common = sum(by_family.values()) / (len(by_family) + 1)
    return {arm: modelled[arm] * exp(by_family.get(candidates[arm].family, common)) for arm in modelled}
