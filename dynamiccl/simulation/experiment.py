"""`simulate`: runs each policy several times in one world, beside the baselines."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext

import numpy as np

from dynamiccl.bandit import make_policy
from dynamiccl.bandit.checks import count, number
from dynamiccl.errors import InputError
from dynamiccl.network.scenario import Source
from dynamiccl.observe import Observers
from dynamiccl.options import Options
from dynamiccl.simulation.job import Made, SimulatedJob
from dynamiccl.simulation.results import Results, Setting
from dynamiccl.simulation.scoring import Run, Scorer
from dynamiccl.simulation.world import World
from dynamiccl.simulation.worlds import make_world

DEFAULT_POLICIES = ("adaptive", "epsilon-greedy", "ucb", "thompson")
DEFAULT_RUNS = 5
MAX_RUNS = 1000
MAX_CALLS = 100_000_000
_TAKE_EPSILON = ("epsilon-greedy", "epsilon-decay")


def simulate(
    scenario: Source | None = None,
    policies: str | Sequence[str] = DEFAULT_POLICIES,
    *,
    seed: int = 0,
    runs: int = DEFAULT_RUNS,
    alphas: Sequence[float] = (Options.alpha,),
    epsilons: Sequence[float] = (),
    model_error: float | None = None,
    profile: str | os.PathLike[str] | None = None,
    log: str | os.PathLike[str] | None = None,
    metrics_port: int | None = None,
    pace: float | None = None,
    progress: Callable[[float], None] = lambda share: None,
) -> Results:
    """Compares policies on a scenario: a file, a shipped one's name, or a dict. One seed gives one result.

    Every policy runs with each of `alphas`, and those that take an ε with each of `epsilons`. `model_error`
    replaces the scenario's, and `profile` supplies a measured network. `log`, `metrics_port` and `pace`
    (simulated seconds for each real one) apply to the first run of the first policy. `progress` is told the
    share that is done.

    >>> results = simulate("two-racks", "adaptive", runs=2)
    >>> results.speedup(results.policies[0]) > 2
    True
    """
    settings = _settings([policies] if isinstance(policies, str) else policies, alphas, epsilons)
    if type(seed) is not int or seed < 0:
        raise InputError(f"seed={seed!r}: expected a whole number, 0 or more")
    runs = count("runs", runs, MAX_RUNS)
    if metrics_port is not None:
        metrics_port = count("metrics_port", metrics_port, 65535)
        pace = 1.0 if pace is None else pace  # At full speed it would be over before the first scrape.
    if pace is not None:
        pace = number("pace", pace, 0.001)
    world = make_world(scenario, profile, seed, model_error)
    calls = sum(len(world.sizes[state]) for state in world.state_of_step) * runs * len(settings)
    if calls > MAX_CALLS:
        raise InputError(f"that is {calls:,} calls over all policies and runs; the limit is {MAX_CALLS:,}")

    scorer = Scorer(world)
    outputs = Options(log=os.fspath(log) if log else None, metrics_port=metrics_port)
    runner = _Runner(world, outputs, pace, lambda done: progress(done / calls))
    seeds = np.random.SeedSequence(seed).spawn(runs)
    oracle = scorer.oracle()
    workload = world.scenario.workload
    return Results(
        scenario=world.scenario.name,
        description=world.description,
        seed=seed,
        runs=runs,
        oracle_seconds=float(oracle.step_seconds.sum()) + workload.steps * workload.compute,
        step_nbytes=np.array([sum(sizes) for sizes in world.sizes])[world.state_of_step],
        points=scorer.points,
        stock=scorer.stock(),
        best_fixed=scorer.best_fixed(),
        oracle=oracle,
        policies=[scorer.score(setting.name, runner.runs(setting, seeds), setting) for setting in settings],
    )


def _settings(policies: Sequence[str], alphas: Sequence[float], epsilons: Sequence[float]) -> list[Setting]:
    if epsilons and not any(policy in _TAKE_EPSILON for policy in policies):
        raise InputError(f"a sweep of epsilon needs the policy {' or '.join(_TAKE_EPSILON)}")
    specs = []
    for policy in policies:
        if not isinstance(policy, str):
            raise InputError(f"policy {policy!r}: expected a name, or 'package.module:Class' for your own")
        swept = [f"{policy}:epsilon={epsilon}" for epsilon in epsilons if policy in _TAKE_EPSILON]
        specs += swept or [policy]
    for spec in specs:
        make_policy(spec)  # A mistake in the last policy should not wait for the others to run.
    settings = [Setting(spec, number("alpha", alpha, 0, 1, above=True)) for spec in specs for alpha in alphas]
    if not settings:
        raise InputError("expected at least one policy and one alpha")
    return list(dict.fromkeys(settings))


class _Runner:
    """Starts jobs, of which the very first is observed and paced, and counts their calls."""

    def __init__(
        self, world: World, outputs: Options, pace: float | None, progress: Callable[[int], None]
    ) -> None:
        self._world, self._outputs, self._pace, self._progress = world, outputs, pace, progress
        self._done = 0

    def runs(self, setting: Setting, seeds: Sequence[np.random.SeedSequence]) -> Iterator[Run]:
        options = Options(policy=setting.policy, alpha=setting.alpha)
        for seed in seeds:
            first = not self._done
            with closing(Observers(self._outputs)) if first else nullcontext(lambda event: None) as sink:
                job = SimulatedJob(self._world, options, seed, sink)
                yield self._calls(job, self._pace if first else None), job.probes

    def _calls(self, job: SimulatedJob, pace: float | None) -> Iterator[Made]:
        start = time.monotonic()
        for made in job.calls():
            if pace:
                time.sleep(max(0.0, start + job.now / pace - time.monotonic()))
            self._done += 1
            self._progress(self._done)
            yield made
