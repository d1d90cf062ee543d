"""Holds every call of a run against the oracle, and plays the baselines that need no tuner."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from dynamiccl.plans import STOCK
from dynamiccl.simulation.job import Made
from dynamiccl.simulation.results import ArmUse, Score, Setting
from dynamiccl.simulation.world import World

MOST_POINTS = 1000

Run = tuple[Iterable[Made], Sequence[tuple[int, float]]]
"""A run's calls, and the step and seconds of its probes, which are known once the calls have been made."""


class Scorer:
    def __init__(self, world: World) -> None:
        self._world = world
        self._least = [
            {nbytes: world.least_seconds(nbytes, state) for nbytes in sizes}
            for state, sizes in enumerate(world.sizes)
        ]
        self._steps = len(world.state_of_step)
        self.points = np.unique(np.linspace(1, self._steps, MOST_POINTS).round().astype(int))

    def score(self, name: str, runs: Iterable[Run], setting: Setting | None = None) -> Score:
        calls: Counter[str] = Counter()
        lost: dict[str, float] = defaultdict(float)
        curves: list[np.ndarray] = []
        probing_seconds = 0.0
        step_seconds, step_arms = [0.0] * self._steps, [""] * self._steps
        largest = [max(sizes) for sizes in self._world.sizes]
        for made, probes in runs:
            regret = [0.0] * self._steps
            for step, nbytes, arm, seconds in made:
                state = self._world.state_of_step[step]
                gap = seconds - self._least[state][nbytes]
                regret[step] += gap
                lost[arm] += gap
                calls[arm] += 1
                if not curves:
                    step_seconds[step] += seconds
                    if nbytes == largest[state]:
                        step_arms[step] = arm
            for step, seconds in probes:
                regret[step] += seconds
                probing_seconds += seconds
            curves.append(np.cumsum(regret)[self.points - 1])
        count = len(curves)
        by_regret = sorted(calls, key=lambda arm: -lost[arm])
        arms = {arm: ArmUse(calls[arm] / count, lost[arm] / count) for arm in by_regret}
        return Score(
            name, setting, np.array(curves), arms, probing_seconds / count, np.array(step_seconds), step_arms
        )

    def oracle(self) -> Score:
        made = (Made(step, nbytes, "", self._least[state][nbytes]) for step, state, nbytes in self._calls())
        return replace(self.score("oracle", [(made, ())]), arms={})

    def stock(self) -> Score:
        return self._fixed(STOCK, defaultdict(lambda: STOCK))

    def best_fixed(self) -> Score:
        """For each size, the one arm that is best in hindsight, planned at the start and never again."""
        world = self._world
        totals: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for state, steps in Counter(world.state_of_step).items():
            for nbytes in world.sizes[state]:
                for arm in world.arms(nbytes, 0):
                    totals[nbytes][arm] += steps * world.seconds(arm, nbytes, 0, state)
        best = {nbytes: min(seconds, key=seconds.__getitem__) for nbytes, seconds in totals.items()}
        return self._fixed("best fixed arm", best)

    def _fixed(self, name: str, arms: Mapping[int, str]) -> Score:
        made = (
            Made(step, nbytes, arms[nbytes], self._world.seconds(arms[nbytes], nbytes, 0, state))
            for step, state, nbytes in self._calls()
        )
        return self.score(name, [(made, ())])

    def _calls(self) -> Iterator[tuple[int, int, int]]:
        for step, state in enumerate(self._world.state_of_step):
            for nbytes in self._world.sizes[state]:
                yield step, state, nbytes
