"""Metrics are right, bounded and well formed, on a port, in a textfile or in the user's registry."""

import os
import shutil
import socket
import subprocess
import threading
from contextlib import closing

import psutil
import pytest
from prometheus_client import CollectorRegistry, generate_latest

from dynamiccl.observe import Observers, metrics
from dynamiccl.options import Options
from dynamiccl.tuning.events import Waits
from tests.observe.jobs import (
    FAST,
    SIZE,
    SLOW,
    free_port,
    get,
    job,
    measured,
    network,
    observe,
    samples,
    started,
)

WORLD = {"group": "world", "reporter": "0"}
WORKLOAD = WORLD | {"collective": "all_reduce", "size": str(SIZE)}


def exposition(events):
    registry = CollectorRegistry()
    observe(events, registry=registry)
    return generate_latest(registry).decode()


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def test_values():
    registry = CollectorRegistry()
    topology = network((0, 1, 0, 1), uplinks=(SLOW, SLOW))
    events = list(
        job(10, topology=topology, late=lambda step: {2: 0.5}, rate=lambda step: SIZE * 4.0 + (step > 5))
    )
    events.append(measured(11, "stock", rate=SIZE, exploring=True, exploration_seconds=1.5, stock_time=11))
    events += [measured(12, stock_time=11), started()]
    events += [Waits.of(15, "world", 1, (0, 0, 0.5, 0))]
    observe(events, registry=registry)
    for name, labels, expected in [
        ("calls_total", WORKLOAD, 24),
        ("message_bytes_total", WORKLOAD, 24 * SIZE),
        ("call_duration_seconds_bucket", WORKLOAD | {"le": "0.3"}, 22),
        ("call_duration_seconds_bucket", WORKLOAD | {"le": "1.0"}, 24),
        ("call_duration_seconds_sum", WORKLOAD, 7.5),
        ("arm_throughput_bytes_per_second", WORKLOAD | {"arm": "stock"}, SIZE),
        ("arm_pulls_total", WORKLOAD | {"arm": "hier:256k"}, 11),
        ("arm_current", WORKLOAD | {"arm": "hier:256k"}, 1),
        ("exploration_calls_total", WORKLOAD, 2),
        ("exploration_seconds_total", WORKLOAD, 1.5),
        ("switches_total", WORKLOAD, 1),
        ("changes_total", WORKLOAD, 1),
        ("speedup_ratio", WORKLOAD, 4),
        ("stock_age_seconds", WORKLOAD, 4),
        ("link_bandwidth_bytes_per_second", WORLD | {"kind": "host", "link": "node1"}, FAST),
        ("link_bandwidth_bytes_per_second", WORLD | {"kind": "uplink", "link": "racks 0 and 1"}, SLOW),
        ("link_latency_seconds", WORLD | {"path": "across_racks"}, 100e-6),
        # The group was re-created on the way, and its counters went on.
        ("rank_wait_seconds_total", WORLD | {"rank": "2", "host": "node2"}, 5.5),
        ("round_seconds_total", WORLD, 11),
    ]:
        assert registry.get_sample_value(f"dynamiccl_{name}", labels) == pytest.approx(expected), name


def test_no_speedup_before_stock_is_measured():
    text = exposition([started(), measured(1, stock_time=None)])
    assert "dynamiccl_calls_total" in text
    assert "speedup" not in text
    assert "stock_age" not in text


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_promtool_accepts_every_metric_and_odd_names():
    names = ('quo"te', "new\nline", "back\\slash", "back\\slash")
    text = exposition(job(3, topology=network(names=names), arm="tree/ll128/8"))
    assert all(f"dynamiccl_{name}" in text for name in metrics.HELP)
    series = [(sample.name, str(sample.labels)) for sample in samples(text)]
    assert len(series) == len(set(series))
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_series_are_bounded_and_sums_survive():
    def events(groups, arms):
        for group in range(groups):
            yield from (measured(1, size=2**power, group=str(group)) for power in range(10))
        yield from (measured(1, f"arm{arm}", size=1, group="0") for arm in range(arms))

    small, large = (
        [sample for sample in samples(exposition(events(count, count))) if "nic_" not in sample.name]
        for count in (50, 500)
    )
    assert len(small) == len(large)
    assert sum(sample.value for sample in large if sample.name == "dynamiccl_calls_total") == 2 * 5500
    assert sum(sample.value for sample in large if sample.name == "dynamiccl_arm_pulls_total") == 5500


def test_listens_only_when_asked_on_loopback_by_local_rank():
    before, port = listening(), free_port(2)
    options = Options(metrics_port=port)
    with closing(Observers(Options())):
        assert listening() == before
    with closing(Observers(options, rank=4)), closing(Observers(options, rank=5, local_rank=1)):
        assert listening() - before == {("127.0.0.1", port), ("127.0.0.1", port + 1)}
        found = samples(get(port + 1))
        assert {sample.labels["reporter"] for sample in found} == {"5"}
        assert "dynamiccl_nic_bytes_total" in {sample.name for sample in found}
    assert listening() == before


def test_a_busy_or_impossible_port_gives_one_warning(caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "6 calls" in observe(job(3), metrics_port=taken.getsockname()[1]).summary()
    Observers(Options(metrics_port=65535), local_rank=1).close()
    assert [("training goes on" in message) for message in caplog.messages] == [True, True]


def test_a_stuck_scrape_blocks_no_event(monkeypatch):
    entered, release, port = threading.Event(), threading.Event(), free_port()

    def stuck(group):
        entered.set()
        release.wait()
        return []

    monkeypatch.setattr(metrics, "_group_samples", stuck)
    with closing(Observers(Options(metrics_port=port))) as observers:
        observers(started())
        scrape = threading.Thread(target=get, args=(port,))
        scrape.start()
        assert entered.wait(60)
        observers(measured(1))
        assert scrape.is_alive()
        release.set()
        scrape.join()
        assert "dynamiccl_calls_total" in get(port)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_closing_in_a_forked_child_leaves_the_server_alone():
    port = free_port()
    with closing(Observers(Options(metrics_port=port))) as observers:
        if not (child := os.fork()):
            observers.close()
            os._exit(0)
        assert psutil.Process(child).wait(60) == 0
        assert "dynamiccl_nic" in get(port)


def test_textfiles_share_no_name_and_no_series(tmp_path):
    for rank in 0, 1:
        observe(job(3), rank=rank, metrics_textfile=tmp_path / "job.prom")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.prom", "job.rank1.prom"]
    first, second = (
        {(sample.name, str(sample.labels)) for sample in samples(path.read_text())}
        for path in tmp_path.iterdir()
    )
    assert len(first) == len(second) > 20
    assert not first & second


def test_a_textfile_that_cannot_be_written_gives_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    observe(job(3), metrics_textfile=tmp_path / "file" / "job.prom")
    assert len(caplog.messages) == 1


def test_the_next_run_replaces_the_last_in_a_registry():
    registry = CollectorRegistry()
    for rounds in 5, 2:
        observe(job(rounds), registry=registry)
        assert registry.get_sample_value("dynamiccl_calls_total", WORKLOAD) == 2 * rounds
