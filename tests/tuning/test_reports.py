"""A call's time, and the job's step."""

import numpy as np
import pytest

from dynamiccl.runtime.rounds import waits
from dynamiccl.tuning.intervals import Sample
from dynamiccl.tuning.reports import durations
from dynamiccl.tuning.step_detector import StepDetector

MIB = 1 << 20


def seconds_of(*calls):
    samples = [Sample("all_reduce", nbytes, "stock", None, *moments) for nbytes, *moments in calls]
    return [(call.nbytes, seconds) for call, seconds in durations(samples, lambda call: call.nbytes)]


def test_overlapping_calls_share_their_busy_time():
    assert seconds_of((MIB, 0, 7), (MIB, 1, 8), (MIB, 10, 13)) == [(MIB, 4), (MIB, 4), (MIB, 3)]


def test_a_small_call_behind_a_large_one_is_not_timed():
    assert seconds_of((8 * MIB, 0, 8), (4, 1, 8), (4,)) == [(8 * MIB, pytest.approx(8))]


def test_waiting_is_charged_to_the_last_rank_by_its_lead_over_the_next():
    assert waits(np.array([[0.0, 10], [1, 10.5], [4, 10]])) == (0, 0.5, 3)


@pytest.mark.parametrize("step", [[8], [1, 25, 25, 25, 25, 9], [2, 2, 4] * 5 + [30]])
def test_a_span_is_whole_steps_despite_start_up_calls_and_a_loss_now_and_then(step):
    detector, calls = StepDetector(), [("broadcast", 40 * MIB), ("all_gather", 32)]
    for number in range(12):
        calls += [("all_reduce", size * MIB) for size in step] + [("all_reduce", 4)] * (number % 5 == 0)
    detector.record(calls, 12.0)
    assert (3 * sum(step) - min(step)) * MIB < detector.span(3).nbytes <= 3 * sum(step) * MIB
