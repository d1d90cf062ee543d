"""Works out the tree of links by measuring between hosts, without visiting every pair.

Latency is cheap to measure and exact, so it goes first, and splits the hosts into sites. Within a site,
bandwidth tests find the links that are shared. Last, all that was measured gives each link its figures.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np

from dynamiccl.constants import TUNING
from dynamiccl.network import cuts
from dynamiccl.network.flows import Flow, Measure, Meter, Pair, Readings, Test
from dynamiccl.network.topology import Topology, Uplink
from dynamiccl.network.voting import Vote

MOST_FLOWS = 4
"""Between two racks or sites in one test."""
MOST_NEIGHBOURS = 8
"""With how many others a site is measured at a time."""
# Sites are this many times farther apart than the hosts in them. Below the floor, latency is the hosts' own.
SITE_RATIO, LATENCY_FLOOR = 2.5, 100e-6
LATENCY_SWEEPS = 30
UNEVEN_RATIO = 1.4

Hosts = list[int]


def bandwidth_test_seconds(round_trip_seconds: float) -> float:
    """With the round trips that it takes to ask for a bandwidth test, to connect, and to drain."""
    return max(TUNING.test_seconds, (TUNING.test_round_trips + 4) * round_trip_seconds)


def expected_seconds(hosts: int, round_trip_seconds: float = 0.0) -> float:
    """Of a probe. Long links are tested once, and linking across them takes about as long again."""
    tests = min(hosts - 1 + hosts % 2, cuts.MOST_ENDS + hosts // 8) * (hosts > 1)
    far_seconds = bandwidth_test_seconds(round_trip_seconds) - TUNING.test_seconds
    return TUNING.connect_seconds + tests * TUNING.test_seconds + 2 * far_seconds


def discover(
    host_of_rank: Sequence[int],
    host_names: Sequence[str],
    meter: Meter,
    thorough: bool = True,
    ring_rate: float = 0.0,
) -> Topology:
    """Unless it is `thorough`, it stops early where a ring in the hosts' order is at its best.

    `ring_rate` is what the job's own ring is known to have carried from each host to the next.
    """
    hosts, survey = len(host_names), _Survey(meter)
    is_even = hosts > 1 and not thorough and survey.is_even(list(range(hosts)), ring_rate)
    parents = _parents(hosts, [] if is_even else survey.switches(list(range(hosts))))
    # With one host no link is in use, so any rate will do.
    links = tuple(Uplink(parent, 1e12, 1e12) for parent in parents)
    topology = Topology(tuple(host_of_rank), tuple(host_names), links)
    if hosts == 1:
        return topology
    topology = _with_latencies(topology, survey.latencies)
    if is_even:
        return _with_rates(topology, survey.tests, telling=slice(0))
    if topology.longest_latency >= SITE_RATIO * LATENCY_FLOOR:
        return _with_rates(topology, survey.tests, telling=slice(None))
    one_way = slice(len(survey.tests), None)
    survey.each_way([topology.hosts_under[node] for node in topology.children[-1]])
    return _with_rates(topology, survey.tests, telling=one_way)


class _Survey:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.tests: list[Test] = []
        self.latencies: dict[Pair, float] = {}

    def switches(self, hosts: Hosts) -> list[Hosts]:
        """The hosts under each switch among these, but their top one."""
        sites = self._sites(hosts)
        if len(sites) == 1:
            return self._shared([[host] for host in hosts])
        found = [switch for site in sites if site[1:] for switch in (site, *self.switches(site))]
        # A test of a long link takes many round trips, so one fills every site's uplink.
        apart = combinations(range(len(sites)), 2)
        self._between(sites)(
            [(a, b) for a, b in apart if min(b - a, len(sites) + a - b) <= MOST_NEIGHBOURS / 2]
        )
        return found

    def is_even(self, hosts: Hosts, ring_rate: float) -> bool:
        """Whether each host sends to the next as fast as the first can send at all."""
        self._sites(hosts)
        if max(self.latencies.values()) >= SITE_RATIO * LATENCY_FLOOR:
            return False
        ring, rates = list(zip(hosts, [*hosts[1:], hosts[0]], strict=True)), list[float]()
        to_all = [(hosts[0], other) for other in hosts[1 : 1 + cuts.MOST_ENDS]]
        measure = self._between([[host] for host in hosts], one_way=True)
        for pairs in filter(None, [to_all, ring[1::2], ring[:-1:2] * (len(hosts) > 2)]):
            flows = [flow.there for flow in measure(pairs)]
            rates += [sum(flows)] if pairs is to_all else flows
            if max(rates) > cuts.FULL_RATIO * min(rates):
                return False
            if len(hosts) > 2 and max(rates) <= cuts.FULL_RATIO * ring_rate:  # the job has tested the rest
                self.tests.append((ring, [Flow(min(ring_rate, *rates), 0.0, core_limited=True)] * len(ring)))
                break
        return True

    def each_way(self, parts: list[Hosts]) -> None:
        """In a test of both ways at once, one direction holds back the other."""
        pairs = [(a, a + 1) for a in range(0, len(parts) - 1, 2)]
        for directed in pairs, [(b, a) for a, b in pairs]:
            self._between(parts, one_way=True)(directed)

    def _sites(self, hosts: Hosts) -> list[Hosts]:
        """Splits at the highest wide gap in latency, once any two parts are known to be that far apart."""
        members = set(hosts)
        while True:
            known = {pair: each for pair, each in self.latencies.items() if members.issuperset(pair)}
            ordered = sorted({max(each, LATENCY_FLOOR) for each in known.values()}, reverse=True)
            far = next((high for high, low in pairwise(ordered) if high >= SITE_RATIO * low), np.inf)
            site_of = {host: [host] for host in hosts}
            for (a, b), latency in known.items():
                if latency < far and site_of[a] is not site_of[b]:
                    small, large = sorted((site_of[a], site_of[b]), key=len)
                    large += small
                    site_of |= dict.fromkeys(small, large)
            firsts = sorted({site[0] for site in site_of.values()})
            seen = {frozenset(site_of[end][0] for end in pair) for pair in known}
            pairs: list[Pair] = []
            for gap in range(1, len(firsts)):
                pairs += [
                    pair for pair in zip(firsts, firsts[gap:], strict=False) if frozenset(pair) not in seen
                ]
                if len(pairs) >= len(firsts) * MOST_NEIGHBOURS / 2:
                    break
            if not pairs:
                return [sorted(site_of[host]) for host in firsts]
            self.latencies |= zip(pairs, self._meter.latencies(pairs), strict=True)

    def _shared(self, parts: list[Hosts]) -> list[Hosts]:
        """Which of these hosts or racks are behind one link."""

        def hosts_of(numbers: cuts.Side | list[int]) -> Hosts:
            return [host for number in numbers for host in parts[number]]

        if len(parts) <= cuts.MOST_ENDS:
            return (
                list(map(hosts_of, cuts.find_switches(len(parts), self._between(parts)))) if parts[1:] else []
            )
        groups = (vote := Vote(len(parts), self._between(parts))).groups()
        if len(groups) in (1, len(parts)):
            return []
        found = [hosts_of(group) for group in groups if group[1:]]
        # Beside one very slow uplink, several racks look like one. A survey of them alone tells.
        for group in filter(vote.is_uneven, groups):
            found += self._shared([parts[number] for number in group])
        return found + self._shared(list(map(hosts_of, groups)))

    def _between(self, parts: list[Hosts], one_way: bool = False) -> Measure:
        """Several hosts of each part send at once, since its uplink may be faster than one host's link."""

        def measure(pairs: list[Pair]) -> list[Flow]:
            bundles = [
                [
                    (parts[a][(b + flow) % len(parts[a])], parts[b][(a + flow) % len(parts[b])])
                    for flow in range(min(max(len(parts[a]), len(parts[b])), MOST_FLOWS))
                ]
                for a, b in pairs
            ]
            ends = [pair for bundle in bundles for pair in bundle]
            samples = self._meter.flows(ends, one_way)
            self.tests += [(ends, sample) for sample in samples]
            flows = iter(max(samples, key=lambda sample: sum(flow.rate for flow in sample)))
            sums = [map(sum, zip(*(next(flows) for _ in bundle), strict=True)) for bundle in bundles]
            return [Flow(there, back, bool(limited)) for there, back, limited in sums]

        return measure


