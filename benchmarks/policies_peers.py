"""river's and SMPyBandits' policies, and the grid of settings over which each is tuned."""

import contextlib
import io
import itertools
import random

import numpy as np
import scipy.special
from river import bandit, proba, stats, utils

# SMPyBandits imports this function by a name that SciPy has dropped, and prints as it loads.
scipy.special.btdtri = scipy.special.betaincinv
with contextlib.redirect_stdout(io.StringIO()):
    from SMPyBandits import Policies


def river(build):
    def start(arms, steps, seed, **settings):
        policy, ids = build(seed=seed, **settings), list(range(arms))
        return lambda: policy.pull(ids), policy.update

    return start


def smpy(build):
    def start(arms, steps, seed, **settings):
        random.seed(seed)
        np.random.seed(seed)
        policy = build(arms, steps, **settings)
        policy.startGame()
        # Its rewards must lie in [0, 1]; the divisor leaves room for noise.
        return policy.choice, lambda arm, reward: policy.getReward(arm, min(1.0, reward / 1.2))

    return start


def river_epsilon(seed, epsilon, fading):
    return bandit.EpsilonGreedy(epsilon, reward_obj=stats.EWMean(fading), burn_in=1, seed=seed)


def river_ucb(seed, delta, fading):
    return bandit.UCB(delta, reward_obj=stats.EWMean(fading), seed=seed)


def river_thompson(seed, window):
    return bandit.ThompsonSampling(utils.Rolling(proba.Gaussian, window_size=window), burn_in=3, seed=seed)


def river_exp3(seed, gamma):
    return bandit.Exp3(gamma, seed=seed)


def ucb_with(alpha):
    return lambda arms, *args, **kwargs: Policies.UCBalpha(arms, alpha=alpha)


def discounted(arms, steps, **settings):
    policy = Policies.DiscountedUCB(arms, **settings)
    # It keeps these discounted counts as integers, which cripples it.
    policy.discounted_pulls = np.zeros(arms)
    return policy


def cusum(arms, steps, alpha, threshold, every_arm):
    policy = Policies.CUSUM_IndexPolicy(
        arms,
        steps,
        4,
        min_number_of_observation_between_change_point=20,
        per_arm_restart=not every_arm,
        policy=ucb_with(alpha),
        epsilon=0.05,
        lazy_detect_change_only_x_steps=10,
    )
    policy.threshold_h, policy.proba_random_exploration = threshold, 0.01
    return policy


class Monitored(Policies.Monitored_IndexPolicy):
    def detect_change(self, arm):
        # It returns a pair, which its own caller takes for true, and so restarts after every window.
        verdict = super().detect_change(arm)
        return verdict and verdict[0]


def monitored(arms, steps, alpha, w, b):
    return Monitored(arms, horizon=steps, w=w, b=b * w, gamma=0.01, policy=ucb_with(alpha))


PEERS = {
    "river EpsilonGreedy": (
        river(river_epsilon),
        {"epsilon": [0, 0.003, 0.01, 0.03, 0.06], "fading": [0.05, 0.1, 0.3, 0.6]},
    ),
    "river UCB": (
        river(river_ucb),
        {"delta": [0.005, 0.015, 0.03, 0.06, 0.1, 0.15, 0.25], "fading": [0.05, 0.1, 0.2, 0.4, 0.6]},
    ),
    "river ThompsonSampling": (river(river_thompson), {"window": [3, 5, 20]}),
    "river Exp3": (river(river_exp3), {"gamma": [0.05, 0.2]}),
    "SMPyBandits SWUCB": (
        smpy(lambda arms, steps, **settings: Policies.SWUCB(arms, **settings)),
        {"tau": [300, 600], "alpha": [0.0003, 0.001, 0.005]},
    ),
    "SMPyBandits DiscountedUCB": (
        smpy(discounted),
        {"gamma": [0.9, 0.97, 0.99], "alpha": [0.0005, 0.003, 0.02]},
    ),
    "SMPyBandits DiscountedThompson": (
        smpy(lambda arms, steps, **settings: Policies.DiscountedThompson(arms, **settings)),
        {"gamma": [0.99, 0.999]},
    ),
    "SMPyBandits UCBalpha": (
        smpy(lambda arms, steps, **settings: Policies.UCBalpha(arms, **settings)),
        {"alpha": [0.005, 0.02, 0.1]},
    ),
    "SMPyBandits CUSUM": (
        smpy(cusum),
        {"alpha": [0.003, 0.01, 0.03], "threshold": [1, 2, 3, 5], "every_arm": [False, True]},
    ),
    "SMPyBandits Monitored": (
        smpy(monitored),
        {"alpha": [0.003, 0.01, 0.03], "w": [20, 60], "b": [0.05, 0.08, 0.14]},
    ),
}


def grid(peer):
    values = PEERS[peer][1]
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]
