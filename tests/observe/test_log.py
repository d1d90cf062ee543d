"""The log keeps totals right at a bounded rate, and never stops a job."""

import json
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import pytest

from dynamiccl.observe import Observers, log
from dynamiccl.observe.history import History
from dynamiccl.observe.runs import find_runs, read_records
from dynamiccl.options import Options
from dynamiccl.tuning.events import Suspended, Switched, Waits
from tests.observe.jobs import SIZE, eventually, job, measured, observe, started

ROOT = Path(__file__).parents[2]


def records(directory):
    return [json.loads(line) for path in directory.glob("*.jsonl") for line in path.read_text().splitlines()]


def total(directory, kind, name):
    return sum(record[name] for record in records(directory) if record.get("kind") == kind)


def test_version_1_always_opens_whole():
    """The file has one record of each kind, as release 0.1.0 wrote them."""
    path = Path(__file__).with_name("log_v1.jsonl")
    [run] = find_runs(path)
    read = [run.files[0][0], *(record for _, record in read_records(path))]
    written = [json.loads(line) for line in path.read_text().splitlines()]
    for record, fields in zip(read, written, strict=True):
        if old := fields.pop("topology", None):
            assert [link.rate for link in record.topology.uplinks] == old["host_rates"]
            assert record.topology.host_names == tuple(old["host_names"])
            assert record.topology.path_latency(0, 1) == old["latency"]
        assert json.loads(json.dumps(asdict(record))).items() >= fields.items()


@pytest.mark.parametrize("sizes", [1, 40])
def test_rate_is_bounded_and_totals_stay_right(tmp_path, sizes):
    events, rounds = [started()], 400
    for step in range(rounds):
        now = step / 20
        events += [measured(now, size=SIZE + size, nbytes=2 * SIZE) for size in range(sizes)]
        events += [
            Switched(now, "world", "all_reduce", SIZE, "a", "b"),
            Waits.of(now, "world", 0.05, (0, 1, 0, 0)),
        ]
    observe(events, log=tmp_path)
    assert len(records(tmp_path)) < 20 * min(log.RECORDS_PER_SECOND, sizes + 2) + sizes + 10
    history = History(*find_runs(tmp_path))
    totals = [series.total for series in history.series.values()]
    assert sum(each.calls for each in totals) == 2 * rounds * sizes
    assert sum(each.nbytes for each in totals) == 2 * rounds * sizes * SIZE
    assert sum(each.saved_seconds for each in totals) == pytest.approx(1.5 * rounds * sizes)
    assert history.switch_count == rounds
    (waits,) = history.stretches["world", 4]
    assert (waits.waits, waits.last, waits.seconds) == ([0, 400, 0, 0], [0, 400, 0, 0], pytest.approx(20))


def test_threads_lose_nothing(tmp_path):
    def feed():
        for step in range(2000):
            observers(measured(step / 100))

    with closing(Observers(Options(log=str(tmp_path)))) as observers:
        observers(started())
        threads = [threading.Thread(target=feed) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert total(tmp_path, "calls", "calls") == 16_000
    assert "16,000 calls" in observers.summary()


def test_a_stuck_disk_blocks_nothing_and_loses_nothing(tmp_path, monkeypatch):
    answer, write = threading.Event(), log._write
    monkeypatch.setattr(log, "_write", lambda *args: answer.wait() and write(*args))
    monkeypatch.setattr(log, "BACKLOG_RECORDS", 50)
    with closing(Observers(Options(log=str(tmp_path)))) as observers:
        for event in job(1000):
            observers(event)
        answer.set()
    assert len(records(tmp_path)) < 120
    assert total(tmp_path, "calls", "calls") == 2000


def test_a_quiet_job_is_flushed_without_closing(tmp_path):
    with closing(Observers(Options(log=str(tmp_path)))) as observers:
        observers(Suspended(0, "world", "a rank stopped answering"))
        eventually(lambda: any("stopped answering" in path.read_text() for path in tmp_path.iterdir()))


def test_no_event_no_file_and_no_thread_left(tmp_path):
    before = set(threading.enumerate())
    observe([], log=tmp_path / "log").close()
    assert not list(tmp_path.iterdir())
    assert set(threading.enumerate()) <= before


def test_an_earlier_log_is_left_alone(tmp_path):
    observe(job(3), log=tmp_path)
    (first,) = tmp_path.iterdir()
    text = first.read_text()
    observe(job(5), log=tmp_path)
    assert first.read_text() == text
    assert len(find_runs(tmp_path)) == 2


def test_a_disk_that_fills_gives_one_warning_and_a_readable_log(tmp_path):
    code = """
import resource, sys
from tests.observe.jobs import job, observe
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
print(observe(job(500), log=sys.argv[1]).summary())
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert "1,000 calls" in done.stdout
    (warning,) = done.stderr.splitlines()
    assert "training goes on" in warning
    history = History(*find_runs(tmp_path))
    assert history.series
    assert (history.unfinished_count, history.damaged_count) == (1, 0)


def test_a_fault_in_the_writer_reaches_the_caller(tmp_path):
    with pytest.raises(TypeError):
        observe([Suspended(0, "world", object())], log=tmp_path)


def test_a_group_can_come_back_with_other_members(tmp_path):
    events = [started(), Waits.of(0, "world", 1, (0, 0, 0, 1))]
    events += [started(ranks=(0, 1), hosts=("a", "b")), Waits.of(0, "world", 1, (1, 0))]
    observe(events, log=tmp_path)
    stretches = History(*find_runs(tmp_path)).stretches
    assert [each[0].waits for each in stretches.values()] == [[0, 0, 0, 1], [1, 0]]
