"""NCCL's part in a round: pooling what each rank was offered, and settling whether the group may be tuned."""

from collections import defaultdict

from dynamiccl.constants import TUNING
from dynamiccl.control.coordinator import Coordinator
from dynamiccl.control.member import Member
from dynamiccl.control.messages import Sendable
from dynamiccl.nccl.arms import Arm
from dynamiccl.nccl.plugin import Offer
from dynamiccl.plans import STOCK
from dynamiccl.plans.candidates import CandidateSource
from dynamiccl.runtime.backend import Review, Update
from dynamiccl.runtime.job import Job
from dynamiccl.runtime.nccl.candidates import ROOM_NBYTES, NcclCandidates
from dynamiccl.tuning.intervals import Decision, Key, size_class
from dynamiccl.tuning.profile import GroupProfile

# A call on symmetric memory passes the tuner by, so one round without an offer proves nothing.
ROUNDS_WITHOUT_OFFER = 4
NO_OFFER = (
    "NCCL does not consult the plugin: the communicator is non-blocking, "
    "or was made before dynamiccl was enabled"
)


class Offered(Sendable):
    collective: str
    size: int
    communicator: int
    costs: dict[str, float]
    """NCCL's own figure for each pair of algorithm and protocol."""


class NcclStatus(Sendable):
    obstacle: str | None
    offers: tuple[Offered, ...]
    """Those since the last report."""
    free_nbytes: int | None


class UseCommunicator(Sendable):
    """A request: force arms on this communicator, if still `tuning`."""

    tuning: bool
    communicator: int | None


class NcclBackend:
    def __init__(self, job: Job, obstacle: str | None) -> None:
        self._job = job
        self.obstacle = obstacle
        """Why this rank wants the group left on stock."""
        self.tuning = job.options.mode == "tune" and not obstacle
        """Once it is false, every later decision is stock."""
        self.setup: int | None = None
        """The communicator's id, or None if nothing is forced."""
        self.free_nbytes: int | None = None
        """The least free memory that this rank's GPU has been seen with."""
        self._seen: set[Key] = set()
        self._fresh: list[Offered] = []

    def record(self, offer: Offer) -> None:
        if (key := (offer.collective, size_class(offer.nbytes))) not in self._seen:
            self._seen.add(key)
            costs = {arm.name: seconds for arm, seconds in offer.predicted_seconds.items()}
            self._fresh.append(Offered(*key, offer.communicator, costs))

    def status(self) -> NcclStatus:
        offers = tuple(self._fresh.pop(0) for _ in range(len(self._fresh)))
        return NcclStatus(self.obstacle, offers, self.free_nbytes)

    def serve(self, member: Member, request: Sendable) -> None:
        assert isinstance(request, UseCommunicator)
        self.tuning, self.setup = self.tuning and request.tuning, request.communicator

    def interrupt(self) -> None:
        """No request waits."""

    def close(self) -> None:
        """It takes nothing."""

    def new_reviewer(self, coordinator: Coordinator, stored: GroupProfile | None) -> "NcclReviewer":
        return NcclReviewer(self._job, coordinator, stored)


class NcclReviewer:
    def __init__(self, job: Job, coordinator: Coordinator, stored: GroupProfile | None) -> None:
        self._job, self._coordinator = job, coordinator
        self.least_untimed_ratio = TUNING.gpu_untimed_ratio
        self._pinned = Arm.parse(job.options_for("nccl").arm or STOCK)
        self._wanted = UseCommunicator(job.options.mode == "tune", None)
        self._adopted: UseCommunicator | None = None
        self._stored = {(each.collective, each.size): each.best for each in stored.learned} if stored else {}
        self._costs: dict[Key, dict[str, float]] = {}
        self._has_room = False
        self._pending: dict[Key, dict[int, Offered]] = defaultdict(dict)
        self._heard: set[int] = set()
        self._rounds = 0

    def review(self, review: Review) -> Update:
        if not self._wanted.tuning:
            return Update()
        before = len(self._costs), self._has_room
        if reason := self._obstacle(review.statuses) or self._pool(review.statuses):
            self._wanted = UseCommunicator(False, None)
            return Update(obstacle=reason)
        self._has_room = min(status.free_nbytes or 0 for status in review.statuses) >= ROOM_NBYTES
        if not self._costs or (len(self._costs), self._has_room) == before:
            return Update()
        favourites = self._stored | {key: arm for key, arm in review.best.items() if arm != STOCK}
        return Update(candidates=NcclCandidates(dict(self._costs), favourites, self._has_room))

    def prepare(self, decision: Decision, source: CandidateSource | None) -> None:
        if self._adopted != self._wanted:
            self._adopted = self._wanted
            self._coordinator.ask_all(self._wanted)

    def _obstacle(self, statuses: list[NcclStatus]) -> str | None:
        self._rounds += 1
        self._heard |= {member for member, status in enumerate(statuses) if status.offers}
        for member, status in enumerate(statuses):
            silent = member not in self._heard and self._rounds >= ROUNDS_WITHOUT_OFFER
            if status.obstacle or silent:
                return f"on rank {self._coordinator.members.ranks[member]}, {status.obstacle or NO_OFFER}"
        return None

    def _pool(self, statuses: list[NcclStatus]) -> str | None:
        """Keeps the costs of what every rank has now been offered, or returns why nothing can be forced."""
        for member, status in enumerate(statuses):
            for offer in status.offers:
                self._pending[offer.collective, offer.size][member] = offer
        for key in [key for key, each in self._pending.items() if len(each) == len(statuses)]:
            offers = list(self._pending.pop(key).values())
            if self._wanted.communicator is None:
                self._wanted = UseCommunicator(True, offers[0].communicator)
            if {offer.communicator for offer in offers} != {self._wanted.communicator}:
                return "its calls use more than one communicator"
            costs = {
                pair: cost
                for pair, cost in offers[0].costs.items()
                if all(pair in each.costs for each in offers)
            }
            if self._pinned and (pinned := self._pinned.pair) not in costs:
                if any(pinned in offer.costs for offer in offers):
                    return f"NCCL offers {pinned} to only some ranks"
                self._job.warn(f"NCCL does not offer {pinned} for {key[0]}, which runs on stock")
            self._costs[key] = costs
        return None
