"""The arms on offer for a topology: their names, their plans and their predicted times."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self
from zlib import crc32

import numpy as np

from dynamiccl.errors import InputError
from dynamiccl.network.topology import Topology
from dynamiccl.plans.candidates import Candidate
from dynamiccl.plans.cost import GLOO, OURS, Load
from dynamiccl.plans.hierarchy import hierarchy, leaders
from dynamiccl.plans.plan import Plan, Trees
from dynamiccl.plans.ring import ring
from dynamiccl.plans.star import direct, star
from dynamiccl.plans.stock import STOCK, stock_plans
from dynamiccl.plans.tree import tree

CHUNK_NBYTES = {"64k": 64 << 10, "256k": 256 << 10, "512k": 512 << 10, "1m": 1 << 20}
DEFAULT_CHUNK = "256k"
QUEUE_SECONDS = 4e-3
LEAST_LEAD_NBYTES, MOST_LEAD_NBYTES = 256 << 10, 64 << 20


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


@dataclass(frozen=True)
class GlooArm:
    """A plan, named like 'hier' or 'hier:64k'."""

    backend: ClassVar = "gloo"

    family: str
    chunk: str = DEFAULT_CHUNK

    @property
    def name(self) -> str:
        return self.family if self.chunk == DEFAULT_CHUNK else f"{self.family}:{self.chunk}"

    @classmethod
    def parse(cls, name: str) -> Self:
        family, _, chunk = name.partition(":")
        if family not in FAMILIES or (chunk or DEFAULT_CHUNK) not in CHUNK_NBYTES:
            raise InputError(
                f"unknown arm {name!r}: expected {STOCK}, or one of {', '.join(FAMILIES)}, "
                f"optionally followed by :{', :'.join(CHUNK_NBYTES)}"
            )
        return cls(family, chunk or DEFAULT_CHUNK)


def family_of(arm: str) -> str:
    return STOCK if arm == STOCK else GlooArm.parse(arm).family


class Planner:
    """Plans for one topology. The same topology gives the same plans on every rank."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        rates = topology.host_rates + (topology.uplink_rates if len(topology.uplink_rates) > 1 else ())
        in_flight = min(rates) * (QUEUE_SECONDS + 4 * topology.cross_latency)
        self._lead_nbytes = int(min(max(LEAST_LEAD_NBYTES, in_flight), MOST_LEAD_NBYTES))
        self._trees: dict[tuple[str, str, int], Trees] = {}
        self._loads: dict[tuple, list[tuple[Plan, Load]]] = {}

    def plan(self, arm: str, collective: str, root: int = 0) -> Plan:
        parsed = GlooArm.parse(arm)
        name, chunk_nbytes = parsed.family, CHUNK_NBYTES[parsed.chunk]
        key = name, collective, root
        if key not in self._trees:
            self._trees[key] = FAMILIES[name].trees(collective, self.topology, root)
        return Plan(
            collective, self._trees[key], chunk_nbytes, 0 if FAMILIES[name].local else self._lead_nbytes
        )

    def seconds(self, arm: str, collective: str, nbytes: int, network: Topology | None = None) -> float:
        """The arm's predicted time. `network` prices it on another topology than it was planned for."""
        network = network or self.topology
        key = family_of(arm), collective, network.host_of_rank, network.rack_of_host
        if key not in self._loads:
            plans = stock_plans(collective, network.size) if arm == STOCK else [self.plan(arm, collective)]
            self._loads[key] = [(plan, Load(plan.collective, plan.trees, network)) for plan in plans]
        if arm == STOCK:
            return sum(load.seconds(plan, network, nbytes, GLOO) for plan, load in self._loads[key])
        return self._loads[key][0][1].seconds(self.plan(arm, collective), network, nbytes, OURS)

    def arms(self, collective: str, nbytes: int) -> dict[str, float]:
        """Stock and every distinct plan for this message, with the predicted seconds of each."""
        one_host = len(self.topology.host_names) == 1
        seen: list[Plan] = []
        arms = [STOCK]
        for name, family in FAMILIES.items():
            if family.local and not one_host:
                continue
            for arm in (GlooArm(name, chunk).name for chunk in dict.fromkeys([DEFAULT_CHUNK, *CHUNK_NBYTES])):
                plan = self.plan(arm, collective)
                if not any(_alike(plan, other, nbytes) for other in seen):
                    seen.append(plan)
                    arms.append(arm)
        return {arm: self.seconds(arm, collective, nbytes) for arm in arms}

    def candidates(self, collective: str, nbytes: int) -> dict[str, Candidate]:
        predicted = self.arms(collective, nbytes)
        plans = {
            family: self._digest(family, collective) for family in set(map(family_of, predicted)) - {STOCK}
        }
        return {
            arm: Candidate(seconds, family := family_of(arm), plans.get(family))
            for arm, seconds in predicted.items()
        }

    def _digest(self, family: str, collective: str) -> int:
        """Of the trees, and of their shares to a few percent, which is as well as a probe can tell them."""
        trees = self.plan(family, collective).trees
        shares = np.rint(16 * trees.shares / trees.shares.max())
        return crc32(shares.tobytes(), crc32(trees.parents.tobytes()))


def _alike(plan: Plan, other: Plan, nbytes: int) -> bool:
    mine, theirs = plan.trees, other.trees
    return (
        plan.chunks(nbytes) == other.chunks(nbytes)
        and np.array_equal(mine.parents, theirs.parents)
        and np.allclose(mine.shares / mine.shares.sum(), theirs.shares / theirs.shares.sum(), rtol=1e-3)
    )
