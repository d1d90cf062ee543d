"""The arms on offer for a topology: their plans, their connections and their predicted times."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from dynamiccl.network.topology import Topology
from dynamiccl.plans.arms import CHUNK_NBYTES, DEFAULT_CHUNK, FAMILIES, MOST_CONNECTIONS, GlooArm, family_of
from dynamiccl.plans.candidates import Candidate
from dynamiccl.plans.cost import GLOO, OURS, Load, host_latencies, link_rates
from dynamiccl.plans.plan import ROOTED, Plan, Trees
from dynamiccl.plans.stock import STOCK, stock_plans

QUEUE_SECONDS = 4e-3
LEAST_LEAD_NBYTES, MOST_LEAD_NBYTES = 256 << 10, 1 << 30
# A probe reads a link a little low, and a connection must be able to catch up.
PACING_GAIN = 1.05


class Planner:
    """Plans for one topology. The same topology gives the same plans on every rank."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        slowest = min(link.rate for link in topology.uplinks)
        self.in_flight_nbytes = slowest * 2 * topology.longest_latency
        """What the slowest link carries in the longest round trip."""
        lead_nbytes = slowest * QUEUE_SECONDS + 2 * self.in_flight_nbytes
        self._lead_nbytes = int(min(max(LEAST_LEAD_NBYTES, lead_nbytes), MOST_LEAD_NBYTES))
        self._trees: dict[tuple[str, str, int], Trees] = {}
        self._loads: dict[tuple, Load] = {}

    def plan(self, arm: str, collective: str, root: int = 0) -> Plan:
        parsed = GlooArm.parse(arm)
        family, key = FAMILIES[parsed.family], (parsed.family, collective, root)
        if key not in self._trees:
            self._trees[key] = family.trees(collective, self.topology, root)
        chunk_nbytes, lead_nbytes = CHUNK_NBYTES[parsed.chunk], 0 if family.local else self._lead_nbytes
        return Plan(collective, self._trees[key], chunk_nbytes, lead_nbytes, parsed.connections, parsed.paced)

    def connections(self, uses: Iterable[tuple[str, str]]) -> NDArray:
        """counts[rank, peer]: how many these arms need for these collectives, whatever the root."""
        counts, ranks = np.zeros((self.topology.size,) * 2, int), np.arange(self.topology.size)
        for arm, collective in uses:
            used = np.zeros(counts.shape, bool)
            # Any root's tree has the edges of rank 0's, or of one other's in the case of a ring.
            for root in (0, len(ranks) - 1) if collective in ROOTED else (0,):
                used[ranks, (plan := self.plan(arm, collective, root)).trees.parents] = True
            counts = np.maximum(
                counts, (used | used.T) * self.connections_between(plan, ranks[:, None], ranks)
            )
        np.fill_diagonal(counts, 0)
        return counts

    def connections_between(self, plan: Plan, rank: NDArray | int, peer: NDArray | int) -> NDArray:
        host_of = np.array(self.topology.host_of_rank)
        far = np.rint(plan.connections * self._distances[host_of[rank], host_of[peer]]).astype(int)
        return np.where(host_of[rank] == host_of[peer], 1, self.topology.interfaces * np.maximum(far, 1))

    def pacing_rates(self, plan: Plan, rank: int) -> dict[int, float]:
        """For each far peer that it sends to: the pair's share of its tightest link."""
        topology, rates = self.topology, {}
        if plan.paced:
            # Not the one that priced it, which has its root at rank 0.
            load, host_of = Load(plan.collective, plan.trees, topology), topology.host_of_rank
            seconds = load.total / link_rates(topology)
            for peer in np.flatnonzero(load.pairs[rank]).tolist():
                if self._distances[host_of[rank], host_of[peer]] >= 0.5:
                    ups, downs = topology.route(host_of[rank], host_of[peer])
                    tightest = max(*seconds[0, ups], *seconds[1, downs])
                    rates[peer] = float(PACING_GAIN * load.pairs[rank, peer] / tightest)
        return rates

    def seconds(self, arm: str, collective: str, nbytes: int, network: Topology | None = None) -> float:
        """The arm's predicted time. `network` prices it on another topology than it was planned for."""
        priced, software = network or self.topology, GLOO if arm == STOCK else OURS
        parts = self._parts(arm, collective, priced)
        seconds = sum(load.seconds(plan, priced, nbytes, software) for plan, load in parts)
        if network and parts[0][0].paced:  # it cannot go faster than it was planned to
            return max(seconds, self.wire_seconds(arm, collective, nbytes) / PACING_GAIN)
        return seconds

    def wire_seconds(self, arm: str, collective: str, nbytes: int, sure: bool = False) -> float:
        """What the arm's busiest link alone takes. See `Load.wire_seconds`."""
        parts = self._parts(arm, collective, self.topology)
        return sum(load.wire_seconds(self.topology, nbytes, sure) for _, load in parts)

    def arms(self, collective: str, nbytes: int) -> dict[str, float]:
        """Stock and every distinct plan for this message, with the predicted seconds of each."""
        seen: list[Plan] = []
        arms = []
        for name, family in FAMILIES.items():
            for chunk in (
                () if family.local and self.topology.hosts > 1 else {DEFAULT_CHUNK: 0} | CHUNK_NBYTES
            ):
                plan = self.plan(GlooArm(name, chunk).name, collective)
                if not any(_alike(plan, other, nbytes) for other in seen):
                    seen.append(plan)
                    arms.append(self._with_connections(GlooArm(name, chunk), collective, nbytes))
        best = min(arms, key=lambda arm: self.seconds(arm.name, collective, nbytes))
        if count := best.connections * best.paced:  # no model knows what a long link does with a burst
            counts = max(1, count // 2), min(2 * count, MOST_CONNECTIONS)
            arms += [replace(best, connections=each) for each in counts]
            arms += [replace(best, connections=each, paced=False) for each in (count, counts[0])]
        return {arm: self.seconds(arm, collective, nbytes) for arm in (STOCK, *(arm.name for arm in arms))}

    def candidates(self, collective: str, nbytes: int) -> dict[str, Candidate]:
        predicted = self.arms(collective, nbytes)
        plans = {
            family: self._digest(family, collective) for family in set(map(family_of, predicted)) - {STOCK}
        }
        candidates = {}
        for arm, seconds in predicted.items():
            wire, least = (self.wire_seconds(arm, collective, nbytes, sure) for sure in (False, True))
            candidates[arm] = Candidate(seconds, family := family_of(arm), plans.get(family), wire, least)
        return candidates

    @cached_property
    def _distances(self) -> NDArray:
        """Between hosts, as shares of the longest latency."""
        latencies = host_latencies(self.topology) + 1e-9 * (1 - np.eye(self.topology.hosts))
        return latencies / (latencies.max() or 1)

    def _parts(self, arm: str, collective: str, network: Topology) -> list[tuple[Plan, Load]]:
        plans = stock_plans(collective, network.size) if arm == STOCK else [self.plan(arm, collective)]
        layout = network.host_of_rank, network.parents, network.longest_latency
        parts = []
        for number, plan in enumerate(plans):
            if (key := (arm.partition(":")[0], collective, number, layout)) not in self._loads:
                self._loads[key] = Load(plan.collective, plan.trees, network)
            parts.append((plan, self._loads[key]))
        return parts

    def _with_connections(self, arm: GlooArm, collective: str, nbytes: int) -> GlooArm:
        """With the fewest whose windows hold what is in flight and in queues, and paced on a long link."""
        ((_, load),) = self._parts(arm.name, collective, self.topology)
        seconds = max(load.wire_seconds(self.topology, nbytes), 2 * load.latency, 1e-9)
        needed = load.in_flight * nbytes / self.topology.machine.window_nbytes / seconds / (1 - OURS.queued)
        count = min(1 << max(0, int(np.ceil(needed)) - 1).bit_length(), MOST_CONNECTIONS)
        return replace(arm, connections=count, paced=count > 1 or load.is_long)

    def _digest(self, family: str, collective: str) -> int:
        """Of the trees, and of their shares to a few percent, which is as well as a probe can tell them."""
        trees = self.plan(family, collective).trees
        shares = np.rint(16 * trees.shares / trees.shares.max())
        return crc32(shares.tobytes(), crc32(trees.parents.tobytes()))


def _alike(plan: Plan, other: Plan, nbytes: int) -> bool:
    mine, theirs = plan.trees, other.trees
    return plan.chunks(nbytes) == other.chunks(nbytes) and (
        np.array_equal(mine.parents[:1], theirs.parents[:1])  # which settles most
        and np.array_equal(mine.parents, theirs.parents)
        and np.allclose(mine.shares / mine.shares.sum(), theirs.shares / theirs.shares.sum(), rtol=1e-3)
    )
