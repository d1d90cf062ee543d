"""The simulator's books balance, its worlds follow their scenarios, and a seed repeats."""

import math
from itertools import islice

import numpy as np
import pytest

from dynamiccl import simulate
from dynamiccl.bandit import POLICIES
from dynamiccl.errors import InputError
from dynamiccl.network.scenario import load_scenario, shipped_scenarios
from dynamiccl.network.sections import Noise, Workload
from dynamiccl.options import Options
from dynamiccl.plans import COLLECTIVES, Planner, wire_limit_seconds
from dynamiccl.simulation.job import SimulatedJob, noise_factors
from dynamiccl.simulation.network import share_links
from dynamiccl.simulation.results import margin
from dynamiccl.simulation.worlds import make_world
from dynamiccl.tuning.events import Measured, Probed

TRUST, SEED = "dynamiccl.simulation.baselines:TrustModel", 5


def shortened(name, steps, **workload):
    scenario = load_scenario(name)
    return scenario.model_copy(
        update={"workload": scenario.workload.model_copy(update={"steps": steps, **workload})}
    )


def replay(steps=400, drift=(), **loads):
    return {
        "replay": {"ranks": 4, "sizes": ["8 MiB"], "seconds": loads},
        "workload": {"steps": steps, "compute": "1 s"},
        "drift": list(drift),
    }


def test_baselines_of_a_replay_match_arithmetic():
    idle = {"default": [0.2], "ring": [0.1], "tree": [0.3]}
    busy = {"default": [0.5], "ring": [0.9], "tree": [0.3]}
    results = simulate(replay(400, [{"at": "45 s", "load": "busy"}], idle=idle, busy=busy), "greedy", runs=1)
    assert results.seconds(results.oracle) == pytest.approx(400 + 300 * 0.1 + 100 * 0.3)
    assert results.seconds(results.stock) == pytest.approx(400 + 300 * 0.2 + 100 * 0.5)
    # Neither of the oracle's arms is the best one to hold throughout.
    assert list(results.best_fixed.arms) == ["stock"]
    assert results.best_fixed.regret_seconds == pytest.approx(300 * 0.1 + 100 * 0.2)


def test_without_drift_regret_is_the_sum_of_pulls_times_gaps():
    results = simulate(shortened("two-racks", 300), "epsilon-greedy:epsilon=0.5", runs=2, model_error=0)
    outcome = results.policies[0]
    seconds = Planner(load_scenario("two-racks").topology()).arms("all_reduce", 8 << 20)
    gaps = {arm: use.calls * (seconds[arm] - min(seconds.values())) for arm, use in outcome.arms.items()}
    assert len(gaps) > 2
    assert sum(use.calls for use in outcome.arms.values()) == 300
    assert {arm: use.regret_seconds for arm, use in outcome.arms.items()} == pytest.approx(gaps)
    assert outcome.probing_seconds > 0
    assert outcome.regret_seconds == pytest.approx(sum(gaps.values()) + outcome.probing_seconds)


def test_the_oracle_is_near_the_wires_limit_and_not_past_it():
    results = simulate(shortened("two-racks", 10), "adaptive", runs=1, model_error=0)
    limit = wire_limit_seconds(load_scenario("two-racks").topology(), 8 << 20)
    assert limit <= results.oracle.step_seconds[0] <= 1.1 * limit


def test_the_tuner_follows_a_moving_uplink_and_no_fixed_arm_can():
    results = simulate("moving-uplink", "adaptive", runs=2)
    assert results.speedup(results.policies[0]) > 2
    assert 0 < results.policies[0].regret_seconds < results.best_fixed.regret_seconds / 2


@pytest.mark.parametrize("name", shipped_scenarios())
def test_a_world_is_its_scenario_at_every_step(name):
    scenario = shortened(name, 97)
    world = make_world(scenario, None)
    for step, state in enumerate(world.state_of_step):
        moment = step * scenario.workload.duration / 97
        assert world.topologies[state] == scenario.topology(moment)
        assert world.sizes[state] == scenario.sizes(moment)
    assert world.state_of_step[0] == 0


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_beats_one_that_ignores_its_measurements(policy):
    """With this seed, the model's favourite is not the best arm."""
    results = simulate(shortened("two-racks", 300), [policy, TRUST], seed=SEED, runs=1, model_error=0.3)
    learning, trusting = results.policies
    assert learning.regret_seconds < 0.75 * trusting.regret_seconds