def _parents(hosts: int, switches: list[Hosts]) -> list[int]:
    """Of each node, given the hosts under each switch. Racks are numbered first, in their hosts' order."""
    heights, by_height = [0] * hosts, []
    for under in sorted(map(sorted, switches), key=len):
        by_height.append((height := 1 + max(heights[host] for host in under), under))
        for host in under:
            heights[host] = height
    tops, parents = list(range(hosts)), {}
    for node, (_, under) in enumerate([*sorted(by_height), (0, tops.copy())], hosts):
        for host in under:
            parents[tops[host]], tops[host] = node, node
    return [parent for _, parent in sorted(parents.items())]


def _with_rates(topology: Topology, tests: list[Test], telling: slice) -> Topology:
    """A link's rate is the most that it carried. Only the `telling` tests can set its two ways apart."""
    readings, links = Readings(tests), list(topology.uplinks)
    for level in map(np.array, topology.levels):
        loads, proven = readings.loads(level), readings.loads(level, ~readings.limited).max(axis=(0, 2))
        for node in np.unique(level).tolist():
            (up, down), ways = (
                loads[:, node].max(axis=1).tolist(),
                loads[:, node, telling].max(axis=1, initial=0),
            )
            if links[node].parent != topology.root or ways.max() <= UNEVEN_RATIO * ways.min():
                up = down = max(up, down)
            at_least = bool(proven[node] * cuts.FULL_RATIO < max(up, down))
            links[node] = replace(links[node], up=up, down=down, at_least=at_least)
    # What a busy core made of a link says nothing against it.
    fastest = max(link.rate for link in links[: topology.hosts])
    for host, link in enumerate(links[: topology.hosts]):
        if link.at_least:
            links[host] = replace(link, up=max(link.up, fastest), down=max(link.down, fastest))
    return replace(topology, uplinks=tuple(links))


def _with_latencies(topology: Topology, latencies: dict[Pair, float]) -> Topology:
    """From the hosts up, each path's latency that is not yet accounted for is shared by its two top links."""
    found, by_switch = np.zeros(topology.root), dict[int, list]()
    for pair, latency in latencies.items():
        ups, downs = topology.route(*pair)
        by_switch.setdefault(topology.uplinks[ups[0]].parent, []).append((ups, downs, latency))
    for _, paths in sorted(by_switch.items()):
        ends = np.array([(ups[0], downs[0]) for ups, downs, _ in paths])
        left = np.array([latency - found[[*ups[1:], *downs[1:]]].sum() for ups, downs, latency in paths])
        uses = np.maximum(1, np.bincount(ends.ravel(), minlength=len(found)))
        for _ in range(LATENCY_SWEEPS):
            errors = np.repeat(left - found[ends].sum(axis=1), 2)
            found = np.maximum(0, found + np.bincount(ends.ravel(), errors, len(found)) / uses / 2)
    links = zip(topology.uplinks, found.tolist(), strict=True)
    return replace(topology, uplinks=tuple(replace(link, latency=latency) for link, latency in links))
