"""Writes the best arms as the CSV that NVIDIA's example tuner and our plugin read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import isqrt
from pathlib import Path
from statistics import geometric_mean

from dynamiccl.errors import InputError
from dynamiccl.nccl.arms import ALGORITHMS, COLLECTIVES, PROTOCOLS, Arm
from dynamiccl.network.scenario import Scenario, load_scenario
from dynamiccl.tuning.profile import Profile, load_profile

# An arm must gain this much over stock on average, and may lose this much under no load.
MARGIN = 0.02


@dataclass(frozen=True)
class Rule:
    collective: str
    min_bytes: int
    max_bytes: int
    arm: Arm
    nodes: int | None
    ranks: int
    inferred: bool = False
    """The algorithm and the protocol were each measured, but not together."""


def read_rules(source: Path, load: str | None) -> list[Rule]:
    """`source` is a profile or an import. A profile is a JSON object, and TOML never opens with a brace."""
    with source.open(encoding="utf-8-sig", errors="replace") as file:
        is_profile = file.read(4096).lstrip().startswith("{")
    if not is_profile:
        return list(_replay_rules(load_scenario(source), load))
    if load is not None:
        raise InputError(f"--load is for an import, and {source} is a profile")
    return list(_profile_rules(load_profile(source)))


def _profile_rules(profile: Profile) -> Iterator[Rule]:
    """A row cannot tell apart two groups of one shape, so it is written only where they agree."""
    groups = [group for group in profile.groups if group.backend == "nccl"]
    if not groups:
        raise InputError("this profile has no NCCL group, and NCCL cannot run another backend's arms")
    best = defaultdict(set)
    for group in groups:
        for learned in group.learned:
            key = learned.collective, len(set(group.hosts)), len(group.ranks), learned.size
            best[key].add(Arm.parse(learned.best))
    for (collective, nodes, ranks, size), (arm, *others) in sorted(best.items()):
        if collective not in COLLECTIVES:
            raise InputError(f"the profile has {collective!r}; NCCL tunes {', '.join(COLLECTIVES)}")
        if arm and not others:
            yield Rule(collective, size // 2 + 1, size, arm, nodes, ranks)


def _replay_rules(scenario: Scenario, load: str | None) -> Iterator[Rule]:
    """Each measured size speaks for the sizes up to halfway to its neighbours, on a log scale."""
    replay = scenario.replay
    if replay is None:
        raise InputError("this scenario describes a network; expected one from 'dynamiccl nccl import'")
    if load is not None and load not in replay.seconds:
        raise InputError(f"--load {load!r}: expected one of {', '.join(replay.seconds)}")
    if replay.stock in ALGORITHMS + PROTOCOLS or _arm(replay.stock):
        raise InputError("there is no run of NCCL's default to compare with; import LOAD.default.txt too")
    tables = [rows for name, rows in replay.seconds.items() if load in (None, name)]
    sizes = sorted(replay.sizes)
    edges = [sizes[0] - 1, *(isqrt(small * large) for small, large in pairwise(sizes)), sizes[-1]]
    for size, (below, top) in zip(sizes, pairwise(edges), strict=True):
        i = replay.sizes.index(size)
        ratios = {name: [rows[name][i] / rows[replay.stock][i] for rows in tables] for name in tables[0]}
        if winner := _winner(ratios):
            arm, inferred = winner
            yield Rule(
                scenario.workload.collective, below + 1, top, arm, replay.nodes, replay.ranks, inferred
            )


def _winner(ratios: dict[str, list[float]]) -> tuple[Arm, bool] | None:
    """`ratios` holds each config's time over stock's, under each load."""
    mean = {name: geometric_mean(values) for name, values in ratios.items()}
    ranked = sorted(ratios, key=mean.__getitem__)
    harmless = [name for name in ranked if max(ratios[name]) <= 1 + MARGIN]
    gainful = [name for name in harmless if mean[name] < 1 - MARGIN]
    if measured := next(filter(None, map(_arm, gainful)), None):
        return measured, False
    # A row must name both. Logs often force just one, so pair the best of each if neither does harm.
    algorithm = next((name for name in harmless if name in ALGORITHMS), None)
    protocol = next((name for name in harmless if name in PROTOCOLS), None)
    if algorithm and protocol and (algorithm in gainful or protocol in gainful):
        pair = Arm(algorithm, protocol)
        if pair.name not in ratios:
            return pair, True
    return None


def _arm(name: str) -> Arm | None:
    try:
        return Arm.parse(name)
    except InputError:
        return None


def tuner_csv(rules: Sequence[Rule]) -> str:
    merged: list[Rule] = []
    for rule in rules:
        if merged and merged[-1] == replace(
            rule, min_bytes=merged[-1].min_bytes, max_bytes=rule.min_bytes - 1
        ):
            rule = replace(rule, min_bytes=merged.pop().min_bytes)
        merged.append(rule)

    lines = ["# collective,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks"]
    for rule in merged:
        if rule.inferred:
            lines.append(f"# {rule.arm.algorithm} and {rule.arm.protocol} were measured apart, not as a pair")
        # Channels are 0 and never -1: given -1, NVIDIA's example runs on a single channel.
        cells = [rule.collective.replace("_", ""), rule.min_bytes, rule.max_bytes, rule.arm.algorithm]
        cells += [rule.arm.protocol, rule.arm.channels, rule.nodes or -1, rule.ranks]
        lines.append(",".join(map(str, cells)))
    return "\n".join(lines) + "\n"
