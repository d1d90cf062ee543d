"""Scenario files: units, placement, drift, replays, and the message that each mistake gets."""

import re
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dynamiccl.errors import InputError
from dynamiccl.network.quantities import parse_rate, parse_size, parse_time
from dynamiccl.network.scenario import MAX_FILE_BYTES, load_scenario, shipped_scenarios
from dynamiccl.network.topology import PAYLOAD_SHARE

FILE = """version = 1
[network]
hosts = 4
racks = 2
host_rate = "8 Gbit/s"
uplink_rate = "800 Mbit/s"
"""
NETWORK = tomllib.loads(FILE)["network"]
REPLAY = {
    "ranks": 4,
    "sizes": ["1 MiB", "8 MiB"],
    "seconds": {
        "idle": {"default": [1e-3, 2e-3], "tree": [2e-3, 3e-3]},
        "busy": {"default": [4e-3, 9e-3], "tree": [3e-3, 5e-3]},
    },
}


def uplinks(drift, *moments):
    """Rack 0's line rate at each moment, in MB/s. It starts at 100."""
    scenario = load_scenario({"network": NETWORK, "drift": [{"uplink": 0, **change} for change in drift]})
    return pytest.approx([scenario.topology(at).uplink_rates[0] / PAYLOAD_SHARE / 1e6 for at in moments])


@pytest.mark.parametrize(
    "text",
    ["10 Gbit", "10Gbps", "10 Gb/s", "10gbit", "1.25 GB/s", "1e4 Mbit / s", "10000mbit", "10\xa0GBit/sec"],
)
def test_rates_as_people_write_them(text):
    assert parse_rate(text) == pytest.approx(1.25e9)


def test_sizes_and_times_as_people_write_them():
    assert list(map(parse_size, ["25 MiB", "4MB", "16 KB", "8 bytes", 7])) == [25 << 20, 4e6, 16e3, 8, 7]
    times = ["50us", "50 µs", "20 ms", "1.5 seconds", "2 min", 0]
    assert list(map(parse_time, times)) == pytest.approx([50e-6, 50e-6, 0.02, 1.5, 120, 0])


@pytest.mark.parametrize(
    ("parse", "value"),
    [
        *(
            (parse_rate, v)
            for v in (10, "10", "10 G", "10 mbps", "1,5 Gbit", "9**9**9 bit", "0 Gbit", "5 ms")
        ),
        *((parse_size, v) for v in ("25 Mb", "1e999 B", "2 TiB", 0, True, 1.5, "-1 MB", "1 MB/s", "1 nan")),
        *((parse_time, v) for v in (20, "5 m", "1e999 s", "1 s/s", "3 __class__", "1 s/zz")),
    ],
)
def test_ambiguous_or_absurd_quantities_are_refused(parse, value):
    with pytest.raises(ValueError, match=r"^expected"):
        parse(value)


@pytest.mark.parametrize(
    ("placement", "racks"),
    [("interleaved", [[0, 2], [1, 3]]), ("contiguous", [[0, 1], [2, 3]]), ([1, 1, 0, 1], [[2], [0, 1, 3]])],
)
def test_placement(placement, racks):
    assert load_scenario({"network": {**NETWORK, "placement": placement}}).topology().racks == racks


def test_a_scenario_of_the_first_release_means_what_it_did():
    topology = load_scenario(Path(__file__).with_name("scenario_v1.toml")).topology()
    assert topology.racks == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert topology.uplink_rates == pytest.approx([62.5e6 * PAYLOAD_SHARE] * 2)
    assert (topology.path_latency(0, 1), topology.path_latency(0, 2)) == pytest.approx((50e-6, 1e-3))


def test_tiers_stack_above_the_racks_and_a_drift_can_change_any_uplink():
    tier = {"switches": 2, "placement": "interleaved", "uplink_rate": "8 Mbit", "downlink_rate": "16 Mbit"}
    network = NETWORK | {
        "racks": 4,
        "interfaces": 2,
        "tier": [tier | {"cross_latency": "9 ms", "cross_loss": 0.19}],
    }
    scenario = load_scenario({"network": network, "drift": [{"at": "1 s", "uplink": 5, "contention": 0.5}]})
    topology = scenario.topology()
    assert topology.hosts_under[8:10] == [[0, 2], [1, 3]]
    assert (topology.path_latency(0, 2), topology.path_latency(0, 1)) == pytest.approx((100e-6, 9e-3))
    assert (topology.uplinks[0].up, topology.uplinks[9].down) == pytest.approx(
        (2e9 * PAYLOAD_SHARE, 2e6 * PAYLOAD_SHARE)
    )
    assert scenario.topology(2).path_rate(1, 0) == topology.path_rate(1, 0) / 2
    assert scenario.network.impairments()[9][:2] == pytest.approx((4.5e-3, 0.1))


