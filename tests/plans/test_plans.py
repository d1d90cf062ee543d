"""Every plan, run rank by rank over links that hold nothing, gives what arithmetic gives."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dynamiccl.errors import InputError
from dynamiccl.network.scenario import load_scenario
from dynamiccl.network.topology import Topology, Uplink
from dynamiccl.plans import COLLECTIVES, FAMILIES, STOCK, GlooArm, Planner, wire_limit_seconds
from dynamiccl.plans.plan import SHARDED
from dynamiccl.plans.program import compile_program

SEEDED = settings(max_examples=30, derandomize=True, deadline=None, database=None)
RATES = st.sampled_from([1e7, 3e7, 3.2e7, 5e8])
LATENCIES = st.sampled_from([0.0, 1e-5, 0.02])


def racked(rack_of_host, uplink_rates=None, host_rates=None, **latencies):
    hosts, racks = len(rack_of_host), max(rack_of_host) + 1
    return Topology.of_racks(
        tuple(range(hosts)),
        tuple(rack_of_host),
        tuple(f"host{n}" for n in range(hosts)),
        tuple(host_rates or [5e8] * hosts),
        tuple(uplink_rates or [3e7] * racks),
        **latencies,
    )


@st.composite
def topologies(draw):
    def labels(count):
        drawn = draw(st.lists(st.integers(0, count - 1), min_size=count, max_size=count))
        return tuple(np.unique(drawn, return_inverse=True)[1].tolist())

    host_of_rank = labels(draw(st.integers(1, 16)))
    hosts, links = max(host_of_rank) + 1, []
    loose, nodes = list(range(hosts)), hosts
    while True:  # each new switch takes some of the nodes that have no parent yet
        taken = (
            draw(st.lists(st.sampled_from(loose), min_size=1, unique=True)) if nodes < 2 * hosts else loose
        )
        links += [(node, Uplink(nodes, draw(RATES), draw(RATES), draw(LATENCIES))) for node in taken]
        loose, nodes = [node for node in loose if node not in taken] + [nodes], nodes + 1
        if len(loose) == 1:
            names = tuple(f"host{n}" for n in range(hosts))
            return Topology(host_of_rank, names, tuple(dict(sorted(links)).values()), draw(st.integers(1, 2)))


def run(plan, inputs, rng):
    """A chunk moves only when both ends are at it, which is the least that a real link allows."""
    programs = [compile_program(plan, rank, len(inputs[0]), 1) for rank in range(len(inputs))]
    values = [each.copy() for each in inputs]
    turns = [[0] * program.chunks for program in programs]
    finals = np.zeros(len(inputs[0]), int)
    streams = [
        (sender, receiver, list(zip(sends, programs[receiver].receipts.pop(sender), strict=True)))
        for sender, program in enumerate(programs)
        for receiver, sends in program.sends.items()
    ]
    assert not any(program.receipts for program in programs)
    while streams := [stream for stream in streams if stream[2]]:
        moved = False
        for index in rng.permutation(len(streams)):
            sender, receiver, queue = streams[index]
            sent, received = queue[0]
            assert sent[:3] == received[:3]
            if turns[sender][sent.chunk] >= sent.turn and turns[receiver][sent.chunk] == received.turn:
                span = slice(sent.start, sent.stop)
                values[receiver][span] = values[sender][span] + received.combine * values[receiver][span]
                finals[span] += received.final
                turns[receiver][sent.chunk] += 1
                queue.pop(0)
                moved = True
        assert moved, "the ranks wait for each other"
    return values, finals


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("family", FAMILIES)
@SEEDED
@given(topologies(), st.integers(1, 70), st.integers(1, 40), st.integers(0, 15))
def test_plan_matches_arithmetic(family, collective, topology, count, chunk, root):
    size, rng = topology.size, np.random.default_rng(count)
    root %= size
    shard = count % 7 + 1
    inputs = rng.integers(-(10**9), 10**9, (size, shard * size if collective in SHARDED else count))
    plan = replace(
        Planner(topology).plan(family, collective, root), chunk_nbytes=chunk, lead_nbytes=count % 4 * chunk
    )
    values, finals = run(plan, inputs, rng)

    own = [slice(rank * shard, (rank + 1) * shard) for rank in range(size)]
    total, gathered = inputs.sum(axis=0), np.concatenate([inputs[rank, own[rank]] for rank in range(size)])
    for rank, value in enumerate(values):
        got, expected = {
            "all_reduce": (value, total),
            "all_gather": (value, gathered),
            "reduce_scatter": (value[own[rank]], total[own[rank]]),
            "broadcast": (value, inputs[root]),
            "reduce": (values[root], total),
        }[collective]
        assert np.array_equal(got, expected)
    assert (finals == ("reduce" in collective and size > 1)).all()


@pytest.mark.parametrize("family", FAMILIES)
@SEEDED
@given(topologies(), st.integers(1, 70))
def test_floats_get_the_same_bits_on_every_rank_and_in_any_order_of_arrival(family, topology, count):
    inputs = np.random.default_rng(count).normal(size=(topology.size, count)).astype(np.float32)
    plan = replace(Planner(topology).plan(family, "all_reduce"), chunk_nbytes=9)
    results = [value for seed in (0, 1) for value in run(plan, inputs, np.random.default_rng(seed))[0]]
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize(
    "topology",
    [
        load_scenario("three-tier").topology(),
        racked([0, 1, 0, 1]),
        racked([0, 0, 0, 1, 1]),
        racked([0, 1, 2, 0, 2, 1]),
        racked([0, 1, 2, 3, 0, 0, 1]),
        racked([0, 1, 2, 0, 2, 1], uplink_rates=[1e7, 6e7, 6e7]),
        racked([0] * 5, host_rates=[5e8, 5e8, 5e7, 5e8, 5e8]),
    ],
)
def test_best_plan_is_predicted_at_the_wires_limit(topology):
    nbytes = 32 << 20
    assert (
        1
        <= min(Planner(topology).arms("all_reduce", nbytes).values()) / wire_limit_seconds(topology, nbytes)
        < 1.05
    )


@pytest.mark.parametrize("collective", COLLECTIVES)
@SEEDED
@given(topologies(), st.integers(0, 15))
def test_an_arms_connections_serve_every_root_and_no_arm_beats_the_wire(collective, topology, root):
    planner, ranks, nbytes = Planner(topology), np.arange(topology.size), 64 << 20
    for arm, seconds in planner.arms(collective, nbytes).items():
        if arm != STOCK and topology.hosts > 1:
            counts, plan = (
                planner.connections([(arm, collective)]),
                planner.plan(arm, collective, root % topology.size),
            )
            assert (counts == counts.T).all()
            assert (counts[ranks, plan.trees.parents] > 0)[plan.trees.is_edge].all()
        assert seconds >= wire_limit_seconds(topology, nbytes, collective) - topology.longest_latency


def test_a_long_link_gets_several_paced_connections_and_the_links_within_a_site_one():
    planner = Planner(topology := load_scenario("cross-site").topology())
    arms = planner.arms("all_reduce", 64 << 20)
    best = GlooArm.parse(min(arms, key=arms.get))
    variants = {(each.connections, each.paced) for each in map(GlooArm.parse, arms.keys() - {STOCK})}
    assert {
        (best.connections // 2, True),
        (2 * best.connections, True),
        (best.connections, False),
    } <= variants
    counts = planner.connections([(best.name, "all_reduce")])
    assert (counts[0, 1], counts[0].max()) == (1, best.connections)
    paced = sum(
        sum(planner.pacing_rates(planner.plan(best.name, "all_reduce"), rank).values()) for rank in (0, 1)
    )
    assert paced == pytest.approx(topology.path_rate(0, 2), rel=0.06)
    assert arms[STOCK] > 2.5 * arms[best.name]


def test_between_two_sites_the_plan_that_hides_a_trip_is_preferred():
    arms = Planner(racked([0, 1], [1.2e8] * 2, cross_latency=0.035)).arms("all_reduce", 60_000_000)
    assert GlooArm.parse(min(arms, key=arms.get)).family == "direct"


def test_stock_is_priced_by_how_often_its_ring_changes_rack():
    interleaved, contiguous = (
        Planner(racked(racks)).seconds(STOCK, "all_reduce", 8 << 20) for racks in ([0, 1, 0, 1], [0, 0, 1, 1])
    )
    assert interleaved / contiguous == pytest.approx(2, rel=0.05)


def test_high_latency_calls_for_few_hops():
    arms = Planner(racked([0] * 8, latency=5e-3)).arms("all_reduce", 64 << 10)
    assert GlooArm.parse(min(arms, key=arms.get)).family in ("direct", "star")
    assert arms[STOCK] > 5 * min(arms.values())


def test_measuring_noise_does_not_unbalance_equal_racks():
    plan = Planner(racked([0, 1, 2], uplink_rates=[3e7, 2.85e7, 3.1e7])).plan("hier", "all_reduce")
    assert len(set(plan.trees.shares.tolist())) == 1


@pytest.mark.parametrize("arm", ["rink", "ring:7k", "", "ring:x0", "ring:x65", "ring:paced:x2"])
def test_unknown_arm_is_refused_with_the_choices(arm):
    with pytest.raises(InputError, match="hier"):
        GlooArm.parse(arm)


def test_a_link_that_a_probe_may_not_have_filled_bounds_no_arm():
    def least_seconds(topology):
        return min(
            each.least_seconds for each in Planner(topology).candidates("all_reduce", 1 << 24).values()
        )

    near, far = racked([0, 1, 0, 1]), racked([0, 1, 0, 1], cross_latency=0.02)
    busy = replace(near, uplinks=tuple(replace(link, at_least=True) for link in near.uplinks))
    assert least_seconds(near) == pytest.approx((1 << 24) / near.uplink_rates[0])
    assert least_seconds(busy) == 0 and least_seconds(far) < least_seconds(near) / 2
