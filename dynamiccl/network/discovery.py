"""Works out racks and link rates by measuring flows between hosts, without visiting every pair."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from statistics import median, median_high, median_low
from typing import NamedTuple

from dynamiccl.network.topology import Topology

Pair = tuple[int, int]


class Flow(NamedTuple):
    """Bytes per second each way between a pair of hosts, while both ways were busy."""

    there: float
    back: float
    latency: float

    @property
    def rate(self) -> float:
        return min(self.there, self.back)


Measure = Callable[[list[Pair], bool], list[Flow]]
"""Runs a flow between each pair of hosts, all at once. The flag asks for precision more than speed."""

OPENING_TESTS = 7
MOST_TESTS = 160
MOST_FLOWS = 4
UPLINK_ATTEMPTS = 3
CLEAR_GAP, LEAST_GAP, SLIGHT_GAP = 3.0, 1.6, 1.08
STRAY_GAP = 2.5
WIDE_SPREAD, NEAR_TOP = 1.8, 0.85


def expected_tests(hosts: int) -> int:
    return 0 if hosts < 2 else min(hosts, OPENING_TESTS + hosts // 8)


def discover(host_of_rank: Sequence[int], host_names: Sequence[str], measure: Measure) -> Topology:
    hosts = len(host_names)
    if hosts == 1:
        # No link is in use, so any rate will do.
        return Topology(tuple(host_of_rank), (0,), tuple(host_names), (1e12,), (1e12,), 0.0, 0.0)
    survey = _Survey(list(range(hosts)), measure)
    racks = sorted(sorted(rack) for rack in survey.find_racks())
    rack_of = {host: number for number, rack in enumerate(racks) for host in rack}
    inside = {pair: flow for pair, flow in survey.flows.items() if rack_of[pair[0]] == rack_of[pair[1]]}
    across = [flow for pair, flow in survey.flows.items() if pair not in inside]
    sent, received = [0.0] * hosts, [0.0] * hosts
    for (a, b), flow in inside.items():
        for source, sink, rate in (a, b, flow.there), (b, a, flow.back):
            sent[source], received[sink] = max(sent[source], rate), max(received[sink], rate)
    host_rates = list(map(min, sent, received))
    uplink_rates = survey.uplink_rates(racks) if len(racks) > 1 else [survey.fastest]
    # A host alone in its rack has one link as far as flows can tell, and the uplink stands for it.
    rates = tuple(host_rates[host] or max(survey.fastest, *uplink_rates) for host in range(hosts))
    latency = median(flow.latency for flow in inside.values() or across)
    return Topology(
        tuple(host_of_rank),
        tuple(rack_of[host] for host in range(hosts)),
        tuple(host_names),
        rates,
        tuple(uplink_rates),
        latency,
        median(flow.latency for flow in across) if across else latency,
    )


class _Survey:
    """Each test pairs off as many hosts as it can. That is quick, and it shows a shared uplink that is
    no slower than a host's link, which a pair alone would not."""

    def __init__(self, hosts: list[int], measure: Measure) -> None:
        self.hosts, self.measure = hosts, measure
        self.flows: dict[Pair, Flow] = {}
        self.fastest = 0.0
        self.rng = random.Random(0)

    def find_racks(self) -> list[list[int]]:
        order = self.rng.sample(self.hosts, len(self.hosts))
        opening = [pairs for pairs, _ in zip(_round_robin(order), range(OPENING_TESTS), strict=False)]
        for pairs in opening:
            self._test(pairs)
        for pairs in opening:  # a rate that is low, but not very, may have been a busy CPU
            if any(
                1 / CLEAR_GAP < self.flows[_ordered(pair)].rate / self.fastest < 1 / LEAST_GAP
                for pair in pairs
            ):
                self._test(pairs)
        racks, votes = self._cluster()
        for _ in range(MOST_TESTS):
            if not (pairs := self._untested(racks, votes)):
                break
            self._test(pairs)
            racks, votes = self._cluster()
        if len(racks) > 1:
            racks = {part[0]: part for rack in racks.values() for part in self._parts(rack)}
        return self._with_strays_home(racks)

    def _parts(self, rack: list[int]) -> list[list[int]]:
        """Beside one very slow uplink, several racks look like one. A survey of them alone tells."""
        members = set(rack)
        if not _threshold([flow.rate for pair, flow in self.flows.items() if members.issuperset(pair)]):
            return [rack]
        survey = _Survey(rack, self.measure)
        parts = survey.find_racks()
        for pair, flow in survey.flows.items():
            self._keep(pair, flow)
        return parts

    def uplink_rates(self, racks: list[list[int]]) -> list[float]:
        rates = [0.0] * len(racks)
        doubtful = list(range(len(racks) if len(racks) > 2 else 1))
        for _ in range(UPLINK_ATTEMPTS):
            for centres in _apart(doubtful, len(racks)):
                rates = list(map(max, rates, self._carried(racks, centres)))
            # Noise only lowers a rate, and one that is a little low would unbalance the plans.
            usual = median_high(rates)
            doubtful = [
                rack for rack, rate in enumerate(rates) if usual / LEAST_GAP < rate < usual / SLIGHT_GAP
            ]
        return rates

    def _carried(self, racks: list[list[int]], centres: list[int]) -> list[float]:
        """Each centre talks to both its neighbours at once, so that its own uplink is what limits it."""
        ends = []
        for centre in centres:
            for number, other in enumerate(sorted({(centre + 1) % len(racks), (centre - 1) % len(racks)})):
                for flow in range(min(len(racks[centre]), len(racks[other]), MOST_FLOWS)):
                    ends.append(
                        (
                            centre,
                            other,
                            (racks[centre][(number + flow) % len(racks[centre])], racks[other][flow]),
                        )
                    )
        sent, received = [0.0] * len(racks), [0.0] * len(racks)
        for (centre, other, _), (there, back, _) in zip(
            ends, self.measure([end[2] for end in ends], True), strict=True
        ):
            for rack, out, home in (centre, there, back), (other, back, there):
                sent[rack] += out
                received[rack] += home
        return list(map(min, sent, received))

    def _test(self, pairs: list[Pair]) -> None:
        pairs = list(map(_ordered, pairs))
        for pair, flow in zip(pairs, self.measure(pairs, False), strict=True):
            self._keep(pair, flow)

    def _keep(self, pair: Pair, flow: Flow) -> None:
        self.flows[pair] = Flow(*map(max, flow, self.flows.get(pair, flow)))
        self.fastest = max(self.fastest, flow.rate)

    def _cluster(self) -> tuple[dict[int, list[int]], dict[int, dict[int, int]]]:
        """Racks, and between each two that were tested, the fast flows less the slow ones."""
        threshold = _threshold([flow.rate for flow in self.flows.values()])
        votes: dict[int, dict[int, int]] = {host: {} for host in self.hosts}
        slow: dict[int, set[int]] = defaultdict(set)
        fast = []
        for (a, b), flow in self.flows.items():
            votes[a][b] = votes[b][a] = 1 if flow.rate >= threshold else -1
            if flow.rate >= threshold:
                fast.append((a, b))
            else:
                slow[a].add(b)
                slow[b].add(a)
        racks = {host: [host] for host in self.hosts}
        rack_of = {host: host for host in self.hosts}
        # Hosts that are slow to the same others go first: a lone flow over an uplink can be fast too.
        for pair in sorted(fast, key=lambda pair: -len(slow[pair[0]] & slow[pair[1]])):
            small, large = sorted((rack_of[host] for host in pair), key=lambda rack: len(racks[rack]))
            if small == large or votes[small][large] <= 0:
                continue
            for other, count in votes.pop(small).items():
                del votes[other][small]
                if other != large:
                    votes[large][other] = votes[other][large] = votes[large].get(other, 0) + count
            for host in racks[small]:
                rack_of[host] = large
            racks[large] += racks.pop(small)
        return racks, votes

    def _untested(self, racks: dict[int, list[int]], votes: dict[int, dict[int, int]]) -> list[Pair]:
        """Flows between racks that might yet be one, each rack in at most one such test."""
        pairs: list[Pair] = []
        waiting = sorted(racks, key=lambda rack: len(racks[rack]))
        while waiting:
            rack = waiting.pop()
            other = next((other for other in waiting if other not in votes[rack]), None)
            if other is not None:
                waiting.remove(other)
                flows = min(len(racks[other]), MOST_FLOWS)
                pairs += zip(self.rng.sample(racks[rack], flows), racks[other], strict=False)
        return pairs

    def _with_strays_home(self, racks: dict[int, list[int]]) -> list[list[int]]:
        """A slow host looks like a rack of its own. It joins the rack to which it is clearly fastest."""
        rack_of = {host: rack for rack, members in racks.items() for host in members}
        flows_of: dict[int, list[tuple[float, int]]] = defaultdict(list)
        for (a, b), flow in self.flows.items():
            flows_of[a].append((flow.rate, b))
            flows_of[b].append((flow.rate, a))
        for host in self.hosts:
            if len(racks[rack_of[host]]) > 1:
                continue
            rate, nearest = max(flows_of[host])
            home = rack_of[nearest]
            elsewhere = max((rate for rate, other in flows_of[host] if rack_of[other] != home), default=0.0)
            if rate >= STRAY_GAP * elsewhere:
                racks[home] += racks.pop(rack_of[host])
                rack_of[host] = home
        return list(racks.values())


