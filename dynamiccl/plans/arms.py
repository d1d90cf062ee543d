"""The names of Gloo's arms: a family of plans, and how its chunks travel."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

from dynamiccl.errors import InputError
from dynamiccl.network.topology import Topology
from dynamiccl.plans.hierarchy import hierarchy, leaders
from dynamiccl.plans.plan import Trees
from dynamiccl.plans.ring import ring
from dynamiccl.plans.star import direct, star
from dynamiccl.plans.stock import STOCK
from dynamiccl.plans.tree import tree

CHUNK_NBYTES = {"16k": 16 << 10, "64k": 64 << 10, "256k": 256 << 10, "512k": 512 << 10, "1m": 1 << 20}
DEFAULT_CHUNK = "256k"
MOST_CONNECTIONS = 64


@dataclass(frozen=True)
class Family:
    trees: Callable[[str, Topology, int], Trees]
    local: bool = False
    """Meant for one host, where the cache matters and no link does."""


# Where two families give the same plan, the earlier one names it.
FAMILIES = {
    "shm": Family(direct, local=True),
    "direct": Family(direct),
    "star": Family(star),
    "hier": Family(hierarchy),
    "leaders": Family(leaders),
    "ring": Family(ring),
    "tree": Family(tree),
}
_NAME = re.compile(rf"({'|'.join(FAMILIES)})(?::({'|'.join(CHUNK_NBYTES)}|))?(?::x([1-9]\d?))?(:paced)?")


@dataclass(frozen=True)
class GlooArm:
    """A plan, named like 'hier', 'hier:64k' or 'hier:64k:x8:paced'."""

    backend: ClassVar = "gloo"

    family: str
    chunk: str = DEFAULT_CHUNK
    connections: int = 1
    paced: bool = False

    @property
    def name(self) -> str:
        chunk, connections = f":{self.chunk}" * (self.chunk != DEFAULT_CHUNK), f":x{self.connections}"
        return self.family + chunk + connections * (self.connections > 1) + ":paced" * self.paced

    @classmethod
    def parse(cls, name: str) -> Self:
        if not (match := _NAME.fullmatch(name)) or int(match[3] or 1) > MOST_CONNECTIONS:
            raise InputError(
                f"unknown arm {name!r}: expected {STOCK}, or one of {', '.join(FAMILIES)}, optionally "
                f"followed by :{', :'.join(CHUNK_NBYTES)}, then :x1 to :x{MOST_CONNECTIONS}, then :paced"
            )
        return cls(match[1], match[2] or DEFAULT_CHUNK, int(match[3] or 1), bool(match[4]))


def family_of(arm: str) -> str:
    """The model errs alike for the arms that differ only in their chunks."""
    if arm == STOCK:
        return STOCK
    parsed = GlooArm.parse(arm)
    return GlooArm(parsed.family, DEFAULT_CHUNK, parsed.connections, parsed.paced).name
