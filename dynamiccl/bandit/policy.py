"""What a policy is: the base class, and the one for policies that are a formula over the ledger."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from dynamiccl.bandit.ledger import Ledger


class Policy(ABC):
    """Chooses among arms numbered from 0. Only `select` must be written."""

    reason = "the policy chose it"
    """Why the latest selection was made, for the debug log."""
    look_share = 1.0
    """The share of a step's calls that the selected arm runs. The best arm runs the rest."""

    def start(self, ledger: Ledger, rng: np.random.Generator) -> None:
        """Called before the first selection. Extend it to set up state."""
        self.ledger = ledger
        self.rng = rng

    @abstractmethod
    def select(self, among: Sequence[int]) -> int:
        """One of `among`. Its reward may come late, or never."""

    def update(self, arm: int, reward: float) -> None:  # noqa: B027
        """Called once the ledger has recorded the reward."""

    def review(self) -> None:  # noqa: B027
        """Called before the estimates are reported, at the end of a batch of updates."""

    def best(self) -> int:
        """The arm to use if exploration were over."""
        return int(np.where(self.ledger.known, self.ledger.estimates, -np.inf).argmax())

    def state_dict(self) -> dict[str, Any]:
        """A copy of every attribute, with arrays as lists."""
        return {
            name: value.tolist() if isinstance(value, np.ndarray | np.generic) else deepcopy(value)
            for name, value in vars(self).items()
            if name not in ("ledger", "rng")
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            is_array = isinstance(getattr(self, name, None), np.ndarray)
            setattr(self, name, np.array(value) if is_array else deepcopy(value))


class ScoringPolicy(Policy):
    """Takes the arm with the highest score, ties at random, once every arm has an estimate.

    A formula written along the last axis serves a single controller and a ledger of many runs alike.
    """

    def start(self, ledger: Ledger, rng: np.random.Generator) -> None:
        super().start(ledger, rng)
        self.t = 0
        self.selections = np.zeros(ledger.shape, int)

    @abstractmethod
    def scores(self) -> np.ndarray:
        """A score for each arm at step `self.t`, which counts from 1."""

    def owed(self) -> np.ndarray:
        """The arms that must be tried before scores count."""
        return ~self.ledger.known

    def choose(self, allowed: np.ndarray | bool = True) -> np.ndarray:
        """An arm for each run."""
        self.t += 1
        scores, owed = self.scores(), self.owed() & allowed
        if owed.any():
            # In turn, so that selections made while feedback is late do not pile on one arm.
            turns = np.where(owed, -self.selections, -np.inf)
            scores = np.where(owed.any(axis=-1, keepdims=True), turns, scores)
        scores = np.where(allowed, scores, -np.inf)
        tied = (scores == scores.max(axis=-1, keepdims=True)) & allowed
        arms = np.where(tied, self.rng.random(tied.shape), -1).argmax(axis=-1)
        self.selections += np.arange(tied.shape[-1]) == arms[..., None]
        return arms

    def select(self, among: Sequence[int]) -> int:
        allowed = np.zeros(self.ledger.shape, bool)
        allowed[list(among)] = True
        return int(self.choose(allowed))
