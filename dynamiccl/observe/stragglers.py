"""Tells a rank that keeps the others waiting from the noise of a busy machine."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median

from dynamiccl.observe.history import History
from dynamiccl.tuning.events import Started, Waits

MIN_SHARE = 0.1
"""Of wall time spent waiting for the rank."""
MIN_RATIO = 4.0
"""Of that wait to the median wait for the other ranks."""
MIN_ROUNDS = 5
MIN_STALL_SECONDS = 10.0
"""A rank that is last in few rounds, as when it saves checkpoints, counts only if it costs this much."""


@dataclass(frozen=True)
class Straggler:
    rank: int
    host: str
    wait_seconds: float
    rounds_last: int
    period: Waits
    """The stretches in which it lagged, summed."""


def group_waits(history: History) -> Iterator[tuple[Started, Waits]]:
    """Each group's waits over the whole run, widest group first."""
    for key in sorted(history.stretches.keys() & history.members.keys(), key=lambda key: (-key[1], key)):
        yield history.members[key], _sum(history.stretches[key])


def find_stragglers(history: History) -> list[Straggler]:
    found = []
    for members, total in group_waits(history):
        periods = {member: [total] for member in _lagging(total)}
        throughout = set(periods)
        for stretch in history.stretches[members.group, len(members.ranks)]:
            for member in set(_lagging(stretch)) - throughout:
                periods.setdefault(member, []).append(stretch)
        for member, stretches in periods.items():
            period = _sum(stretches)
            rank, host = members.ranks[member], members.hosts[member]
            found.append(Straggler(rank, host, period.waits[member], period.last[member], period))
    # A rank in several groups is named once, with its longest wait.
    found.sort(key=lambda straggler: straggler.wait_seconds)
    return sorted({straggler.rank: straggler for straggler in found}.values(), key=lambda s: -s.wait_seconds)


def _lagging(period: Waits) -> Iterator[int]:
    if len(period.waits) < 2 or period.seconds <= 0:
        return
    for member, (seconds, last) in enumerate(zip(period.waits, period.last, strict=True)):
        if (
            seconds >= MIN_SHARE * period.seconds
            and (last >= max(MIN_ROUNDS, period.rounds / 3) or seconds >= MIN_STALL_SECONDS)
            and seconds >= MIN_RATIO * median(period.waits[:member] + period.waits[member + 1 :])
        ):
            yield member


def _sum(stretches: list[Waits]) -> Waits:
    total = replace(stretches[-1])
    for stretch in stretches[:-1]:
        total.absorb(stretch)
    return total
