"""What the job can do without may fail, or be switched off, and training goes on."""

import pytest


@pytest.mark.parametrize("part", ["policy", "exit", "exporter", "log"])
def test_an_exception_sends_every_group_to_stock(start, part):
    [warning] = start("failing_part", part=part).succeeds().warnings()
    assert "going back to stock" in warning and "on rank 0: no luck" in warning


def test_an_exporter_that_cannot_start_on_one_rank(start):
    [warning] = start("failing_exporter_on_one_rank").succeeds().warnings()
    assert "ValueError on rank 2: no luck" in warning


@pytest.mark.parametrize("seer", [0, 2])
def test_the_stop_file_and_its_removal(start, seer):
    start("stop_file", seer=seer).succeeds()


def test_a_rank_that_cannot_connect(start):
    job = start("unreachable").succeeds()
    assert not any(job.heard(2, "planned"))
    [warning] = job.warnings()
    assert "running on stock, because of ConnectionRefusedError on rank 2" in warning


def test_a_group_outlives_the_store(start):
    job = start("store_leaves")
    job.until(lambda: job.code(0) is not None)
    [warning] = job.succeeds().warnings()
    assert "running on stock, because of DistNetworkError on rank 1" in warning


def test_memory_that_cannot_be_shared(start):
    job = start("cannot_share_memory").succeeds()
    assert job.heard(2, "planned")[-1] and not job.warnings()


def test_a_tiny_dev_shm(testbed, start):
    bed = testbed(hosts=1, ranks_per_host=3)
    assert bed.popen(0, ["mount", "-t", "tmpfs", "-o", "size=4k", "tiny", "/dev/shm"]).wait() == 0
    job = start("ends", bed=bed, how="return").succeeds()
    assert job.heard(0, "running")["memory"] and not job.output()


def test_strangers_change_nothing_and_hear_nothing(start):
    job = start("meets_strangers").succeeds()
    assert job.heard(0, "planned")[-1] and not job.output()
