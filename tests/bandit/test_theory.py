"""The textbook's claims, held against the policies and estimators that run in a job."""

import math

import numpy as np
import pytest

from benchmarks.ten_armed import play, ten_armed
from dynamiccl.bandit import (
    Controller,
    EpsilonGreedy,
    Estimator,
    Ewma,
    ExploreThenCommit,
    Greedy,
    Optimistic,
    SampleMean,
    Thompson,
    Ucb,
    make_policy,
)
from dynamiccl.errors import InputError


def estimate(estimator, throughputs):
    controller = Controller("a", "greedy", estimator=estimator)
    for throughput in throughputs:
        controller.update("a", throughput)
    return controller.estimates["a"]


def weights(estimator, n):
    return np.array([estimate(estimator, impulse) for impulse in np.eye(n)])


def test_ewma_weights_fall_geometrically_and_the_start_keeps_the_rest():
    assert weights(Ewma(0.2), 6) == pytest.approx([0.8**5, *(0.2 * 0.8**age for age in range(4, -1, -1))])


def test_unbiased_ewma_gives_the_start_no_extra_weight():
    geometric = 0.8 ** np.arange(5, -1, -1)
    assert weights(Ewma(0.2, unbiased=True), 6) == pytest.approx(geometric / geometric.sum())


def test_sample_mean_weighs_all_alike():
    assert weights(SampleMean(), 5) == pytest.approx([0.2] * 5)


def test_half_life():
    assert estimate(Ewma(half_life=7), [1] + [0] * 7) == pytest.approx(0.5)
    with pytest.raises(InputError, match="not both"):
        Ewma(0.1, half_life=7)


def test_start_up_bias_is_under_one_percent_after_46_steps():
    assert estimate(Ewma(0.1), [1] + [0] * 40) > 0.01 > estimate(Ewma(0.1), [1] + [0] * 46)


def test_a_step_of_one_over_n_squared_never_forgets_its_start():
    class Squared(Estimator):
        def step(self, n):
            return 1 / n**2

    assert estimate(Squared(), [1] + [0] * 5000) == pytest.approx(0.5, abs=0.001)


@pytest.mark.parametrize("epsilon", [0.1, 0.4])
def test_optimal_rate_tends_to_its_limit(epsilon):
    curves = play(EpsilonGreedy(epsilon), np.tile(np.arange(5.0), (300, 1)), 800)
    assert curves.optimal[-200:].mean() == pytest.approx(1 - epsilon * 4 / 5, abs=0.01)


def test_ten_armed_testbed_matches_the_book():
    rates = [ten_armed(EpsilonGreedy(epsilon), runs=400).optimal[-100:].mean() for epsilon in (0, 0.01, 0.1)]
    assert rates == pytest.approx([0.35, 0.59, 0.80], abs=0.06)


def test_greedy_locks_on_to_a_worse_arm():
    curves = play(Greedy(), np.tile([1.0, 0.8], (500, 1)), 600, noise=0.4, prior=None)
    assert curves.optimal[-1] < 0.9
    assert curves.optimal[-1] == pytest.approx(curves.optimal[300], abs=0.01)


def test_greedy_breaks_ties_at_random():
    controller = Controller("abc", "greedy", seed=0, priors={"a": 2, "b": 2, "c": 1})
    chosen = [controller.select() for _ in range(400)]
    assert set(chosen) == {"a", "b"}
    assert 160 < chosen.count("a") < 240


def test_optimism_escapes_where_greedy_sticks():
    means = np.tile([1.0, 0.8], (500, 1))
    greedy, optimistic = (
        play(policy, means, 200, noise=0.3, prior=None) for policy in (Greedy(), Optimistic())
    )
    assert optimistic.optimal[-1] > greedy.optimal[-1] + 0.05


@pytest.mark.parametrize(
    ("policy", "logarithmic"), [(Ucb(), True), (Thompson(), True), (EpsilonGreedy(), False)]
)
def test_regret_grows_like_log_t(policy, logarithmic):
    regret = play(policy, np.tile([1.0, 0.7, 0.6, 0.5], (200, 1)), 3200, noise=0.15, prior=None).regret
    # A logarithm gains the same each time T is quadrupled; a line gains four times as much.
    growth = regret[800:].sum() / regret[200:800].sum()
    assert 0.5 < growth < 1.5 if logarithmic else growth > 3.5


def test_constant_alpha_beats_the_sample_mean_under_drift():
    constant, mean = (
        play(EpsilonGreedy(0.1), np.zeros((200, 10)), 2000, drift=0.03, estimator=estimator)
        .regret[-500:]
        .mean()
        for estimator in (Ewma(0.1), SampleMean())
    )
    assert constant < 0.7 * mean


@pytest.mark.parametrize(
    ("spec", "at_1000"),
    [
        ("epsilon-greedy:epsilon=0.2", 0.2),
        ("epsilon-decay:epsilon=30", 0.03),
        ("epsilon-log", 1 / math.log(1000)),
        ("epsilon-gap:c=2,gap=0.1", 0.2),
    ],
)
def test_epsilon_follows_its_schedule_within_bounds(spec, at_1000):
    rates = [make_policy(spec).rate(t) for t in (1, 2, 3, 1000)]
    assert 1 >= rates[0] >= rates[1] >= rates[2] >= rates[3] == pytest.approx(at_1000)


@pytest.mark.parametrize(
    ("gap", "horizon", "h"), [(1e-200, 10, 1), (0.1, 400, 1), (1, 1, 1), (0.2, 1000, 231)]
)
def test_h_is_derived_and_at_least_one(gap, horizon, h):
    assert ExploreThenCommit(gap=gap, horizon=horizon).h == h


def test_explore_then_commit_never_looks_again():
    controller = Controller("ab", "explore-then-commit:h=2", seed=0)
    for step in range(50):
        arm = controller.select()
        controller.update(arm, {"a": 1, "b": 2 if step < 4 else 0}[arm])
    assert (controller.pulls, controller.best) == ({"a": 2, "b": 48}, "b")


def test_q_learning_keeps_an_arm_for_each_congestion_level():
    controller = Controller("ab", "q-learning", seed=0)
    right = []
    for step in range(3000):
        speeds = {"a": 10, "b": 8} if step // 100 % 2 else {"a": 2, "b": 5}
        arm = controller.select()
        controller.update(arm, speeds[arm])
        right.append(speeds[arm] == max(speeds.values()))
    assert np.mean(right[1000:]) > 0.85


def test_a_policy_with_its_own_statistics_is_not_played_in_rows():
    with pytest.raises(InputError, match="one run at a time"):
        ten_armed(ExploreThenCommit())
