"""Scoring, rhythm, shift and pace, each alone."""

import random

import numpy as np
import pytest

from dynamiccl.tuning import scoring
from dynamiccl.tuning.messages import Call
from dynamiccl.tuning.pace import Pace
from dynamiccl.tuning.rhythm import Rhythm
from dynamiccl.tuning.shift import Shift

MIB = 1 << 20


def seconds_of(calls):
    return [(call.nbytes, seconds) for call, seconds in scoring.durations(calls, lambda call: call.nbytes)]


def test_overlapping_calls_share_their_busy_time():
    calls = [Call("all_reduce", MIB, 0, 7), Call("all_reduce", MIB, 1, 8), Call("all_reduce", MIB, 10, 13)]
    assert seconds_of(calls) == [(MIB, 4), (MIB, 4), (MIB, 3)]


def test_a_small_call_behind_a_large_one_is_not_scored():
    calls = [Call("all_reduce", 8 * MIB, 0, 8), Call("all_reduce", 4, 1, 8), Call("all_reduce", 4)]
    assert seconds_of(calls) == [(8 * MIB, pytest.approx(8))]


def test_waiting_is_charged_to_the_last_rank_by_its_lead_over_the_next():
    assert scoring.waits(np.array([[0.0, 10], [1, 10.5], [4, 10]])) == (0, 0.5, 3)


@pytest.mark.parametrize("step", [[8], [1, 25, 25, 25, 25, 9], [2, 2, 4] * 5 + [30]])
def test_a_span_is_whole_steps_despite_start_up_calls_and_a_loss_now_and_then(step):
    rhythm, calls = Rhythm(), [Call("broadcast", 40 * MIB), Call("all_gather", 32)]
    for number in range(12):
        calls += [Call("all_reduce", size * MIB) for size in step] + [Call("all_reduce", 4)] * (
            number % 5 == 0
        )
    rhythm.record(calls, 12.0)
    assert (3 * sum(step) - min(step)) * MIB < rhythm.span(3).nbytes <= 3 * sum(step) * MIB


def shifts(values):
    shift = Shift(values[0])
    return [index for index, value in enumerate(values[1:], 1) if shift.record(value)]


def test_a_lasting_change_is_a_shift_and_a_spike_is_not():
    assert shifts([100] * 10 + [30] + [100] * 10 + [70] * 10) == [22]


def test_a_slow_slide_is_a_shift():
    assert shifts([100 * 0.99**step for step in range(40)])


def test_noise_is_seldom_a_shift():
    rng = random.Random(0)
    assert len(shifts([rng.lognormvariate(0, 0.15) for _ in range(2000)])) < 8


@pytest.mark.parametrize(("trial_seconds", "vetoed"), [(0.9, True), (1.0, False), (1.1, False)])
def test_plans_are_vetoed_only_when_the_job_is_faster_without_them(trial_seconds, vetoed):
    pace, rng = Pace(), random.Random(0)
    for _ in range(4):
        pace.record_usual(rng.uniform(0.99, 1.01))
        pace.record_trial(trial_seconds * rng.uniform(0.99, 1.01))
    assert pace.vetoed == vetoed
