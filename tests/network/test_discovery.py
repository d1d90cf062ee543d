"""Discovery recovers a network from simulated flows."""

import random
from itertools import permutations

import pytest

from benchmarks.networks import cuts, draw
from dynamiccl.network.discovery import discover
from dynamiccl.network.flows import Flow
from dynamiccl.network.scenario import load_scenario
from dynamiccl.network.topology import Topology
from dynamiccl.simulation.network import SimulatedMeter


def network(rack_of_host, uplink_rates, slow_hosts=None):
    hosts = range(len(rack_of_host))
    rates = tuple((slow_hosts or {}).get(host, 500.0) for host in hosts)
    return Topology.of_racks(
        tuple(hosts), tuple(rack_of_host), tuple(map(str, hosts)), rates, tuple(uplink_rates)
    )


class NoisyMeter(SimulatedMeter):
    """Noise lowers both ways, and nearby one of them by up to half, as queued acknowledgements do."""

    def __init__(self, truth, seed, noise):
        super().__init__(truth)
        self.rng, self.noise = random.Random(seed), noise

    def flows(self, pairs, one_way=False):
        draw = self.rng.uniform
        back = draw(0.5 if max(self.latencies(pairs)) < 1e-3 else 1 - self.noise, 1)
        (flows,) = super().flows(pairs, one_way)
        return [[Flow(flow.there * draw(1 - self.noise, 1), flow.back * back) for flow in flows]]


def survey(truth, seed=0, noise=0.08):
    found = discover(truth.host_of_rank, truth.host_names, meter := NoisyMeter(truth, seed, noise))
    return found, {frozenset(pair) for pairs in meter.tests for pair in pairs}


def rates(topology):
    return [link.rate for link in topology.uplinks]


def scattered(hosts, racks, seed):
    return random.Random(seed).sample([host % racks for host in range(hosts)], hosts)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("hosts", "uplink_rates"),
    [
        (4, [30, 30]),
        (5, [30, 30]),
        (4, [500, 500]),  # shows only when two pairs cross at once
        (6, [500, 500]),
        (6, [25, 120, 120]),
        (7, [30, 30, 30]),
        (16, [30] * 4),
        (32, [800, 800, 150, 800]),
        (40, [60] * 8),
    ],
)
def test_finds_the_racks(hosts, uplink_rates, seed):
    truth = network(scattered(hosts, len(uplink_rates), seed), uplink_rates)
    found, _ = survey(truth, seed)
    assert sorted(found.racks) == sorted(truth.racks)
    slowest = truth.racks[uplink_rates.index(min(uplink_rates))]
    assert rates(found)[hosts + found.racks.index(slowest)] == pytest.approx(min(uplink_rates), rel=0.1)


@pytest.mark.parametrize("hosts", [2, 3, 8, 30])
def test_an_even_network_is_one_rack(hosts):
    found, _ = survey(network([0] * hosts, [500]), noise=0.25)
    assert found.racks == [list(range(hosts))]


@pytest.mark.parametrize(("rack_of_host", "uplink_rates"), [([0] * 5, [500]), ([0, 1] * 3, [30, 30])])
def test_a_slow_host_stays_in_its_rack(rack_of_host, uplink_rates):
    truth = network(rack_of_host, uplink_rates, slow_hosts={3: 120.0})
    found, _ = survey(truth)
    assert found.racks == truth.racks
    assert rates(found) == pytest.approx(rates(truth), rel=0.1)


def test_a_large_cluster_is_mapped_from_few_of_its_pairs():
    truth = network(scattered(256, 16, 0), [100] * 16)
    found, visited = survey(truth)
    assert sorted(found.racks) == sorted(truth.racks)
    assert len(visited) < 0.15 * 256 * 255 / 2


@pytest.mark.parametrize("seed", range(60))
def test_finds_any_tree_with_its_slowest_path_and_its_latencies(seed):
    truth = load_scenario(draw(seed)[1]).topology()
    found, pairs = survey(truth, seed)[0], list(permutations(range(truth.hosts), 2))
    assert cuts(found) == cuts(truth)
    slowest = [min(each.path_rate(*pair) for pair in pairs) for each in (found, truth)]
    assert slowest[0] == pytest.approx(slowest[1], rel=0.1)
    latencies = [[each.path_latency(*pair) for pair in pairs] for each in (found, truth)]
    assert latencies[0] == pytest.approx(latencies[1], rel=0.1, abs=1e-4)


def test_sites_are_told_by_latency_alone_and_their_link_is_tested_once():
    truth = Topology.of_racks(range(6), [0, 1] * 3, "abcdef", [500] * 6, [5000] * 2, cross_latency=0.05)
    found = discover(truth.host_of_rank, truth.host_names, meter := SimulatedMeter(truth))
    assert found.racks == truth.racks
    assert sum(max(meter.latencies(pairs)) > 0.01 for pairs in meter.tests) == 1


def test_a_large_cluster_has_its_zones_found_too():
    tier = {"switches": 3, "placement": "interleaved", "uplink_rate": "100 Mbit/s"}
    layout = {"hosts": 60, "racks": 15, "placement": scattered(60, 15, 0), "tier": [tier]}
    truth = load_scenario(
        {"network": layout | {"host_rate": "10 Gbit/s", "uplink_rate": "1 Gbit/s"}}
    ).topology()
    assert cuts(survey(truth)[0]) == cuts(truth)


def test_a_host_whose_core_was_the_limit_is_not_taken_for_a_slow_link():
    class Busy(SimulatedMeter):
        def flows(self, pairs, one_way=False):
            flows = zip(pairs, super().flows(pairs, one_way)[0], strict=True)
            return [[Flow(100, flow.back / 5, True) if 2 in pair else flow for pair, flow in flows]]

    truth = network([0] * 5, [500])
    found = discover(truth.host_of_rank, truth.host_names, Busy(truth))
    assert [(link.rate, link.at_least) for link in found.uplinks] == [(500, host == 2) for host in range(5)]


@pytest.mark.parametrize("seed", range(60))
def test_a_quick_probe_stops_after_three_tests_only_on_an_even_network(seed):
    truth = load_scenario(draw(seed)[1]).topology()
    found = discover(
        truth.host_of_rank, truth.host_names, meter := NoisyMeter(truth, seed, 0.08), thorough=False
    )
    assert cuts(found) == cuts(truth)
    if truth.root == truth.hosts > 2 and truth.longest_latency < 1e-3:
        assert (len(meter.tests) <= 3) == (len(set(rates(truth))) == 1)
        assert min(rates(found)) == pytest.approx(min(rates(truth)), rel=0.1)


@pytest.mark.parametrize(("ring_rate", "tests"), [(0, 3), (300, 3), (450, 1), (900, 1)])
def test_the_jobs_own_ring_stands_in_for_tests(ring_rate, tests):
    meter = SimulatedMeter(truth := network([0] * 5, [500]))
    found = discover(truth.host_of_rank, truth.host_names, meter, thorough=False, ring_rate=ring_rate)
    assert len(meter.tests) == tests
    assert [link.rate for link in found.uplinks] == pytest.approx([500] * 5)
