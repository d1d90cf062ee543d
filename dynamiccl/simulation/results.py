"""What a comparison found, and the settings that it recommends."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dynamiccl.options import Options

VERSION = 1
# The defaults are left only for a gain that is beyond doubt and at least this share of the job's time.
LEAST_GAIN = 0.005
# Student's t for 95%, by degrees of freedom. Between two entries, the wider one holds.
_T_95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 9: 2.26, 14: 2.14, 19: 2.09, 59: 2.00}


def margin(samples: NDArray) -> Any:
    """Half the 95% confidence interval of the mean along the first axis, which has two or more entries."""
    t = min(t for freedom, t in _T_95.items() if freedom < len(samples))
    return t * samples.std(axis=0, ddof=1) / len(samples) ** 0.5


class Setting(NamedTuple):
    policy: str = Options.policy
    alpha: float = Options.alpha

    @property
    def name(self) -> str:
        return self.policy if self.alpha == Options.alpha else f"{self.policy} α={self.alpha:g}"


class ArmUse(NamedTuple):
    calls: float
    regret_seconds: float


@dataclass(frozen=True)
class Score:
    """One policy or baseline. Regret is time spent beyond the oracle's. Scalars are means over the runs."""

    name: str
    setting: Setting | None
    regret: NDArray
    """regret[run, point]: cumulative seconds at each of `Results.points`, probing included."""
    arms: dict[str, ArmUse]
    probing_seconds: float
    step_seconds: NDArray
    """For each step of the first run, the time in collectives."""
    step_arms: list[str]
    """For each step of the first run, the arm of its largest call."""

    @property
    def regret_seconds(self) -> float:
        return float(self.regret[:, -1].mean())

    @property
    def margin_seconds(self) -> float | None:
        """None for a baseline, which no noise moves, and for a single run."""
        return float(margin(self.regret[:, -1])) if len(self.regret) > 1 else None


@dataclass(frozen=True)
class Results:
    scenario: str
    description: str
    seed: int
    runs: int
    oracle_seconds: float
    """The whole job with the best arm at every call, compute included."""
    step_nbytes: NDArray
    points: NDArray
    """The steps, counted from 1, after which regret was noted."""
    stock: Score
    best_fixed: Score
    oracle: Score
    policies: Sequence[Score]

    def seconds(self, outcome: Score) -> float:
        """The whole job's time."""
        return self.oracle_seconds + outcome.regret_seconds

    def speedup(self, outcome: Score) -> float:
        return self.seconds(self.stock) / self.seconds(outcome)

    @property
    def ranked(self) -> list[Score]:
        """The policies, least regret first."""
        return sorted(self.policies, key=lambda outcome: outcome.regret_seconds)

    @property
    def recommended(self) -> Score:
        """The default policy, unless another policy or stock clearly did better."""
        best = min([*self.policies, self.stock], key=lambda outcome: outcome.regret_seconds)
        default = next((outcome for outcome in self.policies if outcome.setting == Setting()), best)
        # Runs of one number share their noise, so they are compared in pairs.
        gains = default.regret[:, -1] - best.regret[:, -1]
        doubt = margin(gains) if len(gains) > 1 else np.inf
        return best if gains.mean() > max(doubt, LEAST_GAIN * self.seconds(default)) else default

    @property
    def flags(self) -> str:
        """What to pass to `dynamiccl run`."""
        setting = self.recommended.setting
        return (
            shlex.join(["--policy", setting.policy, "--alpha", str(setting.alpha)])
            if setting
            else "--mode observe"
        )

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "version": VERSION,
            "scenario": self.scenario,
            "seed": self.seed,
            "runs": self.runs,
            "steps": len(self.step_nbytes),
            "stock": self._entry(self.stock),
            "best_fixed": self._entry(self.best_fixed),
            "oracle": self._entry(self.oracle),
            "policies": [self._entry(outcome) for outcome in self.policies],
            "flags": self.flags,
        }

    def _entry(self, outcome: Score) -> dict[str, Any]:
        return {
            **(outcome.setting._asdict() if outcome.setting else {}),
            "seconds": self.seconds(outcome),
            "margin_seconds": outcome.margin_seconds,
            "speedup": self.speedup(outcome),
            "regret_seconds": outcome.regret_seconds,
            "probing_seconds": outcome.probing_seconds,
            "arms": {arm: use._asdict() for arm, use in outcome.arms.items()},
        }
