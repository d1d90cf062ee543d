"""`dynamiccl report` picks the right run, survives damage, and writes a page that keeps text as text."""

import base64
import os
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest

from dynamiccl.network.scenario import load_scenario
from dynamiccl.observe.runs import find_runs
from dynamiccl.tuning.events import Probed
from tests.observe.jobs import SIZE, SLOW, job, measured, network, observe, started

NAN_TIME = '{"kind":"suspension","time":NaN,"group":"world","reason":""}'
ODD = "<b id=odd>$x^{$&"


@pytest.fixture
def log(tmp_path):
    observe(job(10), log=tmp_path)
    return next(tmp_path.iterdir())


@pytest.fixture
def odd_page(tmp_path, report):
    topology = network((0, 0, 1, 0), uplinks=(SLOW, SLOW), names=("a", "b", ODD, "\x1b[2J"))
    events = job(topology=topology, arm=ODD, late=lambda step: {3: 0.5}, rate=lambda step: SIZE + (step > 9))
    observe(events, log=tmp_path)
    out = report(tmp_path, "-o", tmp_path / "page.html")
    assert ODD in out
    assert "\x1b" not in out
    return tmp_path / "page.html"


def test_the_latest_run_is_the_default(tmp_path, report):
    observe(job(10), log=tmp_path)
    observe(job(20), log=tmp_path)
    assert "40 calls" in report(tmp_path)
    assert "20 calls" in report(tmp_path, "--run", 1)
    assert len(report(tmp_path, "--list").splitlines()) == 2
    assert len(list(tmp_path.glob("*.html"))) == 2
    assert "holds 2 runs" in report(tmp_path, "--run", 0, code=2)


def test_the_files_of_a_launch_make_one_run(tmp_path, monkeypatch):
    # The second launch has a leader that the first lacks, and a third runs beside it on another port.
    for port, rank, start in [(1, 0, 100), (1, 2, 160), (1, 0, 161), (1, 1, 162), (2, 3, 161), (2, 0, 163)]:
        monkeypatch.setenv("MASTER_PORT", str(port))
        with mock.patch("time.time", return_value=start):
            observe([started()], rank=rank, log=tmp_path)
    assert [[header.rank for header, _ in run.files] for run in find_runs(tmp_path)] == [
        [0],
        [2, 0, 1],
        [3, 0],
    ]


def test_groups_side_by_side_do_not_double_the_time_saved(tmp_path, report):
    observe(job(10), log=tmp_path)
    observe([started("2,3", (2, 3), ("c", "d")), measured(1, group="2,3")], rank=2, log=tmp_path)
    out = report(tmp_path)
    assert "22 calls" in out
    assert "saved about 14.5 s" in out


def test_a_cut_line_is_left_out(log, report):
    text = log.read_text()
    log.write_text(text[: text.rindex('"calls":') + 3])
    out = report(log.parent)
    assert "18 calls" in out
    assert "killed" in out
    assert "damaged" not in out


@pytest.mark.parametrize("damage", ["\0\0", "[]", '{"kind":"calls"}', NAN_TIME])
def test_a_damaged_line_is_named(log, report, damage):
    lines = log.read_text().splitlines()
    log.write_text("\n".join([*lines[:4], damage, *lines[4:]]))
    out = report(log)
    assert "20 calls" in out
    assert f"1 damaged line, starting at {log.name}:5" in out


def test_bom_crlf_and_other_files_change_nothing(log, report):
    clean = report(log.parent)
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n\r\n"))
    log.with_name("loss.jsonl").write_text('{"loss": 1}\n')
    log.with_name("empty.jsonl").touch()
    assert report(log.parent) == clean


def test_a_log_of_version_1_reads_as_it_did_in_its_own_release(report, tmp_path):
    text = report(Path(__file__).with_name("log_v1_racks.jsonl"), "-o", tmp_path / "old.html")
    assert "two racks (host0, host2, host4) and (host1, host3) carries 84.5 Mbit/s" in text
    assert "5 hosts in 2 racks, host links 153 Mbit/s to 1.15 Gbit/s, uplinks 84.5 Mbit/s." in text
    assert "leaders:64k at 87.8 Mbit/s; stock 28.9 Mbit/s (3.03x)" in text


def test_zones_and_both_directions_of_their_links_are_reported(report, tmp_path):
    tier = {
        "switches": 2,
        "uplink_rate": "100 Mbit/s",
        "downlink_rate": ["100 Mbit/s", "50 Mbit/s"],
        "cross_latency": "20 ms",
    }
    layout = {"hosts": 8, "racks": 4, "host_rate": "1 Gbit/s", "uplink_rate": "800 Mbit/s", "tier": [tier]}
    topology = load_scenario({"network": layout}).topology()
    observe(
        [
            started(ranks=tuple(range(8)), hosts=topology.host_names),
            Probed(0.5, "world", topology, 0.5, 1),
            measured(1),
        ],
        log=tmp_path,
    )
    text = report(tmp_path, "-o", tmp_path / "page.html")
    assert (
        "between the two zones (host0, host1, host2, host3) and (host4, host5, host6, host7) carries 47.8"
        in text
    )
    assert "8 hosts in 4 racks in 2 zones" in text and "round trips of up to 40.0 ms" in text
    assert (
        "<td>zones 0 and 1</td><td>47.8 Mbit/s</td><td>95.6 Mbit/s</td>"
        in (tmp_path / "page.html").read_text()
    )


def test_bad_input_gets_one_line(log, report):
    text = log.read_text()
    assert "No such file" in report(log.parent / "missing", code=2)
    assert "a log's name" in report(log, "-o", log, code=2)
    assert log.read_text() == text
    for content, message in [
        (text.replace('"version":2', '"version":3'), "format version 3"),
        (re.sub(r'"started":[0-9.]+', '"started":NaN', text), "expected seconds since 1970"),
        (text + text, "a second log starts"),
        (text.splitlines()[0], "before any group had started"),
        (text + "x" * 2**24, "over 16,777,216 characters"),
        ("", "holds no dynamiccl log"),
    ]:
        log.write_text(content)
        (line,) = report(log.parent, code=2).splitlines()
        assert message in line


def test_a_run_without_measurements_has_a_page(tmp_path, report):
    observe([started()], log=tmp_path)
    assert "the links were not probed" in report(tmp_path)
    observe([started(), measured(1, "stock", estimates={}, stock_time=None)], log=tmp_path)
    assert "not timed" in report(tmp_path)


def test_the_page_is_self_contained_and_names_stay_text(odd_page):
    page = odd_page.read_text()
    assert "<b id" not in page
    (source,) = re.findall(r'(?:src|href)="([^"]*)"', page)
    image = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
    assert {ODD, "detected change"} <= set(image.itertext())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_chromium_reads_names_as_text(odd_page, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/browser"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", odd_page.as_uri()]
    document = subprocess.check_output(command, text=True, timeout=120, stderr=subprocess.DEVNULL)
    assert "<th>&lt;b id=odd&gt;$x^{$&amp;</th>" in document
    assert 'id="odd"' not in document
