"""A simulated job. It stands where the runtime does: it makes calls, times them, and obeys the tuner."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dynamiccl.debug import logger
from dynamiccl.network.sections import Noise
from dynamiccl.options import Options
from dynamiccl.plans.candidates import Candidate
from dynamiccl.simulation.world import World
from dynamiccl.tuning.budget import Budget
from dynamiccl.tuning.events import Probed, Sink, Started
from dynamiccl.tuning.intervals import Batch, Decision, Intervals
from dynamiccl.tuning.reports import Report
from dynamiccl.tuning.tuner import Tuner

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
class _Planned:
    world: World
    state: int

    def candidates(self, collective: str, nbytes: int) -> dict[str, Candidate]:
        return self.world.arms(nbytes, self.state)


class SimulatedJob:
    def __init__(self, world: World, options: Options, seed: np.random.SeedSequence, sink: Sink) -> None:
        self.now = 0.0
        self.probes: list[tuple[int, float]] = []
        """The step and the seconds of each."""
        self._world, self._options, self._sink = world, options, sink
        rng = np.random.default_rng(seed)
        self._tuner = Tuner(GROUP, options, sink, Budget(), len(set(world.hosts)), int(rng.integers(2**32)))
        self._noise = noise_factors(world.scenario.noise, rng)
        self._planned = 0

    def calls(self) -> Iterator[Made]:
        """Runs the job, one call at a time."""
        world, workload, intervals = self._world, self._world.scenario.workload, Intervals()
        ranks = tuple(range(len(world.hosts)))
        self._sink(Started(0.0, GROUP, ranks, world.hosts, "simulated", "tune", self._options.policy))
        if not world.probe(0):
            self._tuner.offer(_Planned(world, 0))
        for step, state in enumerate(world.state_of_step):
            self.now += workload.compute
            for nbytes in world.sizes[state]:
                intervals.ready()  # always, since a round takes no time
                arm, batch, sample = intervals.place(workload.collective, nbytes)
                seconds = world.seconds(arm, nbytes, intervals.setup or 0, state)
                start, self.now = self.now, self.now + seconds * next(self._noise)
                if sample:
                    sample.start, sample.finish = start, self.now
                yield Made(step, nbytes, arm, seconds)
                if batch.closed:
                    intervals.deliver(self._round(batch, step), self._planned)

    def _round(self, batch: Batch, step: int) -> Decision:
        tuner, state, waits = self._tuner, self._world.state_of_step[step], (0.0,) * len(self._world.hosts)
        tuner.learn(Report(self.now, batch.calls, batch.timed, waits, ROUND_SECONDS))
        probe = self._world.probe(state) if (reason := tuner.probe_due()) else None
        # A probe needs the links to itself, so it waits for a round during which no call runs.
        if probe and batch.paused:
            logger.debug("%s: probing, because %s", GROUP, reason)
            self.now += probe.seconds
            self.probes.append((step, probe.seconds))
            if tuner.record_map(Probed(self.now, GROUP, *probe)):
                self._planned = state
                tuner.offer(_Planned(self._world, state))
        return tuner.decide(pause=bool(probe) and not batch.paused)


def noise_factors(noise: Noise, rng: np.random.Generator, batch: int = 4096) -> Iterator[float]:
    """What each call's time is multiplied by. The n-th call of every policy meets the same luck."""
    while True:
        spikes = np.where(rng.random(batch) < noise.spike_chance, rng.uniform(*noise.spike_factor, batch), 1)
        yield from (rng.lognormal(0, noise.jitter, batch) * spikes).tolist()
