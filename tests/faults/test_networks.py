"""Jobs on long, lossy, deep and multi-homed networks. Every rank checks every result."""

import os
import signal
import time
from statistics import median

import pytest

from dynamiccl.plans import GlooArm

SITES = {"racks": 2, "uplink_rate": "1 Gbit/s", "cross_latency": "15 ms", "queue": "30 ms"}
pytestmark = pytest.mark.alone
MIB = 1 << 17  # elements


def test_a_long_link_gets_a_plan_from_the_second_call_and_several_connections(start, testbed):
    bed = testbed(hosts=2, **SITES)
    ran = start("networks.trains", 2, bed, steps=3, numels=[24 * MIB]).succeeds().heard(0, "ran")
    assert sum(ran["plans"].values()) == 2
    assert ran["connections"] == max(GlooArm.parse(arm).connections for arm in ran["plans"]) > 1


@pytest.mark.parametrize("arm", ["hier:16k:x4:paced", "ring"])
def test_calls_overlap_on_a_long_link(start, testbed, arm):
    job = start(
        "networks.trains", 4, testbed(hosts=4, **SITES), steps=5, numels=[MIB // 4, 1, MIB // 8] * 4, arm=arm
    )
    assert job.succeeds().heard(0, "ran")["at_once"] > 2


def test_a_lossy_link_that_drops_and_returns_changes_no_result(start, testbed):
    bed = testbed(
        hosts=2, **SITES | {"cross_latency": "3 ms", "uplink_rate": "200 Mbit/s", "cross_loss": 0.01}
    )
    job = start("networks.trains", 2, bed, steps=20, numels=[MIB // 2, MIB], arm="direct:64k:x4:paced")
    job.heard(0, "planned")
    bed.cut(uplink=0)
    time.sleep(1.5)
    bed.restore(uplink=0)
    assert sum(job.succeeds().heard(0, "ran")["plans"].values()) == 39
    assert not job.warnings()


@pytest.mark.parametrize("loss", [0.0, 0.01])
def test_a_near_connection_adapts_only_if_it_loses_packets(start, testbed, loss):
    bed = testbed(hosts=2, host_rate="200 Mbit/s", loss=loss)
    job = start("networks.trains", 2, bed, steps=10, numels=[2 * MIB], arm="direct")
    assert job.succeeds().heard(0, "ran")["adapted"] == [bool(loss)]


def test_one_call_uses_every_interface_and_the_slower_one_less(start, testbed):
    bed = testbed(hosts=2, interfaces=2, host_rate="400 Mbit/s")
    for host in 0, 1:
        bed.set_host_link(host, "100 Mbit/s", interface=1)
    sent = (
        start("networks.trains", 2, bed, steps=12, numels=[4 * MIB], arm="direct:64k")
        .succeeds()
        .heard(0, "ran")["sent"]
    )
    assert 6 << 20 < sent["eth1"] < sent["eth0"] / 2


def test_a_rank_that_dies_between_sites_is_named_at_once(start, testbed):
    job = start(
        "struck",
        3,
        testbed(hosts=3, **SITES),
        victim=2,
        moment="tcp plan",
        arm="direct:16k:x4",
        async_op=True,
    )
    job.heard(2, "stopped")
    os.kill(job.pids[2], signal.SIGKILL)
    assert all("rank 2 closed the connection" in job.heard(rank, "error")["text"] for rank in (0, 1))


def test_32_ranks_link_only_to_the_peers_that_their_plan_uses(start, testbed):
    bed = testbed(hosts=16, ranks_per_host=2, racks=4, uplink_rate="200 Mbit/s")
    job = start("networks.counts_descriptors", 32, bed).succeeds()
    grown = [job.heard(rank, "grew") for rank in range(1, 32)]  # the first also coordinates
    assert all(each["descriptors"] <= 12 + each["peers"] for each in grown)
    assert 0 < median(each["peers"] for each in grown) < 16