@pytest.mark.parametrize("name", ["even", "two-racks"])
def test_the_default_loses_little_whether_or_not_the_model_errs(name):
    def losses(error, policies, seeds):
        results = [simulate(name, policies, seed=seed, runs=1, model_error=error) for seed in seeds]
        return np.mean(
            [[o.regret_seconds / each.oracle_seconds for o in each.policies] for each in results], 0
        )

    default, trusting = losses(0.3, ["adaptive", TRUST], range(6))
    assert default < trusting / 3
    assert losses(0, ["adaptive"], range(2))[0] < 0.015


def test_the_models_error_is_seeded_hidden_and_by_family_and_size():
    def errors(seed, state=0, nbytes=8 << 20):
        noise = Noise(model_error=0.3, model_error_every="30 s")
        world = make_world(load_scenario("two-racks").model_copy(update={"noise": noise}), seed=seed)
        arms = world.arms(nbytes, state)
        assert arms == exact.arms(nbytes, 0)
        return {
            (each.family, round(each.seconds / world.seconds(arm, nbytes, 0, state), 9))
            for arm, each in arms.items()
        }

    exact = make_world("two-racks", model_error=0)
    drawn = errors(1)
    assert len(drawn) == len(dict(drawn)) == len({share for _, share in drawn}) > 4
    assert all(0.7 <= share < 1 for _, share in drawn)
    assert drawn == errors(1)
    assert not drawn & (errors(2) | errors(1, state=1) | errors(1, nbytes=2 << 20))


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("hosts", [1, 3])
def test_every_collective_and_size_is_called_once_a_step(collective, hosts):
    network = {"hosts": hosts, "ranks_per_host": 2, "host_rate": "1 Gbit"}
    workload = {"collective": collective, "sizes": [4, "3 MiB", "4 MiB", "4 MiB"], "steps": 50}
    outcome = simulate({"network": network, "workload": workload}, "adaptive", runs=1).policies[0]
    assert sum(use.calls for use in outcome.arms.values()) == 200
    assert outcome.regret_seconds >= 0


def test_the_tuner_is_told_of_the_calls_that_ran():
    events = []
    world = make_world(shortened("two-zones", 200), None)
    made = list(SimulatedJob(world, Options(), np.random.SeedSequence(0), events.append).calls())
    told, ran = {}, {}
    for event in events:
        if isinstance(event, Measured):
            told[event.arm] = told.get(event.arm, 0) + event.nbytes
    for call in made:
        if sum(ran.values()) < sum(told.values()):  # The last untimed calls end with the job, unreported.
            ran[call.arm] = ran.get(call.arm, 0) + call.nbytes
    assert told == ran
    assert len(told) > 2
    assert next(event for event in events if isinstance(event, Probed)).topology.racks == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
    ]


def test_a_seed_repeats_whatever_else_is_compared():
    def entry(policies, seed):
        return simulate(shortened("moving-uplink", 120), policies, seed=seed, runs=2).as_dict()["policies"][
            -1
        ]

    assert entry(["thompson"], 1) == entry(["ucb", "thompson"], 1)
    assert entry(["thompson"], 1) != entry(["thompson"], 2)


def test_sweeps_cross_alpha_with_epsilon_where_it_applies():
    results = simulate(
        shortened("even", 5), ["ucb", "epsilon-greedy"], runs=1, alphas=[0.1, 0.5], epsilons=[0, 0.2]
    )
    specs = ["ucb", "epsilon-greedy:epsilon=0", "epsilon-greedy:epsilon=0.2"]
    assert [tuple(o.setting) for o in results.policies] == [(s, a) for s in specs for a in (0.1, 0.5)]


