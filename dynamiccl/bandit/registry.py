"""Policies by name, and the specs that name them in a flag or a variable."""

import inspect
import pkgutil
from ast import literal_eval
from typing import Any

from dynamiccl.bandit.adaptive import Adaptive
from dynamiccl.bandit.epsilon_greedy import (
    DecayingEpsilonGreedy,
    EpsilonGreedy,
    GapEpsilonGreedy,
    LogEpsilonGreedy,
)
from dynamiccl.bandit.explore_then_commit import ExploreThenCommit
from dynamiccl.bandit.greedy import Greedy
from dynamiccl.bandit.optimistic import Optimistic
from dynamiccl.bandit.policy import Policy
from dynamiccl.bandit.q_learning import QLearning
from dynamiccl.bandit.thompson import Thompson
from dynamiccl.bandit.ucb import Ucb
from dynamiccl.errors import InputError

POLICIES: dict[str, type[Policy]] = {
    "adaptive": Adaptive,
    "greedy": Greedy,
    "epsilon-greedy": EpsilonGreedy,
    "epsilon-decay": DecayingEpsilonGreedy,
    "epsilon-log": LogEpsilonGreedy,
    "epsilon-gap": GapEpsilonGreedy,
    "optimistic": Optimistic,
    "explore-then-commit": ExploreThenCommit,
    "ucb": Ucb,
    "thompson": Thompson,
    "q-learning": QLearning,
}


def make_policy(spec: str | Policy) -> Policy:
    """A policy from a name or `package.module:Class`, with `:key=value,key=value` after either.

    >>> make_policy("epsilon-greedy:epsilon=0.05").epsilon
    0.05
    """
    if isinstance(spec, Policy):
        return spec
    if not isinstance(spec, str):
        raise InputError(f"policy {spec!r}: expected a name or an instance of dynamiccl.bandit.Policy")
    name, settings = spec, ""
    if "=" in spec and ":" in spec:
        name, _, settings = spec.partition("=")[0].rpartition(":")
        settings = spec[len(name) + 1 :]
    kind = _find(name.strip())
    try:
        return kind(**_keywords(kind, settings))
    except (TypeError, ValueError) as error:
        raise InputError(f"policy {spec!r}: {error}") from None


def _find(name: str) -> type[Policy]:
    if name in POLICIES:
        return POLICIES[name]
    module, colon, _ = name.partition(":")
    if module in POLICIES:
        raise InputError(f"policy {name!r}: expected {module}:key=value")
    if not colon:
        raise InputError(f"unknown policy {name!r}; use {', '.join(POLICIES)}, or package.module:Class")
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"policy {name!r}: {error}; the built-in ones are {', '.join(POLICIES)}") from None
    if not (isinstance(kind, type) and issubclass(kind, Policy)):
        raise InputError(f"policy {name!r}: expected a subclass of dynamiccl.bandit.Policy")
    return kind


def _keywords(kind: type[Policy], settings: str) -> dict[str, Any]:
    keywords = {}
    for setting in filter(str.strip, settings.split(",")):
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals or key in keywords:
            raise InputError(f"at {setting!r}, expected key=value, with each key once")
        try:
            keywords[key] = literal_eval(text)
        except (SyntaxError, ValueError):
            keywords[key] = text
    signature = inspect.signature(kind)
    try:
        signature.bind(**keywords)
    except TypeError as error:
        raise InputError(f"{error}; it takes {', '.join(signature.parameters) or 'no parameters'}") from None
    return keywords
