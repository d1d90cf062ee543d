"""NCCL's part in a round: pooling what each rank was offered, and settling whether the group may be tuned."""

import time
from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING

from dynamiccl.nccl.plugin import Offer
from dynamiccl.plans import STOCK
from dynamiccl.runtime.leader import Leader
from dynamiccl.runtime.nccl.menu import ROOM_NBYTES, Menu, pair_of
from dynamiccl.tuning.events import Suspended
from dynamiccl.tuning.messages import Decision, Key, size_class

if TYPE_CHECKING:
    from dynamiccl.runtime.member import Member

# A call on symmetric memory passes the tuner by, so one round without an offer proves nothing.
ROUNDS_WITHOUT_OFFER = 4
NO_OFFER = (
    "NCCL does not consult the plugin: the communicator is non-blocking, "
    "or was made before dynamiccl was enabled"
)


class Offers:
    """The `Supplier` for NCCL. An epoch's context is the communicator's id, or None if nothing is forced."""

    def __init__(self, tuning: bool, obstacle: str | None) -> None:
        self.obstacle = obstacle
        """Why this rank wants the group left on stock."""
        self.tuning = tuning and not obstacle
        """Once it is false, every later decision is stock."""
        self.context: int | None = None
        self.free_nbytes: int | None = None
        """The least free memory that this rank's GPU has been seen with."""
        self._asked_to_tune = tuning
        self._adopted: tuple[bool, int | None] | None = None
        self._seen: set[Key] = set()
        self._fresh: list[tuple[str, int, int, dict[str, float]]] = []
        # The rest is the first rank's.
        self._menu = Menu()
        self._pending: dict[Key, dict[int, tuple[int, dict[str, float]]]] = defaultdict(dict)
        self._heard: set[int] = set()
        self._rounds = 0
        self._communicator: int | None = None

    def record(self, offer: Offer) -> None:
        if (key := (offer.collective, size_class(offer.nbytes))) not in self._seen:
            self._seen.add(key)
            costs = {arm.name: seconds for arm, seconds in offer.predicted_seconds.items()}
            self._fresh.append((*key, offer.communicator, costs))

    def note(self) -> dict:
        offers = [self._fresh.pop(0) for _ in range(len(self._fresh))]
        return {"obstacle": self.obstacle, "offers": offers, "free_nbytes": self.free_nbytes}

    def serve(self, member: "Member", request: dict) -> None:
        self.tuning, self.context = self.tuning and request["tuning"], request["communicator"]

    def prepare(self, leader: Leader, decision: Decision) -> None:
        if self._adopted != (state := (self._asked_to_tune, self._communicator)):
            self._adopted = state
            leader.ask_all({"tuning": self._asked_to_tune, "communicator": self._communicator})

    def interrupt(self) -> None:
        """No request waits."""

    def close(self) -> None:
        """It takes nothing."""

    def review(self, leader: Leader, notes: list[dict], quiet: bool) -> bool:
        if self._asked_to_tune and (reason := self._obstacle(leader, notes) or self._pool(leader, notes)):
            self._asked_to_tune, self._communicator = False, None
            leader.tuner.options = replace(leader.tuner.options, mode="observe")
            leader.job.warn(f"only observing NCCL in group {leader.name}, because {reason}")
            leader.job.emit(Suspended(time.time(), leader.name, reason))
        return False

    def _obstacle(self, leader: Leader, notes: list[dict]) -> str | None:
        self._rounds += 1
        self._heard |= {member for member, note in enumerate(notes) if note["offers"]}
        for member, note in enumerate(notes):
            silent = member not in self._heard and self._rounds >= ROUNDS_WITHOUT_OFFER
            if note["obstacle"] or silent:
                return f"on rank {leader.members.ranks[member]}, {note['obstacle'] or NO_OFFER}"
        return None

    def _pool(self, leader: Leader, notes: list[dict]) -> str | None:
        """Gives the tuner the arms that every rank has now been offered, or returns why it cannot."""
        for member, note in enumerate(notes):
            for collective, size, communicator, costs in note["offers"]:
                self._pending[collective, size][member] = communicator, costs
        first = self._communicator is None
        has_room = min(note["free_nbytes"] or 0 for note in notes) >= ROOM_NBYTES
        changed, self._menu.has_room = not first and has_room != self._menu.has_room, has_room
        pinned = pair_of(leader.tuner.options.arm or STOCK)
        for key in [key for key, each in self._pending.items() if len(each) == len(notes)]:
            communicators, tables = zip(*self._pending.pop(key).values(), strict=True)
            self._communicator = communicators[0] if self._communicator is None else self._communicator
            if set(communicators) != {self._communicator}:
                return "its calls use more than one communicator"
            costs = {name: cost for name, cost in tables[0].items() if all(name in each for each in tables)}
            if pinned != STOCK and pinned not in costs:
                if any(pinned in each for each in tables):
                    return f"NCCL offers {pinned} to only some ranks"
                leader.job.warn(f"NCCL does not offer {pinned} for {key[0]}, which runs on stock")
            before = self._menu.arms(*key)
            self._menu.costs[key] = costs
            changed = changed or first or self._menu.arms(*key).keys() != before.keys()
        if changed:
            # A new menu starts every controller afresh, so what they have learned goes in as a prior.
            known = (leader.stored.learned if leader.stored else []) if first else leader.tuner.learned()
            self._menu.favourites = {(each.collective, each.size): each.best for each in known}
            leader.tuner.offer(self._menu, known)
        return None
