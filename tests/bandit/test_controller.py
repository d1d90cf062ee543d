"""The controller's contract, for every policy."""

import doctest
import json
import math
import pkgutil
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest

import dynamiccl.bandit
from dynamiccl.bandit import POLICIES, Controller, Policy, SampleMean, Ucb, make_policy
from dynamiccl.errors import InputError

SPEEDS = {"stock": 4.0, "ring": 9.0, "tree": 6.0, "star": 0.0}
every_policy = pytest.mark.parametrize("policy", POLICIES)


def drive(controller, steps, seed=0, scale=1.0, batch=1, noise=0.1):
    """The arms chosen. Halfway through, the best arm slows down."""
    rng = np.random.default_rng(seed)
    chosen = []
    while len(chosen) < steps:
        arms = [controller.select() for _ in range(batch)]
        for arm in arms:
            slowdown = 3 if arm == "ring" and len(chosen) > steps / 2 else 1
            controller.update(arm, scale * SPEEDS[arm] * rng.lognormal(0, noise) / slowdown)
        chosen += arms
    return chosen


class Turns(Policy):
    def __init__(self, stride=1):
        self.stride, self.turn = stride, 0

    def select(self, among):
        self.turn += self.stride
        return among[self.turn % len(among)]


@every_policy
def test_estimates_are_a_plain_ewma(policy):
    controller = Controller("ab", policy, alpha=0.25, priors={"a": 1e18, "b": 7})
    for throughput in (100, 200, 0):
        controller.update("a", throughput)
    assert controller.estimates == {"a": 93.75, "b": 7}
    assert controller.pulls == {"a": 3, "b": 0}


@every_policy
def test_updates_alone_follow_a_step_at_the_rate_alpha(policy):
    controller = Controller("ab", policy, alpha=0.2)
    for throughput in [100] * 50 + [200] * 5:
        controller.update("a", throughput)
    assert controller.estimates["a"] == pytest.approx(200 - 100 * 0.8**5)


def test_a_new_prior_replaces_no_measurement_and_a_forgotten_arm_starts_again():
    controller = Controller("ab", priors={"a": 1, "b": 1})
    controller.update("a", 5)
    controller.set_priors({"a": 9, "b": 2})
    assert controller.estimates == {"a": 5, "b": 2}
    controller.forget("a")
    controller.update("a", 7)
    assert (controller.estimates["a"], controller.pulls["a"]) == (7, 1)


def test_an_estimator_replaces_the_ewma():
    controller = Controller("a", estimator=SampleMean())
    for throughput in (1, np.float32(2), 6):
        controller.update("a", throughput)
    assert controller.estimates == {"a": 3}


@every_policy
@pytest.mark.parametrize("batch", [1, 10])
def test_it_comes_to_prefer_the_best_arm(policy, batch):
    chosen = drive(Controller(SPEEDS, policy, seed=1), 600, batch=batch)
    assert chosen[100:300].count("ring") > 140


@every_policy
@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("scale", [1e-9, 1000])
def test_the_unit_does_not_change_choices(policy, scale, noise):
    def choices(scale):
        priors = {"stock": 5 * scale, "tree": 5.5 * scale}
        return drive(Controller(SPEEDS, policy, seed=2, priors=priors), 400, scale=scale, noise=noise)

    assert choices(1) == choices(scale)


@every_policy
@pytest.mark.parametrize("steps", [0, 2, 150])
def test_a_restored_controller_continues_identically(policy, steps):
    first = Controller(SPEEDS, policy, seed=3, priors={"ring": 5})
    drive(first, steps)
    first.select()
    state = first.state_dict()
    text = json.dumps(state, allow_nan=False)
    expected = drive(first, 200, seed=1)
    assert state == json.loads(text)
    second = Controller(SPEEDS, policy, seed=4)
    second.load_state_dict(json.loads(text))
    assert drive(second, 200, seed=1) == expected
    assert second.state_dict() == first.state_dict()


@pytest.mark.parametrize(
    "damage",
    [{"version": 0}, {"arms": ["x"]}, {"policy": "Ucb"}, {"means": [1]}, {"rng": {}}, {"policy_state": {}}],
)
def test_a_state_that_does_not_fit_changes_nothing(damage):
    controller = Controller(SPEEDS)
    state = controller.state_dict() | damage
    drive(controller, 20)
    before = controller.state_dict()
    with pytest.raises(InputError, match="cannot restore"):
        controller.load_state_dict(state)
    assert controller.state_dict() == before


