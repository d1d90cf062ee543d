"""When a member has waited for long, the coordinator asks every member how far it has come."""

import time
from collections.abc import Collection

ANSWER_SECONDS = 0.3
MOST_NAMED = 8


class RollCall:
    def __init__(self, number: int, asked: Collection[int]) -> None:
        self.number, self.asked = number, asked
        self._deadline = time.monotonic() + ANSWER_SECONDS
        self.made: dict[int, int] = {}
        """How many calls each member that answered has made."""
        self.waiting: dict[int, tuple[int, bool]] = {}
        """For each member that asks: the call that it waits for, and whether that has timed out."""

    def is_over(self) -> bool:
        return len(self.made) == len(self.asked) or time.monotonic() > self._deadline

    def least_made(self) -> int | None:
        """None if a member did not answer."""
        return min(self.made.values(), default=None) if len(self.made) == len(self.asked) else None

    def absent(self, index: int) -> list[int]:
        """The first few that did not answer or, if all did, that have yet to make this call.

        A silent member comes first, because the others may be behind only for waiting on it.
        """
        silent = [rank for rank in self.asked if rank not in self.made]
        return sorted(silent or [rank for rank, made in self.made.items() if made <= index])[:MOST_NAMED]
