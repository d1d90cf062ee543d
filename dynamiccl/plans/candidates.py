"""What a source of arms offers for one message."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol


class Candidate(NamedTuple):
    seconds: float | None = None
    """The cost model's figure, or None where there is no model."""
    family: str = ""
    """The model errs alike for the arms of one family."""
    plan: Hashable = None
    """Equal under two maps of the network if the arm does the same under both."""
    wire_seconds: float = 0.0
    """What the map's rates alone allow."""


class CandidateSource(Protocol):
    def candidates(self, collective: str, nbytes: int) -> dict[str, Candidate]:
        """Stock and every other arm, by name."""