@every_policy
def test_any_order_of_calls_stays_among_the_allowed_arms(policy):
    rng = np.random.default_rng(5)
    arms = [None, 1, "b", (2, 3), frozenset()]
    controller = Controller(arms, policy, seed=5, priors={1: 0, "b": 3})
    for _ in range(1000):
        among = [arm for arm in arms if rng.random() < 0.6] or arms
        assert controller.select(among) in among
        for index in rng.integers(len(arms), size=rng.integers(3)):
            controller.update(arms[index], rng.choice([0, 1, 1, 1.1, 3, 1e-200, 1e200]))
        assert controller.best in arms


@every_policy
def test_untried_arms_take_turns_while_feedback_is_late(policy):
    controller = Controller(SPEEDS, policy, seed=6)
    assert {controller.select() for _ in SPEEDS} == set(SPEEDS)


@every_policy
def test_one_arm_with_no_throughput(policy):
    assert drive(Controller(["star"], policy), 20) == ["star"] * 20


@pytest.mark.parametrize(
    ("arm", "throughput", "message"),
    [
        ("mesh", 1, "unknown arm 'mesh'"),
        ([], 1, "unknown arm"),
        *[("ring", bad, "throughput=") for bad in (math.nan, math.inf, -1.0, "3", None, 10**400)],
    ],
)
def test_a_bad_update_changes_nothing(arm, throughput, message):
    controller = Controller(SPEEDS)
    drive(controller, 10)
    before = controller.state_dict()
    with pytest.raises(InputError, match=message):
        controller.update(arm, throughput)
    assert controller.state_dict() == before


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        *[({"alpha": bad}, r"alpha=.*\(0, 1\]") for bad in (0, 1.1, math.nan)],
        ({"arms": []}, "at least one"),
        ({"arms": "aa"}, "none twice"),
        ({"arms": [[]]}, "hashable"),
        ({"priors": {"z": 1}}, "unknown arm"),
        ({"priors": {"a": -1}}, "priors"),
        ({"estimator": 0.1}, "estimator"),
        ({"policy": Ucb}, "instance"),
        ({"policy": "ubc"}, "adaptive, greedy"),
        ({"policy": "ucb:0.3"}, "key=value"),
        ({"policy": "ucb:c=1,c=2"}, "once"),
        ({"policy": "ucb:k=1"}, "it takes c"),
        ({"policy": "ucb:c=much"}, "expected a number"),
        ({"policy": "epsilon-greedy:epsilon=2"}, r"\[0, 1\]"),
        ({"policy": "explore-then-commit:h=1.5"}, "whole"),
        ({"policy": "explore-then-commit:gap=0.1"}, "horizon"),
        ({"policy": "no_such_module:Mine"}, "no_such_module"),
        ({"policy": "json:JSONDecoder"}, "subclass"),
    ],
)
def test_bad_settings_are_named(keywords, message):
    with pytest.raises(InputError, match=message):
        Controller(**{"arms": "ab"} | keywords)


@pytest.mark.parametrize("among", [[], ["z"]])
def test_among_must_name_arms(among):
    with pytest.raises(InputError):
        Controller("ab").select(among)


def test_a_policy_of_ones_own_by_object_or_by_spec():
    for policy in (Turns(stride=2), f"{__name__}:Turns:stride=2"):
        controller = Controller("abc", policy)
        assert [controller.select() for _ in range(3)] == ["c", "b", "a"]


def test_a_spec_takes_several_parameters():
    policy = make_policy("q-learning: k=0.5, levels=4")
    assert (policy.k, policy.levels) == (0.5, 4)


@every_policy
def test_controllers_given_one_policy_object_do_not_share_state(policy):
    shared = make_policy(policy)
    first, second = Controller(SPEEDS, shared, seed=7), Controller(SPEEDS, shared, seed=7)
    assert drive(first, 100) == drive(second, 100)


def test_torch_is_not_imported():
    code = "import sys, dynamiccl; dynamiccl.Controller('ab').select(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_docstring_examples():
    modules = pkgutil.iter_modules(dynamiccl.bandit.__path__, "dynamiccl.bandit.")
    results = [doctest.testmod(import_module(module.name)) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
