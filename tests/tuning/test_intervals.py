"""The counting of calls, which must come out alike on every rank."""

import math
import random

import pytest

from dynamiccl.tuning.intervals import Decision, Intervals, Span

KEY = "all_reduce", 1024


def decision(timed, untimed, arm="look", best="best"):
    return Decision(Span(timed, 1 << 30), Span(untimed, 1 << 30), {KEY: arm}, {KEY: best})


def started(first):
    intervals = Intervals()
    intervals.place(*KEY)
    intervals.deliver(first, "setup")
    return intervals


def run(intervals):
    """Each call's arm, and whether it is timed, until a decision is needed."""
    placed = []
    while intervals.ready():
        arm, _, sample = intervals.place(*KEY)
        placed.append((arm, sample is not None))
    return placed


def test_the_first_call_is_timed_on_stock_and_then_a_decision_is_needed():
    assert run(Intervals()) == [("stock", True)]


def test_timed_calls_come_first_and_the_untimed_are_in_the_next_batch():
    intervals = started(decision(2, 3))
    batch = intervals.batch
    assert run(intervals) == [("look", True)] * 2 + [("best", False)] * 3
    assert (batch.closed, batch.paused, len(batch.timed), intervals.setup) == (True, False, 2, "setup")
    assert intervals.batch.calls == [(*KEY, "best")] * 3


def test_a_span_also_ends_at_its_bytes():
    assert len(run(started(decision(100, 0)._replace(timed=Span(100, 2500))))) == 3


def test_a_new_size_runs_the_default_and_brings_a_round_at_once():
    intervals = started(decision(5, 5))
    assert intervals.ready()
    arm, batch, sample = intervals.place("all_reduce", 5000)
    assert (arm, sample.key, batch.closed, batch.paused) == ("stock", ("all_reduce", 8192), True, True)
    assert not intervals.ready()


def test_a_new_size_among_untimed_calls_is_timed_for_the_next_round():
    intervals = started(decision(1, 5))
    assert intervals.ready() and intervals.place(*KEY)[1].closed
    arm, batch, sample = intervals.place("all_reduce", 5000)
    assert (arm, batch.timed, batch.closed, intervals.ready()) == ("stock", [sample], False, False)


def test_a_job_that_opens_with_broadcasts_is_first_timed_on_the_ninth():
    intervals = Intervals()
    assert [intervals.place("broadcast", 8)[2] is not None for _ in range(9)] == [False] * 8 + [True]


@pytest.mark.parametrize(("best", "fast"), [("stock", True), ("ring", False)])
def test_the_fast_path_is_for_untimed_calls_on_stock(best, fast):
    intervals, seen = started(decision(1, 2, best=best)), []
    while intervals.ready():
        seen.append(intervals.fast_path)
        intervals.place(*KEY)
    assert [*seen, intervals.fast_path] == [False, fast, fast, False]


@pytest.mark.parametrize("seed", range(20))
def test_ranks_that_overrun_by_different_counts_run_the_same_arms(seed):
    rng = random.Random(seed)
    ranks, arms = [Intervals() for _ in range(3)], [[], [], []]
    for number in range(10):
        for intervals, ran in zip(ranks, arms, strict=True):
            ran += run(intervals)
            intervals.allowed = math.inf
            ran += [(intervals.place(*KEY)[0], False) for _ in range(rng.randrange(4))]
        overrun, following = (
            max(each.overrun for each in ranks),
            decision(2, rng.randrange(3), f"arm {number}"),
        )
        for intervals in ranks:
            intervals.allowed = overrun
            intervals.deliver(following)
    for intervals, ran in zip(ranks, arms, strict=True):
        ran += run(intervals)
    assert arms[0] == arms[1] == arms[2]
    assert arms[0].count(("arm 9", True)) == 2
