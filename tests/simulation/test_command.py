"""`dynamiccl simulate` as a user runs it: text, JSON, plots, logs, metrics and profiles."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import replace

import pytest

from dynamiccl.cli import Parser, main
from dynamiccl.network.scenario import load_scenario
from dynamiccl.options import Options
from dynamiccl.plans import Planner
from dynamiccl.tuning.profile import GroupProfile, Learned, Profile, save_profile

COMMAND = [sys.executable, "-m", "dynamiccl", "simulate"]
QUICK = ["--policy", "adaptive", "--runs", "1"]
HOSTILE = r"""version = 1
name = "[bold]$\\bad$ :smile:"
[replay]
ranks = 2
sizes = "8 MiB"
seconds.idle = { default = [0.2], "[/red]$x_^$" = [0.1] }
[workload]
steps = 40
"""


def run(capsys, *words):
    assert main([str(word) for word in words]) == 0
    return capsys.readouterr().out


def test_an_ascii_locale_gets_the_table():
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert b"oracle" in subprocess.check_output([*COMMAND, "even", *QUICK], env=environment)


def test_with_no_scenario_it_ends_with_flags_that_run_accepts(capsys):
    text = run(
        capsys, "simulate", "--policy", "epsilon-greedy", "--epsilon", "0,0.5", "--alpha", "0.3", "--runs", 2
    )
    for words in "moving-uplink: 6 ranks", "stock", "best fixed arm", "oracle", "± 95%", "regret by arm":
        assert words in text
    parser = Parser()
    Options.add_flags(parser)
    command = shlex.split(text.splitlines()[-1])
    assert command[:2] == ["dynamiccl", "run"]
    options = Options.from_flags(parser.parse_args(command[2:-1]))
    assert (options.policy.rpartition("=")[0], options.alpha) == ("epsilon-greedy:epsilon", 0.3)


def test_one_seed_gives_the_same_json_in_any_process_and_without_torch(tmp_path):
    def output(variables):
        argv = [
            sys.executable,
            "-X",
            "importtime",
            *COMMAND[1:],
            "two-zones",
            *QUICK,
            "--seed",
            "3",
            "--json",
        ]
        done = subprocess.run(argv, env=os.environ | variables, capture_output=True, text=True, check=True)
        assert " torch\n" not in done.stderr
        return done.stdout

    # A job's variables in the same shell must neither steer the simulator nor make it write.
    other = {"PYTHONHASHSEED": "2", "DYNAMICCL_MODE": "observe", "DYNAMICCL_LOG": str(tmp_path)}
    first = output({"PYTHONHASHSEED": "1"})
    assert first == output(other)
    assert json.loads(first)["seed"] == 3
    assert not list(tmp_path.iterdir())


def test_names_stay_text_in_the_table_and_the_plot(tmp_path, capsys):
    (scenario := tmp_path / "odd.toml").write_text(HOSTILE)
    text = run(capsys, "simulate", scenario, *QUICK, "--plot", tmp_path / "plot.svg")
    plot = (tmp_path / "plot.svg").read_text()
    for name in r"[bold]$\bad$ :smile:", "[/red]$x_^$":
        assert name in text
        assert name in plot


def test_report_reads_a_simulated_run(tmp_path, capsys):
    run(
        capsys,
        "simulate",
        "two-racks",
        "--policy",
        "ucb",
        "--policy",
        "greedy",
        "--runs",
        2,
        "--log",
        tmp_path,
    )
    assert len(list(tmp_path.iterdir())) == 1
    text = run(capsys, "report", tmp_path)
    for words in "simulated", "policy ucb", "4 hosts in 2 racks":
        assert words in text


def test_metrics_are_served_while_a_paced_run_goes_on():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = ""
    with subprocess.Popen(
        [*COMMAND, "two-racks", *QUICK, "--metrics-port", str(port), "--pace", "2"]
    ) as process:
        try:
            for _ in range(600):
                try:
                    page = direct.open(f"http://127.0.0.1:{port}/metrics", timeout=10).read().decode()
                except OSError:
                    assert process.poll() is None
                if 'arm="stock"' in page:
                    break
                time.sleep(0.1)
            assert process.poll() is None
        finally:
            process.kill()
    assert "dynamiccl_" in page
    assert 'arm="stock"' in page


@pytest.fixture
def profile(tmp_path):
    """Ranks dealt out to hosts in turn, which no scenario file can say."""
    topology = replace(load_scenario("two-racks").topology(), host_of_rank=(0, 1, 2, 3, 0, 1, 2, 3))
    learned = [Learned("all_gather", 4 << 20, 3 << 20, "stock", {"stock": 1e7})]
    group = GroupProfile("world", "gloo", tuple(range(8)), topology.host_names * 2, topology, learned)
    save_profile(Profile([group]), path := tmp_path / "profile.json")
    return path, group


def test_a_profile_gives_the_network_and_the_messages(profile, capsys):
    path, group = profile
    before = path.read_bytes()
    results = json.loads(run(capsys, "simulate", "--profile", path, *QUICK, "--model-error", 0, "--json"))
    stock_seconds = Planner(group.topology).seconds("stock", "all_gather", 3 << 20)
    assert results["stock"]["seconds"] == pytest.approx(results["steps"] * stock_seconds)
    assert path.read_bytes() == before


def test_a_scenario_lends_a_profile_its_workload_and_drift(profile, capsys):
    path, _ = profile
    text = run(capsys, "simulate", "failing-link", "--profile", path, *QUICK)
    assert "8 ranks on 4 hosts in 2 racks" in text
    assert "1,500 steps" in text
    assert main(["simulate", "moving-uplink", "--profile", str(path)]) == 2
    assert "drift[2].uplink: expected" in capsys.readouterr().err


def test_a_profile_without_a_network_is_refused(profile, capsys):
    path, group = profile
    save_profile(Profile([replace(group, topology=None)]), path)
    assert main(["simulate", "--profile", str(path)]) == 2
    assert "holds no network" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [["nowhere.toml"], ["--plot", "scenario.toml"], ["--plot", "no/such/plot.png"], ["--profile", "none"]],
)
def test_a_mistake_gets_one_line(words, capsys):
    assert main(["simulate", *words]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert words[-1] in printed.err


def test_list(capsys):
    text = run(capsys, "simulate", "--list")
    assert "two-racks        Four hosts" in text
    assert "q-learning" in text
