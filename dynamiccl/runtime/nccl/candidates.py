"""The arms worth trying, among those that NCCL offered to every rank."""

from dataclasses import dataclass, replace

from dynamiccl.constants import TUNING
from dynamiccl.debug import ignored
from dynamiccl.errors import InputError
from dynamiccl.nccl.arms import OWN_CHANNELS, Arm
from dynamiccl.plans import STOCK
from dynamiccl.plans.candidates import Candidate
from dynamiccl.tuning.intervals import Key, size_class

# An algorithm connects on first use, outside torch's cache, and a tree takes an estimated 600 MiB at most.
ROOM_NBYTES = 2 << 30


@dataclass(frozen=True)
class NcclCandidates:
    """It predicts nothing: NCCL's costs only rank the arms, and stock already runs the first."""

    costs: dict[Key, dict[str, float]]
    favourites: dict[Key, str]
    """Arms that were found best before, which are kept however NCCL ranks them."""
    has_room: bool
    """Every GPU has always had the memory to spare for an algorithm that stock does not use."""

    def candidates(self, collective: str, nbytes: int) -> dict[str, Candidate]:
        """A size that has no offer yet borrows that of the nearest."""
        size = size_class(nbytes)
        sizes = [each for kind, each in self.costs if kind == collective]
        nearest = min(sizes, key=lambda each: max(each / size, size / each), default=0)
        if not (costs := self.costs.get((collective, nearest))):
            return {STOCK: Candidate()}
        first, *others = filter(None, map(Arm.parse, sorted(costs, key=costs.__getitem__)))
        others = [arm for arm in others if self.has_room or arm.algorithm == first.algorithm]
        arms = [arm for arm in others if costs[arm.pair] <= TUNING.nccl_candidate_ratio * costs[first.pair]]
        del arms[TUNING.most_nccl_pairs :]
        if size >= TUNING.nccl_channels_from_nbytes and first.algorithm not in OWN_CHANNELS:
            arms += [replace(first, channels=count) for count in TUNING.nccl_channels]
        with ignored(InputError):  # a profile may name anything
            favourite = Arm.parse(self.favourites.get((collective, size), STOCK))
            arms += [favourite] if favourite and favourite.pair in costs else []
        return dict.fromkeys([STOCK, *(arm.name for arm in arms)], Candidate())
