"""A profile starts a job where the last one ended, is checked, and is never lost."""

import json
import os
import socket
from pathlib import Path

import pytest

from dynamiccl.errors import InputError
from dynamiccl.tuning.profile import Profile, load_profile, save_profile

# Written by a job. Never change it: files like it are on users' disks.
VERSION_1 = Path(__file__).with_name("profile_v1.json")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "profiles").mkdir()
    return tmp_path / "profiles" / "profile.json"


def run(start, path, **keywords):
    job = start("profiled", path=str(path), **keywords).succeeds()
    return job.heard(0, "ran"), job.warnings()


def test_version_1_keeps_its_racks_rates_and_latencies(tmp_path):
    """As release 0.1.0 wrote it on the testbed."""
    source = VERSION_1.with_name("profile_v1_racks.json")
    [old], profile = json.loads(source.read_text())["groups"], load_profile(source)
    topology, stored = profile.groups[0].topology, old["topology"]
    assert topology.racks == [[0, 2, 4], [1, 3]]
    assert [link.rate for link in topology.uplinks] == stored["host_rates"] + stored["uplink_rates"]
    assert topology.path_latency(0, 1) == pytest.approx(max(stored["latency"], stored["cross_latency"]))
    assert profile.groups[0].learned[0].estimates == old["learned"][0]["estimates"]
    save_profile(profile, tmp_path / "new.json")
    assert load_profile(tmp_path / "new.json") == profile


def test_version_1_always_opens():
    [group] = load_profile(VERSION_1).groups
    assert (group.group, group.backend, group.hosts) == ("world", "gloo", ("host0", "host1", "host2"))
    assert group.topology.host_of_rank == (0, 1, 2)
    assert [(each.collective, each.size) for each in group.learned] == [("all_reduce", 256 << 10)]


def test_the_next_run_starts_on_the_stored_arm_without_probing(testbed, start, path):
    bed = testbed(hosts=3)
    cold, warnings = run(start, path, bed=bed, numel=1024, steps=200)
    assert cold["probes"] and not warnings
    [learned] = load_profile(path).groups[0].learned
    warm, warnings = run(start, path, bed=bed, numel=1024, steps=3)
    assert warm["arms"][2] == learned.best != "stock"
    assert not warm["probes"] and not warnings
    assert list(path.parent.iterdir()) == [path]


def test_a_wrong_prior_is_left(testbed, start, path):
    """A star sends every message over one link, so with six hosts it is three times as slow as a ring."""
    data = json.loads(VERSION_1.read_text())
    [group], hosts = data["groups"], [f"host{number}" for number in range(6)]
    group |= {"ranks": list(range(6)), "hosts": hosts}
    group["topology"] |= {
        "host_of_rank": list(range(6)),
        "rack_of_host": [0] * 6,
        "host_names": hosts,
        "host_rates": [12e6] * 6,
        "uplink_rates": [12e6],
    }
    group["learned"][0] |= {"best": "star", "estimates": {"star": 2e7, "stock": 7e6}}
    path.write_text(json.dumps(data))
    ran, _ = run(start, path, size=6, bed=testbed(hosts=6, host_rate="100 Mbit/s"), steps=40, handicap=False)
    assert ran["arms"][2] == "star"
    assert ran["arms"][-20:].count("star") <= 4, ran
    assert load_profile(path).groups[0].learned[0].best != "star"


def local(text):
    for number in range(3):
        text = text.replace(f"host{number}", socket.gethostname())
    return text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (str, "from another cluster"),
        (lambda text: text.replace('"world"', '"0,1,2"'), "from another cluster"),
        (lambda text: local(text)[:-40], "damaged"),
        (lambda text: local(text).replace('"version": 1', '"version": 3'), "format version 3"),
    ],
)
def test_a_profile_that_is_no_use_is_left_alone(start, path, change, cause):
    path.write_text(text := change(VERSION_1.read_text()))
    ran, [warning] = run(start, path)
    assert "ignoring the profile" in warning and cause in warning
    assert set(ran["arms"]) != {"stock"}
    assert path.read_text() == text


def test_a_profile_that_cannot_be_saved(start, path):
    path.touch()
    _, [warning] = run(start, path / "profile.json", steps=20)
    assert "cannot save the profile" in warning


def test_a_killed_job_leaves_its_profile(start, path):
    job = start("saves_as_it_goes", path=str(path))
    job.until(path.exists)
    job.kill()
    assert load_profile(path).groups[0].ranks == (0, 1, 2)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    path.write_bytes(VERSION_1.read_bytes())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save_profile(Profile([]), path)
    assert path.read_bytes() == VERSION_1.read_bytes()
    assert list(path.parent.iterdir()) == [path]


def test_a_save_keeps_the_link_and_the_permissions(path):
    path.touch(0o600)
    (link := path.with_name("link")).symlink_to(path)
    save_profile(profile := load_profile(VERSION_1), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert load_profile(path) == profile


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_saved_on_windows(path, encoding):
    path.write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert load_profile(path) == load_profile(VERSION_1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"all_reduce"', '"gossip"', "collective must be one of"),
        ('"best": "', '"best": "no', "include the best arm"),
        ('"size": ', '"size": -', "nbytes must be positive"),
        ('"hosts": [', '"hosts": ["host9",', "of one size"),
        ('"format"', '"form"', "not a profile"),
    ],
)
def test_damage_is_named(path, old, new, cause):
    path.write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        load_profile(path)


def test_a_pipe_is_refused_and_not_waited_for(path):
    os.mkfifo(path)
    with pytest.raises(InputError, match="not a regular file"):
        load_profile(path)
