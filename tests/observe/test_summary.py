"""The lines at exit say what was found and measured, and stay few."""

import subprocess
import sys

from dynamiccl.tuning.events import Probed, Suspended
from tests.observe.jobs import SIZE, SLOW, job, measured, network, observe, started


def test_names_the_network_the_arm_and_stock():
    summary = observe(job(3, topology=network((0, 1, 0, 1), uplinks=(SLOW, SLOW)))).summary()
    assert summary.splitlines() == [
        "dynamiccl (tune): 4 ranks on 4 hosts in 2 racks, host links 4.00 Gbit/s, uplinks 250 Mbit/s",
        "  all_reduce of up to 8 MiB, 6 calls: hier:256k at 268 Mbit/s; stock 67.1 Mbit/s (4.00x)",
    ]


def test_says_what_was_not_measured():
    summary = observe([started(), measured(1, stock_time=None, estimates={"hier:256k": 1e6})]).summary()
    assert "links not probed" in summary
    assert summary.endswith("hier:256k at 8.00 Mbit/s; stock was not measured")
    assert observe([started(), measured(1, "stock", estimates={})]).summary().endswith("stock, not timed")
    assert observe([]).summary() == ""


def test_no_speedup_is_claimed_over_stock_on_an_earlier_network():
    events = [started(), measured(1, rate=SIZE), measured(2, rate=10 * SIZE, stock_stale=True)]
    assert observe(events).summary().endswith("stock 67.1 Mbit/s, measured before throughput changed")
    assert observe([*events, measured(3, rate=10 * SIZE, stock_time=3)]).summary().endswith("(10.00x)")


def test_one_host_has_no_link_rates():
    summary = observe([started(), Probed(0, "world", network().restricted([0]), 0, 0)]).summary()
    assert "on one host" in summary
    assert "bit/s" not in summary


def test_stays_short_and_keeps_the_heaviest():
    events = [started()]
    for group in range(100):
        events.append(started(f"0,{group}", (0, group), ("a", "b")))
        events += [measured(1, size=2**power, group=f"0,{group}") for power in range(30)]
        events.append(Suspended(2, f"0,{group}", "two\nlines \x1b[2J"))
    lines = observe(events).summary().splitlines()
    assert len(lines) == 9
    assert all("512 MiB" in line for line in lines[1:7])
    assert lines[7] == "  and 5,988 calls at other sizes"
    assert lines[8].endswith(r"two\nlines \x1b[2J")


def test_importing_and_logging_load_nothing_heavy(tmp_path):
    code = """
import sys
from dynamiccl.observe import Observers
from dynamiccl.options import Options
Observers(Options(log=sys.argv[1])).close()
print({"matplotlib", "jinja2", "pydantic", "prometheus_client", "numpy", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "set()\n"
