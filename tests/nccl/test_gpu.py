"""Real NCCL, on one GPU or more: `pytest -m gpu`."""

from dataclasses import replace

import pytest
import torch

from dynamiccl.nccl.arms import Arm
from dynamiccl.tuning.profile import Profile, load_profile, save_profile
from tests.nccl import gpu_jobs
from tests.nccl.gpu_jobs import launch, logged_choices

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
TUNE, OBSERVE = "--mode=tune", "--mode=observe"
PIN = "--arm=tree/simple/1"
PINNED = ("tree/simple", 1)


def learned(folder):
    (group,) = load_profile(folder / "profile.json").groups
    return max(group.learned, key=lambda each: each.size)


def test_by_default_calls_are_only_counted(tmp_path):
    _, printed = launch(tmp_path, gpu_jobs.sums)
    assert printed.count("--mode tune") == 1
    assert "600 calls: stock, not timed" in printed


def test_observed_calls_are_timed_and_left_alone(tmp_path):
    _, printed = launch(tmp_path, gpu_jobs.sums, OBSERVE, "--profile=profile.json")
    assert "not timed" not in printed
    assert list(learned(tmp_path).estimates) == ["stock"]
    assert len(set(logged_choices(tmp_path))) == 1


@pytest.mark.parametrize("eager", [False, True])
def test_nccl_logs_the_pinned_arm(tmp_path, eager):
    count, _ = launch(tmp_path, gpu_jobs.sums, TUNE, PIN, eager=eager)
    assert logged_choices(tmp_path)[1:] == [PINNED] * (count - 1)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_sums_are_exact_through_thousands_of_switches(tmp_path, size):
    names, _ = launch(tmp_path, gpu_jobs.switches, "--mode=off", size=size)
    assert len(set(names)) >= 6
    for arm, (pair, channels) in zip(map(Arm.parse, names), logged_choices(tmp_path)[1:], strict=True):
        assert pair == f"{arm.algorithm}/{arm.protocol}"
        assert channels <= (arm.channels or channels)


@pytest.mark.parametrize("size", [2, 4])
def test_ddp_trains_while_arms_are_tried(tmp_path, size):
    (first, last), printed = launch(tmp_path, gpu_jobs.training, TUNE, "--profile=profile.json", size=size)
    assert last < first / 2
    assert "only observing" not in printed
    assert len(learned(tmp_path).estimates) > 1


def test_a_job_started_on_a_bad_arm_leaves_it(tmp_path):
    """LL sends two bytes for each byte of a message, and here has one channel for 4 MiB."""
    launch(tmp_path, gpu_jobs.sums, OBSERVE, "--profile=profile.json")
    (group,), entry = load_profile(tmp_path / "profile.json").groups, learned(tmp_path)
    lie = replace(
        entry, best="ring/ll/1", estimates=entry.estimates | {"ring/ll/1": 2 * entry.estimates["stock"]}
    )
    save_profile(Profile([replace(group, learned=[lie])]), tmp_path / "profile.json")

    launch(tmp_path, gpu_jobs.sums, TUNE, "--profile=profile.json")
    choices = logged_choices(tmp_path)
    assert choices[1] == ("ring/ll", 1)
    assert choices[-200:].count(("ring/ll", 1)) < 100
    assert learned(tmp_path).best != "ring/ll/1"


def test_a_group_with_both_backends(tmp_path):
    launch(tmp_path, gpu_jobs.both_backends, TUNE, PIN, backend="cpu:gloo,cuda:nccl")
    assert logged_choices(tmp_path)[1:] == [PINNED] * 99


@pytest.mark.parametrize("flags", [(), (OBSERVE,), (TUNE,)])
def test_graph_capture_and_coalescing_are_unharmed(tmp_path, flags):
    _, printed = launch(tmp_path, gpu_jobs.graph_and_coalescing, *flags)
    assert "counted but not timed" not in printed
    assert ("a CUDA graph" in printed) == (TUNE in flags)