def _apart(racks: list[int], count: int) -> list[list[int]]:
    """Batches of these racks, in each of which no two share a neighbour."""
    batches: list[list[int]] = []
    for rack in racks:
        fits = (batch for batch in batches if rack - batch[-1] >= 3 and batch[0] + count - rack >= 3)
        if batch := next(fits, None):
            batch.append(rack)
        else:
            batches.append([rack])
    return batches


def _threshold(rates: list[float]) -> float:
    """The least rate that counts as within a rack: above the highest clear gap, or else the widest gap.

    Wide uplinks that many flows share give rates of every size, and then only those near the top count.
    """
    gaps = [(high / low, high) for high, low in pairwise(sorted(rates, reverse=True))]
    ratio, high = next((gap for gap in gaps if gap[0] >= CLEAR_GAP), max(gaps, default=(1.0, 0.0)))
    if ratio >= LEAST_GAP:
        return high
    return NEAR_TOP * max(rates) if rates and max(rates) >= WIDE_SPREAD * median_low(rates) else 0.0


def _round_robin(hosts: list[int]) -> Iterator[list[Pair]]:
    """Every pair once, in tests where no host is used twice."""
    seats: list[int | None] = [*hosts, None] if len(hosts) % 2 else [*hosts]
    for _ in range(len(seats) - 1):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        yield [(a, b) for a, b in facing if a is not None and b is not None]
        seats.insert(1, seats.pop())


def _ordered(pair: Pair) -> Pair:
    return min(pair), max(pair)
