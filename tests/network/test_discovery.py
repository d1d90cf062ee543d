"""Discovery recovers a network from simulated flows."""

import random

import pytest

from dynamiccl.network.discovery import discover
from dynamiccl.network.topology import Topology
from dynamiccl.simulation.network import share_links


def network(rack_of_host, uplink_rates, slow_hosts=None):
    hosts = range(len(rack_of_host))
    rates = tuple((slow_hosts or {}).get(host, 500.0) for host in hosts)
    return Topology(tuple(hosts), tuple(rack_of_host), tuple(map(str, hosts)), rates, tuple(uplink_rates))


def survey(truth, seed=0, noise=0.08):
    rng, visited = random.Random(seed), set()

    def measure(pairs, precise):
        visited.update(map(frozenset, pairs))
        return [
            flow._replace(back=flow.back * rng.uniform(1 - noise, 1)) for flow in share_links(truth, pairs)
        ]

    return discover(truth.host_of_rank, truth.host_names, measure), visited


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
    assert found.uplink_rates[found.racks.index(slowest)] == pytest.approx(min(uplink_rates), rel=0.1)


@pytest.mark.parametrize("hosts", [2, 3, 8, 30])
def test_an_even_network_is_one_rack(hosts):
    found, _ = survey(network([0] * hosts, [500]), noise=0.25)
    assert found.racks == [list(range(hosts))]


@pytest.mark.parametrize(("rack_of_host", "uplink_rates"), [([0] * 5, [500]), ([0, 1] * 3, [30, 30])])
def test_a_slow_host_stays_in_its_rack(rack_of_host, uplink_rates):
    truth = network(rack_of_host, uplink_rates, slow_hosts={3: 120.0})
    found, _ = survey(truth)
    assert found.racks == truth.racks
    assert found.host_rates == pytest.approx(truth.host_rates, rel=0.1)


def test_a_large_cluster_is_mapped_from_few_of_its_pairs():
    truth = network(scattered(256, 16, 0), [100] * 16)
    found, visited = survey(truth)
    assert sorted(found.racks) == sorted(truth.racks)
    assert len(visited) < 0.15 * 256 * 255 / 2