def test_alpha_reaches_the_estimator():
    idle, busy = {"default": [0.12], "ring": [0.1]}, {"default": [0.12], "ring": [0.3]}
    scenario = replay(1000, [{"at": "30 s", "load": "busy"}], idle=idle, busy=busy)
    slow, quick = simulate(scenario, "greedy", runs=2, alphas=[0.002, 0.5]).policies
    assert quick.regret_seconds < slow.regret_seconds / 2


def test_recommendations():
    def flags(ring_seconds, policies):
        return simulate(replay(idle={"default": [1.0], "ring": [ring_seconds]}), policies).flags

    careless = "epsilon-greedy:epsilon=1"
    assert flags(0.5, [careless, "greedy"]) == "--policy greedy --alpha 0.1"
    assert flags(0.999, ["greedy", "adaptive"]) == "--policy adaptive --alpha 0.1"
    assert flags(1.2, [careless]) == "--mode observe"


def test_the_interval_covers_the_true_mean_95_times_in_100():
    for runs in 2, 5, 30:
        samples = np.random.default_rng(0).normal(size=(runs, 20_000))
        assert (abs(samples.mean(axis=0)) < margin(samples)).mean() == pytest.approx(0.951, abs=0.008)


def test_noise_has_the_jitter_and_spikes_asked_for():
    factors = noise_factors(Noise(jitter=0.1, spike_chance=0.05), np.random.default_rng(0))
    logs = np.log(list(islice(factors, 50_000)))
    assert (logs > math.log(1.5)).mean() == pytest.approx(0.05, rel=0.1)
    assert logs[logs < math.log(1.5)].std() == pytest.approx(0.1, rel=0.03)


def test_flows_share_an_uplink_and_take_what_a_slow_host_leaves():
    rates = {"host_rate": ["100 Mbit", "4 Gbit", "4 Gbit", "4 Gbit"], "uplink_rate": "1 Gbit"}
    network = load_scenario({"network": {"hosts": 4, "racks": 2, **rates}}).topology()
    slow, uplink = network.uplinks[0].rate, network.uplinks[network.hosts].rate
    assert [flow.rate for flow in share_links(network, [(1, 2), (1, 3)])] == [uplink / 2] * 2
    assert [flow.rate for flow in share_links(network, [(0, 2), (1, 3)])] == [slow, uplink - slow]
    assert share_links(network, [(2, 3)]) == [(network.uplinks[2].up, network.uplinks[2].down, False)]


def test_progress_rises_to_one():
    shares = []
    simulate(shortened("two-zones", 30), ["ucb", "greedy"], runs=2, progress=shares.append)
    assert shares == sorted(shares)
    assert shares[-1] == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"policies": ["ucb", "best"]}, "unknown policy 'best'"),
        ({"policies": []}, "at least one policy"),
        ({"policies": "ucb", "epsilons": [0.1]}, "needs the policy epsilon-greedy"),
        ({"epsilons": [2]}, "epsilon=2"),
        ({"alphas": [0]}, "alpha=0"),
        ({"seed": -1}, "seed=-1"),
        ({"model_error": 1}, "model_error=1"),
        ({"runs": 0}, "runs=0"),
        ({"pace": math.nan}, "pace=nan"),
        ({"metrics_port": 70000}, "metrics_port=70000"),
        ({"scenario": shortened("even", 1_000_000), "runs": 1000}, "the limit is 100,000,000"),
    ],
)
def test_bad_settings_are_refused_before_any_run(keywords, message):
    with pytest.raises(InputError, match=message):
        simulate(**keywords, progress=pytest.fail)


def test_drift_with_too_many_combinations_is_refused():
    drift = [
        {"host": n, "contention": 0.5, "until": "1 s", "ramp": "1 s", "every": f"1.{n}3 s"} for n in range(4)
    ]
    table = {
        "network": {"hosts": 4, "host_rate": "1 Gbit"},
        "workload": Workload(steps=50_000),
        "drift": drift,
    }
    with pytest.raises(InputError, match="at most 1000 ways"):
        simulate(table)


def test_trusting_an_exact_model_loses_little():
    results = simulate(shortened("two-racks", 300), [TRUST], seed=SEED, runs=1, model_error=0)
    assert results.policies[0].regret_seconds < 0.05 * results.oracle_seconds
