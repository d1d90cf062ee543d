"""The tuner, driving a job whose arms have known times."""

import logging
import random
from collections import Counter

import pytest

from dynamiccl.bandit import POLICIES
from dynamiccl.options import Options
from dynamiccl.plans.candidates import Candidate
from dynamiccl.tuning.budget import Budget
from dynamiccl.tuning.events import Changed, Measured, Suspended, Switched
from dynamiccl.tuning.intervals import Intervals
from dynamiccl.tuning.reports import Report
from dynamiccl.tuning.tuner import Tuner

NBYTES = 1 << 20
KEY = "all_reduce", NBYTES


class Job:
    """By default the model is exact, and a step computes for 10 ms."""

    def __init__(
        self, seconds, predicted=None, compute=None, collective="all_reduce", noise=0.0, stored=(), **options
    ):
        self.seconds, self.predicted, self.compute = seconds, predicted or dict(seconds), compute or {}
        self.collective, self.noise, self.stored, self.plans = collective, noise, stored, {}
        self.events, self.now, self.rng, self.intervals = [], 0.0, random.Random(0), Intervals()
        self.tuner = Tuner("world", Options(**options), self.events.append, Budget(), hosts=1)

    def candidates(self, collective, nbytes):
        return {arm: Candidate(each, arm, self.plans.get(arm)) for arm, each in self.predicted.items()}

    def run(self, calls, **report):
        used = Counter()
        for _ in range(calls):
            assert self.intervals.ready()
            arm, batch, sample = self.intervals.place(self.collective, NBYTES)
            seconds = self.seconds[arm] * self.rng.lognormvariate(0, self.noise)
            if sample:
                sample.start, sample.finish = self.now, self.now + seconds
            self.now += seconds + self.compute.get(arm, 0.01)
            used[arm] += 1
            if batch.closed:
                self.tuner.learn(Report(self.now, batch.calls, batch.timed, **report))
                if not self.intervals.started:
                    self.tuner.offer(self, self.stored)
                self.intervals.deliver(self.tuner.decide())
        return used

    def heard(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


def test_settles_on_the_arm_that_is_best_and_not_the_one_predicted_best():
    job = Job({"stock": 0.9, "hier": 0.33, "leaders": 0.28}, {"stock": 0.9, "hier": 0.28, "leaders": 0.29})
    used = job.run(100)
    assert used["leaders"] > 85
    assert used["stock"] <= 3


def test_hopeless_arms_are_never_run():
    assert Job({"stock": 0.1, "star": 0.3}).run(2000).keys() == {"stock"}


def test_a_small_gain_is_taken():
    assert Job({"stock": 0.1, "ring": 0.094}, noise=0.02).run(2000)["ring"] > 1700


def test_a_plan_is_found_that_the_model_thinks_slower_than_stock():
    assert Job({"stock": 0.1, "ring": 0.08}, {"stock": 0.1, "ring": 0.12}).run(1000)["ring"] > 850


@pytest.mark.parametrize("policy", POLICIES)
def test_no_policy_can_spend_more_than_two_percent_on_exploring(policy):
    seconds = {"stock": 0.02, "ring": 0.05, "direct": 0.06, "hier": 0.04}
    job = Job(seconds, dict.fromkeys(seconds, 0.015) | {"stock": 0.02}, policy=policy)
    job.run(1000)
    assert 1000 * 0.03 / job.now > 0.98
    assert sum(event.calls for event in job.heard(Measured)) == 1000 - len(job.intervals.batch.calls)


@pytest.mark.parametrize("policy", ["adaptive", "ucb"])
def test_alpha_is_the_step_of_the_estimate_that_is_reported(policy):
    job = Job({"stock": 0.9, "hier": 0.3}, policy=policy, alpha=0.25)
    job.run(10)
    job.seconds["hier"] = 0.297
    job.run(2)
    assert job.heard(Measured)[-1].estimates["hier"] == pytest.approx(
        NBYTES * (0.75**2 / 0.3 + (1 - 0.75**2) / 0.297)
    )


def test_alpha_sets_how_soon_the_default_policy_follows_a_slide():
    def calls_on_ring(alpha):
        job, used = Job({"stock": 0.9, "ring": 0.3, "hier": 0.33}, noise=0.03, alpha=alpha), Counter()
        for _ in range(200):
            used += job.run(1)
            job.seconds["ring"] *= 1.001
        return used["ring"]

    assert calls_on_ring(0.3) < 0.8 * calls_on_ring(0.005)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_plan_that_wins_the_collective_but_slows_the_step_loses(noise, caplog):
    caplog.set_level(logging.DEBUG, "dynamiccl")
    job = Job({"stock": 0.02, "shm": 0.01}, compute={"stock": 0.08, "shm": 0.095}, noise=noise)
    job.run(100)
    assert job.run(400)["stock"] > 340
    assert "trial 3: steps gain +" in caplog.text


def test_a_plan_comes_back_when_it_stops_slowing_the_step():
    job = Job({"stock": 0.02, "shm": 0.01}, compute={"stock": 0.08, "shm": 0.095})
    job.run(200)
    job.compute["shm"] = 0.08
    job.run(1000)
    assert job.run(400)["shm"] > 340


def test_one_slow_step_starts_no_trial_of_stock(caplog):
    caplog.set_level(logging.DEBUG, "dynamiccl")
    job = Job({"stock": 0.9, "hier": 0.3, "ring": 2.0}, {"stock": 0.9, "hier": 0.3, "ring": 0.4})
    assert job.run(3000)["ring"] > 1
    assert "step-time guard" not in caplog.text


def test_an_arm_that_was_measured_before_a_slowdown_is_timed_before_it_takes_over():
    job = Job({"stock": 0.001, "ring": 0.0015}, compute={"stock": 0, "ring": 0})
    job.run(3000)
    job.seconds = {"stock": 0.002, "ring": 0.004}
    job.run(3000)
    assert [event.new for event in job.heard(Switched)] == []


def test_a_change_is_reported_once_and_followed():
    job = Job({"stock": 0.1, "ring": 0.05, "hier": 0.055})
    job.run(200)
    job.seconds["ring"] = 0.2
    job.run(40)
    assert [(event.arm, round(event.before / event.after)) for event in job.heard(Changed)] == [("ring", 4)]
    assert job.run(100)["hier"] > 80


def test_a_stall_costs_a_round_or_two():
    def rounds(stalls):
        job = Job({"stock": 0.001}, compute={"stock": 0.0})
        job.run(2000)
        before = len(job.heard(Measured))
        for _ in range(10):
            job.run(1000)
            job.seconds["stock"], seen = 0.003 if stalls else 0.001, len(job.heard(Measured))
            while len(job.heard(Measured)) == seen:
                job.run(1)
            job.seconds["stock"] = 0.001
        return len(job.heard(Measured)) - before

    assert rounds(True) <= rounds(False) + 20


def test_stock_is_out_of_date_after_a_large_change():
    job = Job({"stock": 3.0, "hier": 0.3})
    job.run(20)
    assert not job.heard(Measured)[-1].stock_stale
    job.seconds["hier"] = 0.9
    job.run(5)
    assert job.heard(Measured)[-1].stock_stale


def test_equal_arms_seldom_take_turns():
    job = Job({"stock": 0.9, "hier": 0.3, "leaders": 0.3}, noise=0.05)
    job.run(3000)
    assert len(job.heard(Switched)) < 10 * job.now / 300  # the rate at which the alert fires
    assert not job.heard(Changed)


def test_a_new_map_keeps_what_it_did_not_change():
    job = Job({"stock": 0.36, "hier": 0.3, "ring": 0.31, "tree": 0.32, "star": 0.33}, noise=0.005)
    job.run(300)
    before = job.tuner.learners[KEY].measured
    assert len(before) == 5
    job.predicted |= {"ring": 0.2, "tree": 0.33, "direct": 0.3}
    job.plans["star"] = "other trees"
    job.tuner.offer(job)
    assert job.tuner.learners[KEY].measured == {arm: before[arm] for arm in ("stock", "hier", "tree")}


@pytest.mark.parametrize("really", [False, True])
def test_a_map_that_reads_every_link_slower_is_believed_only_if_the_job_slowed(really):
    job = Job({"stock": 0.9, "hier": 0.3})
    job.run(30)
    job.predicted = {"stock": 1.35, "hier": 0.45}
    job.seconds = job.predicted if really else job.seconds
    job.run(8)
    job.tuner.offer(job)
    assert ("stock" in job.tuner.learners[KEY].measured) != really


def test_a_job_that_gains_more_holds_more_rounds():
    def rounds(stock_seconds):
        job = Job({"stock": stock_seconds, "hier": 0.1})
        job.run(300, round_seconds=0.006)
        before = len(job.heard(Measured))
        job.run(300, round_seconds=0.006)
        return len(job.heard(Measured)) - before

    assert rounds(0.4) > 2 * rounds(0.12)


@pytest.mark.parametrize("predicted", [None, 1.0])
def test_a_job_that_starts_from_its_own_profile_keeps_a_modest_gain(predicted):
    seconds = {"stock": 0.0112, "tree/simple": 0.01, "ring/ll": 0.013}
    model = dict.fromkeys(seconds, predicted and 0.011)
    cold = Job(seconds, model, noise=0.02)
    cold_calls = cold.run(1500)["tree/simple"]
    warm = Job(seconds, model, noise=0.02, stored=cold.tuner.learned())
    assert warm.run(1500)["tree/simple"] > max(1300, 0.98 * cold_calls)


def test_a_profiles_estimate_is_kept_while_its_arm_is_not_on_offer():
    cold = Job({"stock": 0.9, "hier": 0.3})
    cold.run(10)
    warm = Job({"stock": 0.9}, stored=cold.tuner.learned())
    warm.run(10)
    assert warm.tuner.learned()[0].best == "hier"
    assert warm.heard(Measured)[-1].estimates.keys() == {"stock"}


def test_stocks_cold_first_call_counts_only_until_its_second():
    job = Job({"stock": 0.4})
    job.run(1)
    job.seconds["stock"] = 0.3
    job.run(1)
    assert job.heard(Measured)[-1].estimates == {"stock": pytest.approx(NBYTES / 0.3)}


def test_long_steps_are_all_timed_unless_the_backend_needs_untimed_calls_and_a_pause_has_none():
    job = Job({"stock": 1.0})
    job.run(20)
    assert not job.tuner.decide().untimed.calls
    decision = job.tuner.decide(least_untimed_ratio=3)
    assert decision.untimed.nbytes > 2 * NBYTES > decision.timed.nbytes
    job.seconds["stock"] = 0.001
    job.run(500)
    assert job.tuner.decide().untimed.calls and not job.tuner.decide(pause=True).untimed.calls


def test_every_decision_logs_its_reason(caplog):
    with caplog.at_level(logging.DEBUG, "dynamiccl"):
        Job({"stock": 0.9, "hier": 0.3, "ring": 0.31}).run(20)
    assert sum(" runs " in text for text in caplog.messages) == 20
    assert any("runs ring, then hier: its prior is close to the best" in text for text in caplog.messages)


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
    assert len(job.heard(Suspended)) == 1


def test_stock_is_timed_again_once_savings_pay_for_it_and_until_then_is_marked_cold():
    job = Job({"stock": 3.0, "hier": 0.5})
    assert job.run(20) == {"stock": 1, "hier": 19}
    assert job.heard(Measured)[-1].stock_cold
    job.seconds["stock"] = 2.0
    assert job.run(80)["stock"] == 1
    latest = job.heard(Measured)[-1]
    assert (latest.stock_cold, latest.estimates["stock"]) == (False, pytest.approx(NBYTES / 2))


def test_calls_that_run_at_once_are_timed_together_and_a_look_at_stock_has_the_links_to_itself():
    job = Job({"stock": 0.06, "hier": 0.05})
    decisions, decide = [], job.tuner.decide
    job.tuner.decide = lambda: decisions.append(decide()) or decisions[-1]
    job.run(2400, depth=8)
    assert all(decision.timed.nbytes > 7 * NBYTES for decision in decisions[2:])
    assert {decision.untimed.calls for decision in decisions if decision.mixes_stock} == {0}


@pytest.mark.parametrize("sizes", [[NBYTES] * 3, [NBYTES, 2 * NBYTES, NBYTES // 2]])
def test_timed_calls_come_to_be_whole_bursts(sizes):
    tuner, intervals, now, firsts = Tuner("world", Options(), [].append, Budget(), 1), Intervals(), 1.0, []
    for _ in range(200):
        for place, nbytes in enumerate(sizes):
            assert intervals.ready()
            _, batch, sample = intervals.place("all_reduce", nbytes)
            if sample:
                sample.arrival, sample.start, sample.finish = now, now, now + 0.05
                firsts += [place] * (len(batch.timed) == 1)
            if batch.closed:
                tuner.learn(Report(now, batch.calls, batch.timed, depth=3))
                intervals.deliver(tuner.decide())
        now += 0.1
    assert any(firsts[:4]) and not any(firsts[-20:])


def test_no_look_is_spent_once_the_best_arm_is_at_the_wires_limit():
    job = Job({"stock": 0.9, "hier": 0.3, "ring": 0.31, "tree": 0.32})
    wire = {"hier": 0.295, "ring": 0.295, "tree": 0.2, "stock": 0.8}
    job.candidates = lambda *_: {
        arm: Candidate(each, arm, None, wire[arm], wire[arm]) for arm, each in job.seconds.items()
    }
    assert job.run(500).keys() == {"stock", "hier", "tree"}


def test_a_stall_in_stocks_first_call_does_not_keep_the_job_on_a_slower_plan():
    job = Job({"stock": 0.45, "direct": 0.21}, {"stock": 0.18, "direct": 0.17})
    job.run(1)
    job.seconds["stock"] = 0.175
    assert job.run(20)["stock"] >= 16
