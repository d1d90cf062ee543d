"""Groups many hosts or racks by which of them are fast to each other, from few of their pairs."""

import random
from collections import defaultdict
from itertools import islice, pairwise
from statistics import median_low

from dynamiccl.network.flows import Flow, Measure, Pair, round_robin

OPENING_TESTS = 7
MOST_TESTS = 160
MOST_FLOWS = 4
CLEAR_GAP, LEAST_GAP = 3.0, 1.6
STRAY_GAP = 2.5
WIDE_SPREAD, NEAR_TOP = 1.8, 0.85


class Vote:
    """Each test pairs off as many as it can. That is quick, and it shows a shared uplink that is no slower
    than a host's link, which a pair alone would not. It groups racks as it does hosts.
    """

    def __init__(self, hosts: int, measure: Measure) -> None:
        self.hosts, self.measure = list(range(hosts)), measure
        self.flows: dict[Pair, Flow] = {}
        self.fastest = 0.0
        self.rng = random.Random(0)

    def groups(self) -> list[list[int]]:
        opening = list(islice(round_robin(self.rng.sample(self.hosts, len(self.hosts))), OPENING_TESTS))
        for pairs in opening:
            self._test(pairs)
        for pairs in opening:  # a rate that is low, but not very, may have been a busy CPU
            if any(1 / CLEAR_GAP < self.flows[pair].rate / self.fastest < 1 / LEAST_GAP for pair in pairs):
                self._test(pairs)
        racks, votes = self._cluster()
        for _ in range(MOST_TESTS):
            if not (pairs := self._untested(racks, votes)):
                break
            self._test(pairs)
            racks, votes = self._cluster()
        return self._with_strays_home(racks)

    def is_uneven(self, rack: list[int]) -> bool:
        members = set(rack)
        return bool(_threshold([flow.rate for pair, flow in self.flows.items() if members.issuperset(pair)]))

    def _test(self, pairs: list[Pair]) -> None:
        pairs = [(min(pair), max(pair)) for pair in pairs]
        for pair, flow in zip(pairs, self.measure(pairs), strict=True):
            self._keep(pair, flow)

    def _keep(self, pair: Pair, flow: Flow) -> None:
        old = self.flows.get(pair, flow)
        self.flows[pair] = Flow(max(flow.there, old.there), max(flow.back, old.back))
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


def _threshold(rates: list[float]) -> float:
    """The least rate that counts as within a rack: above the highest clear gap, or else the widest gap.

    Wide uplinks that many flows share give rates of every size, and then only those near the top count.
    """
    gaps = [(high / low, high) for high, low in pairwise(sorted(rates, reverse=True))]
    ratio, high = next((gap for gap in gaps if gap[0] >= CLEAR_GAP), max(gaps, default=(1.0, 0.0)))
    if ratio >= LEAST_GAP:
        return high
    return NEAR_TOP * max(rates) if rates and max(rates) >= WIDE_SPREAD * median_low(rates) else 0.0
