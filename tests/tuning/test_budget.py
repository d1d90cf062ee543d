import pytest

from dynamiccl.tuning.budget import Budget


def aged(seconds, saved_seconds=0.0):
    budget = Budget()
    budget.earn(100.0, 0.0)
    budget.earn(100.0 + seconds, saved_seconds)
    return budget


def test_it_earns_from_the_jobs_time_and_from_the_time_saved():
    assert aged(0).seconds == pytest.approx(0.02)
    assert aged(10).seconds == pytest.approx(0.02 + 0.05)
    assert aged(10, 4).seconds == pytest.approx(0.02 + 0.05 + 0.1)


def test_groups_that_share_it_earn_each_second_once():
    budget = aged(10)
    for now in 105.0, 110.0, 108.0:
        budget.earn(now, 0.0)
    assert budget.seconds == aged(10).seconds


def test_a_debt_stops_every_look_that_costs_anything_until_it_is_paid():
    budget = aged(0)
    budget.spend(0.12)
    assert budget.affords(0) and not budget.affords(0.001)
    budget.earn(119.0, 0.0)
    assert not budget.affords(0.001)
    budget.earn(121.0, 0.0)
    assert budget.affords(0.001)


def test_quiet_hours_buy_no_burst_but_a_dear_look_comes_within_reach():
    budget = aged(1000)
    assert budget.seconds == 2
    assert not budget.affords(3)
    budget.earn(1400.0, 0.0)
    assert budget.affords(3)
