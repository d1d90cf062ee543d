"""Groups that the script builds itself, as torchft and vLLM do."""

import re
from importlib.util import find_spec

import pytest

from benchmarks import diloco
from tests.jobs.launch import DYNAMICCL


@pytest.mark.parametrize("with_default", [False, True])
def test_each_is_tuned_apart_from_the_others(start, with_default):
    job = start("networks.two_by_hand", with_default=with_default).succeeds()
    assert all(map(any, zip(*job.heard(0, "planned"), strict=True)))
    assert "in group unnamed (3)" in job.output(0)
    assert not job.warnings()


@pytest.mark.parametrize("how", ["abort", "drop"])
def test_one_that_ends_frees_everything_and_the_next_is_tuned(start, how):
    assert not start("networks.rebuilds", how=how).succeeds().warnings()


def test_ranks_that_are_threads_of_one_process_stay_on_stock(start):
    start("networks.ranks_are_threads", 1).succeeds()


def test_one_from_before_enabling_says_that_it_is_not_tuned(start):
    (warning,) = start("networks.built_too_early").succeeds().warnings()
    assert "built by hand before dynamiccl was enabled" in warning


@pytest.mark.skipif(not find_spec("torchft"), reason="needs torchft")
@pytest.mark.parametrize("victim", [0, 1])
def test_diloco_is_tuned_again_after_a_site_is_killed_and_comes_back(testbed, tmp_path, victim):
    bed = testbed(hosts=2, racks=2, uplink_rate="500 Mbit/s", cross_latency="10 ms")
    wrapper = [*DYNAMICCL, "exec", "--debug=on"]
    before, after = diloco.run(bed, tmp_path, wrapper, width=1400, syncs=14, victim=victim).outputs
    for output in before, after:
        assert re.search(r"unnamed \(2\): all_reduce of \d+ bytes measured \S+ B/s on (?!stock)", output), (
            output
        )
        assert "back to stock" not in output
