import pytest

from dynamiccl.network.topology import Topology
from dynamiccl.tuning.budget import Budget
from dynamiccl.tuning.events import Changed
from dynamiccl.tuning.probe_scheduler import ProbeScheduler


def racked(racks=(0, 1, 0, 1), host_rates=(5e8,) * 4, uplink_rates=(3e7, 3e7), **latencies):
    return Topology.of_racks(range(4), racks, "abcd", host_rates, uplink_rates, **latencies)


RACKS, EVEN = racked(), racked((0,) * 4, uplink_rates=(5e8,))
COST = 1.0


def changed(size=1 << 20):
    return [Changed(0, "world", "all_reduce", size, "ring", 2.0, 1.0)]


def mapped(topology=RACKS, budget_seconds=100.0, pinned=False):
    budget = Budget()
    budget.seconds = budget_seconds
    scheduler = ProbeScheduler(budget, 4, pinned)
    assert scheduler.record(0, 0, topology, COST)
    return scheduler, budget


def test_the_first_probe_waits_until_collectives_have_taken_some_time_unless_an_arm_is_pinned():
    assert not ProbeScheduler(Budget(), 4, False).due(1000, 0.01, [])
    assert ProbeScheduler(Budget(), 4, False).due(0, 0.1, [])
    assert ProbeScheduler(Budget(), 4, True).due(0, 0, [])


def test_only_later_probes_leave_a_debt():
    assert mapped()[1].seconds == 100 - COST
    scheduler, budget = mapped(budget_seconds=COST / 2)
    assert budget.seconds == 0
    scheduler.record(1, 0, RACKS, COST)
    assert budget.seconds == -COST


def test_a_change_in_large_calls_is_remembered_until_a_probe():
    scheduler, _ = mapped()
    assert not scheduler.due(1, 0, changed(size=1024))
    assert scheduler.due(1, 0, changed()) == scheduler.due(2, 0, []) == "throughput has changed"
    scheduler.record(3, 0, RACKS, COST)
    assert not scheduler.due(4, 0, [])


def test_with_no_budget_a_change_waits_for_collective_time_and_longer_after_a_false_alarm():
    scheduler, _ = mapped(budget_seconds=0)
    assert [bool(scheduler.due(1, busy, changed())) for busy in (9, 11)] == [False, True]
    scheduler.record(1, 11, RACKS, COST)
    assert [bool(scheduler.due(2, 11 + busy, changed())) for busy in (39, 41)] == [False, True]


@pytest.mark.parametrize(("topology", "gap"), [(RACKS, 100), (EVEN, 1000)])
def test_routine_probes_grow_rarer_while_they_find_nothing(topology, gap):
    (scheduler, _), times = mapped(topology), []
    for now in range(0, 40 * gap, 10):
        if scheduler.due(now, 0, []):
            assert not scheduler.record(now, 0, topology, COST)
            times.append(round(now / gap))
    assert times == [1, 5, 21, 37]


def test_a_routine_probe_needs_the_budget():
    assert not mapped(budget_seconds=COST / 2)[0].due(1e6, 1e6, [])


def test_one_host_and_a_pinned_arm_are_never_probed_again():
    assert not mapped(RACKS.restricted([0]))[0].due(1e6, 1e6, changed())
    assert not mapped(pinned=True)[0].due(1e6, 1e6, changed())


@pytest.mark.parametrize(
    ("change", "anew"),
    [
        ({"uplink_rates": (3e7, 3.3e7)}, False),
        ({"uplink_rates": (3e7, 2e7)}, True),
        ({"host_rates": (4e8,) * 4}, False),
        ({"host_rates": (5e8, 5e8, 5e8, 1e8)}, True),
        ({"racks": (0, 0, 1, 1)}, True),
    ],
)
def test_only_a_map_that_differs_by_more_than_a_probes_error_brings_new_plans(change, anew):
    scheduler, _ = mapped()
    assert scheduler.record(1, 0, racked(**change), COST) == anew
    assert (scheduler.topology == RACKS) != anew


def test_a_long_link_puts_off_the_first_probe():
    assert not ProbeScheduler(Budget(), 4, False).due(0, 0.1, [], round_trip_seconds=0.07)
    assert ProbeScheduler(Budget(), 4, False).due(0, 1.0, [], round_trip_seconds=0.07)


@pytest.mark.parametrize("against_map", [(2.0, 0.4), (0.5, 2.0)])
def test_a_map_that_the_jobs_traffic_contradicts_is_checked_and_less_often_once_confirmed(against_map):
    scheduler, _ = mapped(budget_seconds=3 * COST)
    scheduler.against_map = 1.2, 0.8
    assert not scheduler.due(1, 0, [])
    scheduler.against_map = against_map
    assert scheduler.due(1, 0, []) == "the job's traffic contradicts the map"
    scheduler.record(2, 0, RACKS, COST)
    scheduler.against_map = against_map
    assert not scheduler.due(3, 0, [])


def test_traffic_that_beats_the_map_raises_its_long_links_and_no_others():
    near, far = mapped()[0], mapped(racked(cross_latency=0.03))[0]
    for scheduler in near, far:
        scheduler.against_map = 0.7, 1.3
    assert near.corrected_map() is None
    assert [link.rate for link in far.corrected_map().uplinks] == pytest.approx([5e8] * 4 + [3.9e7] * 2)
    assert far.record(2, 0, far.corrected_map(), 0.0)
    assert far.corrected_map() is None
