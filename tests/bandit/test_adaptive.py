"""What the default policy promises, in short jobs and long ones."""

from collections import deque

import numpy as np
import pytest

from dynamiccl.bandit import Controller

SEEDS = range(30)


class Job:
    def __init__(self, speeds, noise=0.0, seed=0, lag=0, priors=None):
        self.speeds, self.noise, self.lag = list(speeds), noise, lag
        self.rng = np.random.default_rng(seed)
        self.controller = Controller(range(len(speeds)), priors=priors and dict(enumerate(priors)))
        self.late = deque()

    def run(self, steps):
        chosen = []
        for _ in range(steps):
            chosen.append(arm := self.controller.select())
            self.late.append((arm, self.speeds[arm] * self.rng.lognormal(0, self.noise)))
            if len(self.late) > self.lag:
                self.controller.update(*self.late.popleft())
        return chosen


@pytest.mark.parametrize(
    ("speeds", "noise", "loss"),
    [
        ([1, 1.03, 0.97, 0.94], 0.01, 0.005),
        ([1, 1.03, 0.97, 0.94], 0.3, 0.04),
        ([1, 3, 2, 1.5, 1], 0.01, 0.02),
        ([1, 3, 2, 1.5, 1], 0.3, 0.06),
    ],
)
def test_a_short_job_settles_at_any_noise(speeds, noise, loss):
    slowdowns = max(speeds) / np.array(speeds)
    assert np.mean([slowdowns[Job(speeds, noise, seed).run(100)[10:]] for seed in range(100)]) < 1 + loss


@pytest.mark.parametrize(("noise", "rounds"), [(0.01, 2), (0.05, 3), (0.1, 6)])
def test_it_leaves_an_arm_that_slows_by_half_again(noise, rounds):
    left = 0
    for seed in SEEDS:
        job = Job([1, 1.3, 0.5], noise, seed)
        job.run(30)
        job.speeds[1] /= 1.5
        job.run(rounds)
        left += job.controller.best == 0
    assert left >= 0.9 * len(SEEDS)


@pytest.mark.parametrize(("arm", "throughput"), [(1, 0.3), (1, 0), (0, 50)])
def test_a_lone_spike_does_not_move_best(arm, throughput):
    job = Job([1, 1.3, 0.5], 0.03)
    job.run(30)
    job.controller.update(arm, throughput)
    assert job.controller.best == 1
    assert job.run(20).count(1) >= 18


def test_it_takes_a_spike_out_of_the_average_and_starts_again_after_a_change():
    job = Job([1, 2])
    job.run(30)
    job.controller.update(1, 0.5)
    job.run(3)
    assert job.controller.estimates[1] == pytest.approx(2)
    job.speeds[1] = 1.4
    job.run(3)
    assert job.controller.estimates[1] == pytest.approx(1.4)


def test_a_look_that_finds_one_arm_improved_brings_the_looks_at_the_others_forward():
    def steps_to_find(sibling_speed):
        job = Job([1, 0.4, 0.4, 0.4, 0.4, 0.4], 0.05)
        job.run(1000)
        job.speeds[1:3] = sibling_speed, 1.5
        job.controller.update(1, sibling_speed)
        return job.run(2000).index(2)

    assert steps_to_find(0.8) < 20 < steps_to_find(0.4)


def test_priors_spare_it_the_slow_arms():
    chosen = Job([1, 3, 2.5, 0.3, 0.2], 0.05, priors=[1.2, 2.4, 2.8, 0.4, 0.15]).run(60)
    assert chosen[0] == 2
    assert set(chosen) == {1, 2}
    assert chosen.count(1) > 50


def test_a_spike_on_the_first_measurement_does_not_bury_the_best_prior():
    job = Job([1, 2], 0.05, priors=[1, 2])
    job.controller.update(job.controller.select(), 0.5)
    job.run(15)
    assert job.controller.best == 1


@pytest.mark.parametrize("slowdown", [2, np.inf])
def test_it_returns_to_an_arm_that_recovers(slowdown):
    job = Job([1, 1.5, 0.5], 0.05)
    job.run(50)
    job.speeds[1] /= slowdown
    assert job.run(50).count(0) > 40
    job.speeds[1] = 1.5
    job.run(50 if slowdown == 2 else 400)
    assert job.controller.best == 1


def test_it_finds_a_silent_change_late_in_a_job():
    job = Job([1, 2, 0.7, 1.2], 0.1)
    job.run(20_000)
    job.speeds[2] = 3
    job.run(600)
    assert job.controller.best == 2


def test_costly_arms_are_tried_less_and_looking_costs_little():
    speeds = np.array([1, 0.8, 0.5, 0.1])
    pulls = np.bincount(Job(speeds, 0.05).run(10_000))
    assert pulls[0] > pulls[1] > pulls[2] > pulls[3] > 1
    assert pulls @ (1 / speeds) / pulls.sum() < 1.025


@pytest.mark.parametrize("lag", [1, 3])
def test_late_feedback_does_not_repeat_probes(lag):
    assert Job([1, 3, 0.5, 0.4, 0.3], 0.02, lag=lag).run(50).count(1) >= 44


def test_a_probe_with_no_answer_is_asked_again_ever_more_rarely():
    controller = Controller("ab")
    asked = 0
    for _ in range(1000):
        if controller.select() == "a":
            controller.update("a", 1)
        else:
            asked += 1
    assert 3 < asked < 15
