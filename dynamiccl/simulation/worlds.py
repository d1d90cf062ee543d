"""Makes the world that a scenario, a job's profile, or the two together describe."""

import os
from pathlib import Path

from dynamiccl.bandit.checks import number
from dynamiccl.errors import InputError
from dynamiccl.network.scenario import Scenario, Source, load_scenario
from dynamiccl.network.sections import MAX_MODEL_ERROR, MAX_RANKS, Workload
from dynamiccl.network.topology import Topology
from dynamiccl.simulation.network import NetworkWorld
from dynamiccl.simulation.replay import ReplayWorld
from dynamiccl.simulation.world import World
from dynamiccl.tuning.profile import GroupProfile, load_profile

DEFAULT_SCENARIO = "moving-uplink"


def make_world(
    source: Source | None,
    profile: str | os.PathLike[str] | None = None,
    seed: int = 0,
    model_error: float | None = None,
) -> World:
    """`model_error` replaces the scenario's own, and `seed` draws the errors."""
    if profile is not None:
        scenario, topology = _measured(source, Path(profile))
    else:
        scenario = load_scenario(DEFAULT_SCENARIO if source is None else source)
        if scenario.replay:
            return ReplayWorld(scenario, scenario.replay)
        assert scenario.network
        topology = scenario.network.topology()
    if model_error is not None:
        noise = scenario.noise.model_copy(
            update={"model_error": number("model_error", model_error, 0, MAX_MODEL_ERROR)}
        )
        scenario = scenario.model_copy(update={"noise": noise})
    return NetworkWorld(scenario, topology, seed)


def _measured(source: Source | None, path: Path) -> tuple[Scenario, Topology]:
    """The network of the profile's largest group, with the scenario's workload and drift if there is one."""
    groups = [group for group in load_profile(path).groups if group.topology]
    if not groups:
        raise InputError(
            f"{path}: it holds no network; only a Gloo job that ran long enough to probe saves one"
        )
    group = max(groups, key=lambda group: len(group.ranks))
    topology = group.topology
    assert topology
    if topology.size > MAX_RANKS:
        raise InputError(f"{path}: expected at most {MAX_RANKS} ranks, got {topology.size}")
    if source is None:
        scenario = Scenario.model_construct(version=1, name=path.name, workload=_workload(group, path))
        return scenario, topology
    scenario = load_scenario(source)
    if scenario.replay:
        raise InputError(f"{scenario.name}: a replay has no network for the profile's to replace")
    try:
        scenario.check_links(topology.hosts, topology.root - topology.hosts)
    except ValueError as error:
        raise InputError(f"{scenario.name} on the network of {path}: {error}") from None
    return scenario.model_copy(update={"name": f"{scenario.name} on {path.name}"}), topology


def _workload(group: GroupProfile, path: Path) -> Workload:
    """One call at each size of the collective that carried the job's largest message."""
    if not group.learned:
        return Workload()
    collective = max(group.learned, key=lambda entry: entry.nbytes).collective
    sizes = sorted(entry.nbytes for entry in group.learned if entry.collective == collective)
    try:
        return Workload.model_validate({"collective": collective, "sizes": sizes})
    except ValueError:
        raise InputError(f"{path}: cannot simulate {collective!r} at sizes up to {sizes[-1]} bytes") from None
