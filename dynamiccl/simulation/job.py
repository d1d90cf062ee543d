"""A simulated job. It stands where the runtime does: it makes calls, times them, and obeys the tuner."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dynamiccl.network.sections import Noise
from dynamiccl.options import Options
from dynamiccl.simulation.world import World
from dynamiccl.tuning.events import Probed, Sink, Started
from dynamiccl.tuning.messages import Call, Key, Report, Span
from dynamiccl.tuning.surveyor import Surveyor
from dynamiccl.tuning.tuner import FIRST, Tuner

GROUP = "world"
# What the tuner is told that a round costs, which sets how often it holds one. Rounds run in the background.
ROUND_SECONDS = 1e-3


class Made(NamedTuple):
    """A call that the job made. Its seconds are true ones: noise touches only what the tuner sees."""

    step: int
    nbytes: int
    arm: str
    seconds: float


@dataclass(frozen=True)
class _Menu:
    world: World
    planned: int

    def arms(self, collective: str, nbytes: int) -> dict[str, float]:
        return self.world.arms(nbytes, self.planned)


class Job:
    def __init__(self, world: World, options: Options, seed: np.random.SeedSequence, sink: Sink) -> None:
        self.now = 0.0
        self.probes: list[tuple[int, float]] = []
        """The step and the seconds of each."""
        self._world, self._sink = world, sink
        rng = np.random.default_rng(seed)
        self._tuner = Tuner(GROUP, options, sink, seed=int(rng.integers(2**32)))
        self._surveyor = Surveyor(self._tuner, len(set(world.hosts)))
        self._noise = noise_factors(world.scenario.noise, rng)
        self._schedule = self._calls_due()
        self._step = self._planned = 0

    def calls(self) -> Iterator[Made]:
        """Runs the job, one call at a time."""
        world, tuner = self._world, self._tuner
        ranks = tuple(range(len(world.hosts)))
        self._sink(Started(0.0, GROUP, ranks, world.hosts, "simulated", "tune", tuner.options.policy))
        probing = world.probe(0) is not None
        if not probing:
            tuner.offer(_Menu(world, 0))
        decision = FIRST
        tail: list[Call] = []
        while window := (yield from self._span(decision.window, decision.arms, decision.default)):
            untimed = [Call(*call[:2]) for call in tail]
            tuner.learn(Report(self.now, window, untimed, (0.0,) * len(ranks), ROUND_SECONDS))
            due = probing and self._surveyor.due(self.now)
            # A probe needs the links to itself, so it waits for a round that no tail runs beside.
            if due and not decision.tail.calls:
                self._probe()
                due = False
            following = tuner.decide(no_tail=due)
            tail = yield from self._span(decision.tail, decision.best, decision.default)
            decision = following

    def _calls_due(self) -> Iterator[int]:
        for self._step, state in enumerate(self._world.state_of_step):  # noqa: B020
            self.now += self._world.scenario.workload.compute
            yield from self._world.sizes[state]

    def _span(self, span: Span, arms: dict[Key, str], default: str) -> Generator[Made, None, list[Call]]:
        world = self._world
        calls: list[Call] = []
        sent = 0
        while len(calls) < span.calls and sent < span.nbytes and (nbytes := next(self._schedule, 0)):
            call = Call(world.scenario.workload.collective, nbytes)
            arm = arms.get(call.key, default)
            seconds = world.seconds(arm, nbytes, self._planned, world.state_of_step[self._step])
            start, self.now = self.now, self.now + seconds * next(self._noise)
            calls.append(Call(call.collective, nbytes, start, self.now))
            sent += nbytes
            yield Made(self._step, nbytes, arm, seconds)
            if call.key not in arms:
                break
        return calls

    def _probe(self) -> None:
        state = self._world.state_of_step[self._step]
        probe = self._world.probe(state)
        assert probe
        self.now += probe.seconds
        self.probes.append((self._step, probe.seconds))
        self._sink(Probed(self.now, GROUP, *probe))
        if self._surveyor.record(self.now, probe.topology, probe.seconds):
            self._planned = state
            self._tuner.offer(_Menu(self._world, state))


def noise_factors(noise: Noise, rng: np.random.Generator, batch: int = 4096) -> Iterator[float]:
    """What each call's time is multiplied by. The n-th call of every policy meets the same luck."""
    while True:
        spikes = np.where(rng.random(batch) < noise.spike_chance, rng.uniform(*noise.spike_factor, batch), 1)
        yield from (rng.lognormal(0, noise.jitter, batch) * spikes).tolist()
