"""On a real network, the diagnosis tells a slow link from a slow rank from nothing at all."""

import sys
from pathlib import Path

import pytest

from simulators.testbed import Testbed, available

pytestmark = [
    pytest.mark.alone,
    pytest.mark.skipif(not available(), reason="needs network namespaces, ip and tc"),
]

TRAIN = Path(__file__).with_name("train.py")
# Slow enough for the shapers, and not a busy CPU, to set the rates.
EVEN = {"network": {"hosts": 4, "host_rate": "400 Mbit/s"}}


@pytest.fixture
def findings(tmp_path, report):
    def run(bed, *arguments):
        command = [sys.executable, "-m", "dynamiccl", "run", "--log", tmp_path, TRAIN, *arguments]
        done = bed.run(command, timeout=300, capture=True)
        assert done.returncode == 0, done.stderr
        return report(tmp_path).split("\n\n")[1].splitlines()

    return run


def test_names_the_slow_link(findings):
    with Testbed(EVEN) as bed:
        bed.set_host_link(2, "50 Mbit/s")
        finding, *others = findings(bed, "40")
    # The host behind the link finishes late, and may then arrive late.
    assert all(other.endswith("Its slow link may be the cause.") for other in others)
    assert finding.startswith(f"Slow link: the link to host {bed.topology.host_names[2]} carries")


def test_names_a_slow_rank_and_not_the_network(findings):
    with Testbed(EVEN) as bed:
        (finding,) = findings(bed, "60", "1")
    assert finding.startswith(f"Straggler: rank 1 on {bed.topology.host_names[1]}")


def test_finds_nothing_wrong_on_a_healthy_network(findings):
    with Testbed(EVEN) as bed:
        assert findings(bed, "100") == ["Nothing wrong was found."]
