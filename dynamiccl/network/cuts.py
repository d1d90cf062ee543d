"""Finds the shared links among a few ends, by trying every way to cut them in two.

A link carries the flows that cross its cut, and its rate is the most that they added up to. It *explains*
a flow if it was full, either way, during that flow's test. Each end has a link of its own. A flow that
neither end's link explains was held up by a shared one, so cuts are added, the most telling first, until
little is unexplained.
"""

from math import log

import numpy as np
from numpy.typing import NDArray

from dynamiccl.network.flows import Measure, Readings, Test, round_robin

MOST_ENDS = 12
# A link counts as full within this ratio of its rate.
FULL_RATIO = 1.3
# What a cut must explain, summed over flows. One flow each way at about half its ends' rate is too little.
LEAST_GAIN = 1.0
# A busy core can slow a flow by less than this ratio, so such a test is run again.
CLEAR_RATIO = 3.0

Side = frozenset[int]


def find_switches(ends: int, measure: Measure) -> list[Side]:
    """The ends under each switch but the root."""
    tests = [(pairs, measure(pairs)) for pairs in round_robin(range(ends))]
    readings = Readings(tests)
    alone, left = _shortfalls(readings), _fit(readings, ends)[1]
    doubtful = (alone > log(FULL_RATIO)) & (alone < log(CLEAR_RATIO / FULL_RATIO)) | (left > log(FULL_RATIO))
    for number in np.unique(readings.tests[doubtful]):
        again = tests[number][0], measure(tests[number][0])
        tests[number] = max(tests[number], again, key=_speed)  # noise only lowers a rate
    return _rooted(_fit(Readings(tests), ends)[0], ends)


def _speed(test: Test) -> float:
    return sum(log(flow.rate) for flow in test[1])


def _shortfalls(readings: Readings) -> NDArray:
    """For each flow, the log of how far from full its ends' own links were."""
    loads = readings.loads(np.arange(max(readings.sources) + 1))
    shares = loads.max(axis=0) / loads.max(axis=(0, 2))[:, None]
    fullness = np.maximum(shares[readings.sources, readings.tests], shares[readings.sinks, readings.tests])
    return _shortfall(fullness) * ~readings.limited


def _shortfall(fullness: NDArray) -> NDArray:
    return -np.log(np.clip(fullness * FULL_RATIO, 1e-9, 1))


def _fit(readings: Readings, ends: int) -> tuple[list[Side], NDArray]:
    """One side of each cut, and what is left unexplained of each flow."""
    sides = (np.arange(1 << ends - 1)[:, None] >> np.arange(ends) & 1).astype(bool)
    sides = sides[(sides.sum(axis=1) > 1) & (sides.sum(axis=1) < ends - 1)]
    in_test = readings.tests[:, None] == np.arange(readings.count)
    out, into = (
        sides[:, readings.sources] & ~sides[:, readings.sinks],
        sides[:, readings.sinks] & ~sides[:, readings.sources],
    )
    loads = np.array([(crossing * readings.rates) @ in_test for crossing in (out, into)])
    fullness = (loads / loads.max(axis=2, keepdims=True)).max(axis=0)[:, readings.tests]
    shortfalls, alone = _shortfall((out | into) * fullness), _shortfalls(readings)

    def left(cuts: list[int]) -> NDArray:
        return np.min([alone, *shortfalls[cuts]], axis=0)

    chosen: list[int] = []
    fits = np.ones(len(sides), bool)
    while (gains := fits * np.maximum(0, left(chosen) - shortfalls).sum(axis=1)).max(initial=0) > LEAST_GAIN:
        chosen.append(int(gains.argmax()))
        # In a tree, no two cuts cross. The last end is on the far side of all.
        cut = sides[chosen[-1]]
        fits &= ~((sides & cut).any(axis=1) & (sides & ~cut).any(axis=1) & (~sides & cut).any(axis=1))
    for number in list(chosen):  # later ones may explain all that it did
        others = [each for each in chosen if each != number]
        chosen = others if (left(others) - left(chosen)).sum() <= LEAST_GAIN else chosen
    return [frozenset(np.flatnonzero(side).tolist()) for side in sides[chosen]], left(chosen)


def _rooted(cuts: list[Side], ends: int) -> list[Side]:
    """Cuts say nothing of which way is up, so the root is put in the middle of the tree."""
    nodes = [frozenset([end]) for end in range(ends)] + sorted(cuts, key=len) + [frozenset(range(ends))]
    joined: dict[int, set[int]] = {node: set() for node in range(len(nodes))}
    for node, side in enumerate(nodes[:-1]):
        above = next(other for other in range(node + 1, len(nodes)) if side < nodes[other])
        joined[node].add(above)
        joined[above].add(node)
    # Of two racks in series with the rest, only the slower uplink shows. Ends between switches are the other.
    for switch in range(ends, len(nodes)):
        own = {node for node in joined[switch] if node < ends}
        if len(own) > 1 and len(joined[switch] - own) > 1:
            rack = len(joined)
            joined[rack], joined[switch] = own | {switch}, joined[switch] - own | {rack}
            joined |= {end: {rack} for end in own}
    under, switches = {node: frozenset([node] * (node < ends)) for node in joined}, []
    while len(joined) > 2:
        for leaf in [node for node in joined if len(joined[node]) == 1]:
            (above,) = joined.pop(leaf)
            joined[above].remove(leaf)
            under[above] |= under[leaf]
            switches.append(under[leaf])
    switches += [under[node] for node in joined if len(joined) == 2]
    return [side for side in switches if len(side) > 1]
