"""The arms worth trying, among those that NCCL offered to every rank."""

from dataclasses import replace

from dynamiccl.nccl.arms import OWN_CHANNELS, Arm
from dynamiccl.plans import STOCK
from dynamiccl.tuning.messages import Key, size_class

MOST_PAIRS = 4
# NCCL's model is what we hope to correct, so it rules out only what it thinks far worse.
HOPELESS_RATIO = 3.0
CHANNELS = (4, 8, 16)
# NCCL gives a smaller message only a few channels as it is.
CHANNELS_FROM_NBYTES = 256 << 10
# An algorithm connects on first use, outside torch's cache, and a tree takes an estimated 600 MiB at most.
ROOM_NBYTES = 2 << 30


class Menu:
    """It predicts nothing: NCCL's costs only rank the arms, and stock already runs the first."""

    def __init__(self) -> None:
        self.costs: dict[Key, dict[str, float]] = {}
        self.favourites: dict[Key, str] = {}
        """Arms that were found best before, which are kept however NCCL ranks them."""
        self.has_room = False
        """Every GPU has always had the memory to spare for an algorithm that stock does not use."""

    def arms(self, collective: str, nbytes: int) -> dict[str, float]:
        """A size that has no offer yet borrows that of the nearest."""
        size = size_class(nbytes)
        sizes = [each for kind, each in self.costs if kind == collective]
        costs = (
            self.costs[collective, min(sizes, key=lambda each: max(each / size, size / each))]
            if sizes
            else {}
        )
        if not costs:
            return {STOCK: 0.0}
        first, *others = sorted(costs, key=costs.__getitem__)
        others = [name for name in others if self.has_room or _algorithm(name) == _algorithm(first)]
        names = [name for name in others if costs[name] <= HOPELESS_RATIO * costs[first]][:MOST_PAIRS]
        if size >= CHANNELS_FROM_NBYTES and (arm := Arm.parse(first)) and arm.algorithm not in OWN_CHANNELS:
            names += [replace(arm, channels=count).name for count in CHANNELS]
        if pair_of(favourite := self.favourites.get((collective, size), STOCK)) in costs:
            names.append(favourite)
        return dict.fromkeys([STOCK, *names], 0.0)


def _algorithm(name: str) -> str:
    return name.partition("/")[0]


def pair_of(name: str) -> str:
    """The arm's algorithm and protocol, which is what NCCL offers or withholds."""
    return "/".join(name.strip().lower().split("/")[:2])
