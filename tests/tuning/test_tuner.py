"""The tuner, driving a job whose arms have known times."""

from collections import Counter

import pytest

from dynamiccl.bandit import POLICIES
from dynamiccl.options import Options
from dynamiccl.tuning.events import Changed, Measured, Suspended
from dynamiccl.tuning.messages import Call, Report
from dynamiccl.tuning.tuner import FIRST, Tuner

NBYTES = 1 << 20


class Job:
    def __init__(self, seconds, predicted=None, compute=None, collective="all_reduce", **options):
        self.seconds, self.predicted, self.compute = seconds, predicted or dict(seconds), compute or {}
        self.collective, self.events, self.now = collective, [], 0.0
        self.tuner = Tuner("world", Options(**options), self.events.append)
        self.decision, self.tail = FIRST, []

    def arms(self, collective, nbytes):
        return self.predicted

    def span(self, span, arms, used):
        calls = []
        while len(calls) < span.calls and len(calls) * NBYTES < span.nbytes:
            arm = arms.get((self.collective, NBYTES), self.decision.default)
            calls.append(Call(self.collective, NBYTES, self.now, self.now + self.seconds[arm]))
            self.now += self.seconds[arm] + self.compute.get(arm, 0.01)
            used[arm] += 1
        return calls

    def run(self, calls, **report):
        used = Counter()
        while used.total() < calls:
            window = self.span(self.decision.window, self.decision.arms, used)
            self.tuner.learn(Report(self.now, window, self.tail, **report))
            if self.decision is FIRST:
                self.tuner.offer(self)
            following = self.tuner.decide()
            self.tail = self.span(self.decision.tail, self.decision.best, used)
            self.decision = following
        return used


def test_settles_on_the_arm_that_is_best_and_not_the_one_predicted_best():
    job = Job({"stock": 0.9, "hier": 0.33, "leaders": 0.28}, {"stock": 0.9, "hier": 0.28, "leaders": 0.29})
    used = job.run(100)
    assert used["leaders"] > 85
    assert used["stock"] <= 3


def test_hopeless_arms_are_never_run():
    assert Job({"stock": 0.1, "star": 0.3}).run(2000).keys() == {"stock"}


def test_no_plan_runs_where_stock_is_as_quick_as_any_could_be():
    assert Job({"stock": 0.1, "ring": 0.094}).run(2000).keys() == {"stock"}


def test_plans_are_tried_when_stock_is_slower_than_the_model_says():
    assert Job({"stock": 0.2, "ring": 0.1}, {"stock": 0.1, "ring": 0.094}).run(100)["ring"] > 85


@pytest.mark.parametrize("policy", POLICIES)
def test_no_policy_can_spend_more_than_two_percent_on_exploring(policy):
    seconds = {"stock": 0.02, "ring": 0.05, "direct": 0.06, "hier": 0.04}
    job = Job(seconds, dict.fromkeys(seconds, 0.015) | {"stock": 0.02}, policy=policy)
    assert (calls := job.run(1000).total()) * 0.03 / job.now > 0.98
    assert sum(event.calls for event in job.events if isinstance(event, Measured)) == calls - len(job.tail)


def test_a_plan_that_wins_the_collective_but_slows_the_step_loses():
    job = Job({"stock": 0.02, "shm": 0.01}, compute={"stock": 0.08, "shm": 0.1})
    job.run(200)
    assert job.run(200)["stock"] > 160


def test_a_change_is_reported_and_followed():
    job = Job({"stock": 0.1, "ring": 0.05, "hier": 0.055})
    job.run(200)
    job.seconds["ring"] = 0.2
    job.run(20)
    assert [event.arm for event in job.events if isinstance(event, Changed)][:1] == ["ring"]
    assert job.run(100)["hier"] > 80


@pytest.mark.parametrize(
    ("settings", "report", "expected"),
    [
        ({"mode": "observe"}, {}, "stock"),
        ({"arm": "ring"}, {}, "ring"),
        ({"arm": "ring"}, {"deterministic": True}, "ring"),
        ({}, {"deterministic": True}, "stock"),
        ({"arm": "ring"}, {"halted": "asked"}, "stock"),
    ],
)
def test_settings_that_fix_the_arm(settings, report, expected):
    job = Job({"stock": 0.9, "hier": 0.3, "ring": 0.5}, **settings)
    job.run(1, **report)
    assert job.run(50, **report).keys() == {expected}


def test_determinism_leaves_collectives_that_do_not_round_tuned():
    assert Job({"stock": 0.9, "hier": 0.3}, collective="all_gather").run(20, deterministic=True)["hier"] > 15


def test_tuning_resumes_after_a_halt():
    job = Job({"stock": 0.9, "hier": 0.3})
    job.run(10, halted="asked")
    assert job.run(20)["hier"] > 15
    assert sum(isinstance(event, Suspended) for event in job.events) == 1