def test_each_host_and_rack_can_differ():
    network = {"ranks_per_host": [2, 1, 1, 3], "uplink_rate": ["8 Mbit", "16 Mbit"], "latency": "1 ms"}
    topology = load_scenario({"network": NETWORK | network}).topology()
    assert topology.host_of_rank == (0, 0, 1, 2, 3, 3, 3)
    assert topology.uplink_rates == pytest.approx((1e6 * PAYLOAD_SHARE, 2e6 * PAYLOAD_SHARE))
    assert (topology.path_latency(0, 1), topology.path_latency(0, 2)) == (1e-3, 2e-3)


def test_drift_starts_ends_repeats_and_ramps():
    slow = {"rate": "20 MB/s", "at": "10 s"}
    assert uplinks([slow], 9.9, 10, 500) == [100, 20, 20]
    assert uplinks([slow | {"until": "20 s"}], 19.9, 20) == [20, 100]
    assert uplinks([slow | {"until": "20 s", "every": "30 s"}], 5, 15, 25, 45, 55) == [100, 20, 100, 20, 100]
    assert uplinks([slow | {"ramp": "8 s"}], 10, 12, 14, 18) == [100, 80, 60, 20]


def test_the_later_change_wins_and_contention_takes_its_share_of_it():
    drift = [{"at": "20 s", "rate": "40 MB/s"}, {"at": "10 s", "rate": "20 MB/s"}, {"contention": 0.5}]
    assert uplinks(drift, 0, 10, 20) == [50, 10, 20]


def test_sizes_and_loads_drift():
    drift = [{"at": "10 s", "until": "20 s", "sizes": "1 MiB"}, {"at": "15 s", "load": "busy"}]
    scenario = load_scenario({"replay": REPLAY, "drift": drift})
    assert [scenario.sizes(at) for at in (0, 10, 20)] == [(8 << 20,), (1 << 20,), (8 << 20,)]
    assert [scenario.load(at) for at in (0, 15)] == ["idle", "busy"]
    with pytest.raises(InputError, match="describes no network"):
        scenario.topology()


def test_the_slow_uplink_moves_twice():
    scenario = load_scenario("moving-uplink")
    rates = [scenario.topology(at).uplink_rates for at in (0, 30, 60)]
    assert [each.index(min(each)) for each in rates] == [0, 1, 2]


