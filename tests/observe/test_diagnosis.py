"""The diagnosis names what is wrong, and nothing else."""

import random

import pytest

from dynamiccl.observe.diagnosis import diagnose
from dynamiccl.observe.history import History
from dynamiccl.observe.runs import find_runs
from dynamiccl.tuning.events import Probed, Suspended, Waits
from tests.observe.jobs import FAST, SIZE, SLOW, job, measured, network, observe, started


@pytest.fixture
def diagnosis(tmp_path):
    def run(events):
        observe(events, log=tmp_path)
        return diagnose(History(find_runs(tmp_path)[-1]))

    return run


def only(diagnosis, kind):
    assert [finding.kind for finding in diagnosis.findings] == [kind]
    return diagnosis.findings[0].text


def test_noise_is_not_a_fault(diagnosis):
    rng = random.Random(0)
    for hosts in 2, 3, 4, 16, 64:
        rates = tuple(FAST * rng.uniform(0.75, 1.25) for _ in range(hosts))
        topology = network((0,) * hosts, rates, names=tuple(map(str, range(hosts))))
        result = diagnosis(job(300, topology=topology, rate=lambda step: SIZE * rng.uniform(3, 5)))
        assert not result.findings
        assert ("no other link" in result.verdict) == (hosts == 2)


@pytest.mark.parametrize(
    ("topology", "subject"),
    [
        (network(rates=(FAST, FAST, SLOW, FAST)), "the link to host node2"),
        # A slow host looks like a rack of its own, and then both uplinks get its rate.
        (network((0, 0, 1, 0), uplinks=(SLOW, SLOW)), "the link to host node2"),
        (
            network((0, 1, 0, 1), uplinks=(SLOW, SLOW)),
            "the uplink between the two racks (node0, node2) and (node1, node3)",
        ),
        (
            network((0, 0, 1, 1, 2, 2), (FAST,) * 6, (FAST, SLOW, FAST), tuple("abcdef")),
            "the uplink of rack 1 (c, d)",
        ),
    ],
)
def test_slow_link(diagnosis, topology, subject):
    text = only(diagnosis(job(topology=topology)), "Slow link")
    assert text == f"{subject} carries 250 Mbit/s, where a normal host link carries 4.00 Gbit/s."


def test_a_link_that_recovered(diagnosis):
    events = [*job(topology=network(rates=(SLOW, FAST, FAST, FAST))), Probed(99, "world", network(), 1, 1)]
    assert "node0 carried 250 Mbit/s" in only(diagnosis(events), "Slow link")


@pytest.mark.parametrize(
    ("rounds", "late"),
    [
        (30, lambda step: {2: 0.5}),
        (3000, lambda step: {2: 0.6} if 1000 < step < 1200 else {}),
        (100, lambda step: {2: 30} if step % 50 == 0 else {}),
    ],
    ids=["always", "for a while", "long stalls"],
)
def test_straggler(diagnosis, rounds, late):
    text = only(diagnosis(job(rounds, late=late)), "Straggler")
    assert text.startswith("rank 2 on node2")
    assert "not at the network" in text


def test_one_late_start_is_no_straggler(diagnosis):
    assert not diagnosis(job(10, late=lambda step: {1: 4} if step == 1 else {})).findings


def test_a_straggler_in_a_subgroup_goes_by_its_global_rank(diagnosis):
    rounds = [Waits.of(step, "1,3", 1, (0, 0.5)) for step in range(20)]
    text = only(diagnosis([started("1,3", (1, 3), ("b", "d")), *rounds]), "Straggler")
    assert text.startswith("rank 3 on d kept the others waiting for 10.0 s out of 20.0 s")


@pytest.mark.parametrize(("until", "ending"), [(999, "stayed low"), (200, "recovered")])
def test_slowdown(diagnosis, until, ending):
    result = diagnosis(job(300, rate=lambda step: SIZE * (1.0 if 120 < step < until else 4.0)))
    assert f"268 Mbit/s to 67.1 Mbit/s about 121 s into the run, and {ending}" in only(result, "Slowdown")


def test_suspension(diagnosis):
    assert "the stop file" in only(
        diagnosis([*job(), Suspended(61, "world", "the stop file")]), "Back to stock"
    )


@pytest.mark.parametrize(
    ("events", "sentence"),
    [
        (list(job(10)), "saved about 14.5 s against stock, after 500 ms of probing"),
        (list(job(10, rate=lambda step: SIZE / 2)), "cost about 20.5 s"),
        ([started(), measured(1), measured(2, rate=SIZE * 40, stock_stale=True)], "saved about 1.50 s"),
        ([started(mode="observe"), measured(1, "stock")], "Only stock ran"),
        ([started(), measured(1, stock_time=None)], "Stock was not measured"),
        ([started(), measured(1, stock_time=None), measured(2)], "It leaves out 16 MiB"),
    ],
)
def test_time_saved(diagnosis, events, sentence):
    assert sentence in " ".join(diagnosis(events).notes)
