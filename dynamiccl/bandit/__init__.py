"""Bandit policies, estimators and the controller that runs them."""

from dynamiccl.bandit.adaptive import Adaptive
from dynamiccl.bandit.controller import Controller
from dynamiccl.bandit.epsilon_greedy import (
    DecayingEpsilonGreedy,
    EpsilonGreedy,
    GapEpsilonGreedy,
    LogEpsilonGreedy,
)
from dynamiccl.bandit.estimators import Estimator, Ewma, SampleMean
from dynamiccl.bandit.explore_then_commit import ExploreThenCommit
from dynamiccl.bandit.greedy import Greedy
from dynamiccl.bandit.ledger import Ledger
from dynamiccl.bandit.optimistic import Optimistic
from dynamiccl.bandit.policy import Policy, ScoringPolicy
from dynamiccl.bandit.q_learning import QLearning
from dynamiccl.bandit.registry import POLICIES, make_policy
from dynamiccl.bandit.thompson import Thompson
from dynamiccl.bandit.ucb import Ucb

__all__ = [
    "POLICIES",
    "Adaptive",
    "Controller",
    "DecayingEpsilonGreedy",
    "EpsilonGreedy",
    "Estimator",
    "Ewma",
    "ExploreThenCommit",
    "GapEpsilonGreedy",
    "Greedy",
    "Ledger",
    "LogEpsilonGreedy",
    "Optimistic",
    "Policy",
    "QLearning",
    "SampleMean",
    "ScoringPolicy",
    "Thompson",
    "Ucb",
    "make_policy",
]