@pytest.mark.parametrize("name", shipped_scenarios())
def test_shipped_scenarios_load_and_are_documented(name):
    assert load_scenario(name).name == name
    assert f"`{name}`" in (Path(__file__).parents[2] / "docs/scenarios.md").read_text()


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "scenario.toml"
    path.write_text(FILE, encoding="utf-8-sig", newline="\r\n")
    assert load_scenario(path) == load_scenario({"network": NETWORK})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE.replace("version = 1", "version = 2\nnew = 1"), "version: expected 'version = 1'"),
        (FILE.replace("version = 1", ""), "version: expected 'version = 1'"),
        (FILE.replace("hosts", "host"), "network.host: unknown key; expected one of placement, "),
        (FILE.replace("hosts = 4", ""), "network.hosts: expected a value"),
        (FILE.replace("= 4", "= 4000000000"), "network.hosts: expected less than or equal to 4096"),
        (FILE.replace("= 4", "= true"), "network.hosts: expected a valid integer, got True"),
        (FILE.replace('"8 Gbit/s"', "8"), "network.host_rate: expected a rate with its unit"),
        (FILE.replace('"8 Gbit/s"', '["8 Gbit", "x"]'), "network.host_rate[1]: expected a rate"),
        (FILE.replace('"8 Gbit/s"', '["8 Gbit", "1 Gbit"]'), "network.host_rate: expected one value, or one"),
        (FILE.replace('"8 Gbit/s"', "8 Gbit/s"), "expected TOML in UTF-8: Expected newline"),
        (FILE.replace("racks = 2", ""), "network.racks: expected 2 or more"),
        (FILE + "ranks_per_host = 2000", "network.ranks_per_host: expected at most 4096 ranks"),
        (FILE + 'placement = "random"', "network.placement: expected 'interleaved', "),
        (FILE + "placement = [1, 2, 1, 2]", "network.placement: expected a rack for each of the 4 below"),
        (FILE + "[workload]\nsteps = 1_000_001", "workload.steps: expected less than or equal to 1000000"),
        (FILE + "[noise]\njitter = nan", "noise.jitter: expected a finite number"),
        (FILE + "[drift]\nuplink = 0", "drift: expected tables headed [[drift]]"),
        (FILE + "[[drift]]\nuplink = 0", "drift[0]: expected either rate or contention"),
        (
            FILE + "[[drift]]\nuplink = 2\ncontention = 0.5",
            "drift[0].uplink: expected one of the network's 2",
        ),
        (FILE + "cross_loss = 2", "network.cross_loss: expected less than or equal to 0.5"),
        (FILE + "[network.tier]\nswitches = 2", "network.tier: expected tables headed [[network.tier]]"),
        (FILE + "[[network.tier]]\nswitches = 2", "network.tier[0].uplink_rate: expected a rate"),
        (
            FILE + "[[network.tier]]\nzones = 2",
            "network.tier[0].zones: unknown key; expected one of placement",
        ),
        (
            FILE + '[[network.tier]]\nswitches = 3\nuplink_rate = "1 Gbit"',
            "network.tier[0].switches: expected at most 2",
        ),
        (
            FILE + '[[network.tier]]\nswitches = 2\nuplink_rate = "1"',
            "network.tier[0].uplink_rate: expected a rate with",
        ),
        (FILE + "[[drift]]\nhost = 4\ncontention = 0.5", "drift[0].host: expected a number below"),
        (
            FILE + '[[drift]]\nat = "2 min"\nsizes = 8',
            "drift[0].at: expected a time before workload.duration",
        ),
        (FILE + '[[drift]]\nevery = "9 s"\nsizes = 8', "drift[0].every: expected a period longer"),
        (FILE + '[[drift]]\nload = "busy"', "drift[0].load: expected a load of replay.seconds"),
        (FILE + '"\\u001b[2J" = 1', "network.\\x1b[2J: unknown key"),
        ("version = 1", "expected either a [network] table or a [replay] table"),
        pytest.param("a = " + "[" * 100_000, "expected TOML", id="deep"),
        pytest.param(FILE + "#" * MAX_FILE_BYTES, "expected a file of at most 4 MiB", id="long"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_what_was_expected(tmp_path, text, message):
    path = tmp_path / "mine.toml"
    path.write_text(text)
    with pytest.raises(InputError, match="^" + re.escape(f"{path}: {message}")):
        load_scenario(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stock": "ring"}, "replay.stock: expected one of the arms (default, tree)"),
        ({"sizes": ["1 MiB", "2 MiB"]}, "workload.sizes: expected sizes that replay.sizes has"),
        ({"sizes": ["8 MiB"]}, "replay.seconds.idle.default: expected 1 times"),
        ({"seconds": REPLAY["seconds"] | {"x": {"default": [1, 2]}}}, "replay.seconds.x: expected the arms"),
        ({"seconds": {"idle": {"default": [1, 0]}}}, "replay.seconds.idle.default[1]: expected greater"),
    ],
)
def test_an_incomplete_replay_is_refused(change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_scenario({"replay": REPLAY | change})


def test_an_unknown_name_lists_the_shipped_ones():
    with pytest.raises(InputError, match=r"two-rack: expected a scenario file, or one of .*two-racks"):
        load_scenario("two-rack")


scalars = st.sampled_from([0, 1, 2, -1, 0.5, True, "", "1 s", "1 Gbit", "2 MiB", "interleaved"])
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("a"), inner)
)
keys = st.sampled_from(
    ["hosts", "racks", "placement", "ranks_per_host", "host_rate", "uplink_rate", "latency"]
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(keys, values, st.sampled_from(["at", "until", "every", "ramp", "host", "rate", "sizes"]), values)
def test_any_value_gives_a_network_or_a_message(key, value, drift_key, drift_value):
    drift = [{"uplink": 0, "rate": "1 Gbit", drift_key: drift_value}]
    for table in ({"network": NETWORK | {key: value}}, {"network": NETWORK, "drift": drift}):
        try:
            assert load_scenario(table).topology(0.5).size >= 2
        except InputError as error:
            assert re.match(r"scenario: (network|drift)\S*: ", str(error))
