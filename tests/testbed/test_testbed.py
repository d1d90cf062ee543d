"""The testbed builds the network it was given, keeps hosts apart, and leaves nothing behind."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from dynamiccl.errors import InputError
from simulators.testbed import Testbed, available

pytestmark = [
    pytest.mark.alone,
    pytest.mark.skipif(not available(), reason="needs network namespaces, ip and tc"),
]

ROOT = Path(__file__).parents[2]
CLI = [sys.executable, "-m", "simulators.testbed"]
PAIR = {"hosts": 2, "racks": 2, "host_rate": "1 Gbit/s", "uplink_rate": "100 Mbit/s"}
SINK = """
import socket
server = socket.create_server(("", 5000))
print(flush=True)
while True:
    with server.accept()[0] as peer:
        while peer.recv(1 << 20): pass
"""
SEND = """
import socket, sys
peer = socket.create_connection((sys.argv[1], 5000), float(sys.argv[2]))
peer.sendall(bytes(1 << 20))
peer.shutdown(socket.SHUT_WR)
peer.recv(1)
"""


@pytest.fixture(scope="module")
def bed():
    with Testbed("two-racks") as bed:
        yield bed


def output(argv):
    return subprocess.check_output(argv, text=True, cwd=ROOT, timeout=120)


def shapers(namespaces):
    """Each shaped device, as the kernel reports it."""
    qdiscs = json.loads(output(namespaces.command(["tc", "-json", "-stats", "qdisc"])))
    return {qdisc["dev"]: qdisc for qdisc in qdiscs if qdisc["kind"] == "tbf"}


def mbits(namespaces):
    """To two digits, since the shaper's rate allows for the size of its frames."""
    return {dev: float(f"{q['options']['rate'] * 8e-6:.1e}") for dev, q in shapers(namespaces).items()}


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return holds


def send(bed, host, target, timeout=30):
    argv = [sys.executable, "-c", SEND, target, str(timeout)]
    return subprocess.run(bed.command(host, argv), capture_output=True, text=True)


def listen(bed, host):
    with bed.popen(host, [sys.executable, "-c", SINK], stdout=subprocess.PIPE).stdout as ready:
        ready.readline()


def test_each_host_has_its_own_name_clock_and_shared_memory(bed):
    script = (
        "import os, socket, time; name = socket.gethostname(); open('/dev/shm/' + name, 'w');"
        "clock = round(time.time() - time.monotonic());"
        "print(name, socket.gethostbyname(name), clock, os.listdir('/dev/shm'))"
    )
    lines = bed.run([sys.executable, "-c", script], capture=True).stdout.splitlines()
    names, addresses, clocks, files = zip(*map(str.split, lines), strict=True)
    assert names == bed.topology.host_names
    assert list(addresses) == [bed.address(host) for host in range(4)]
    assert [round(int(clocks[0]) - int(clock), -2) for clock in clocks] == [0, 1000, 2000, 3000]
    assert list(files) == [f"['{name}']" for name in names]
    assert not Path("/dev/shm/host0").exists()


def test_the_only_route_is_to_the_other_hosts(bed):
    routes = json.loads(output(bed.command(0, ["ip", "-json", "route"])))
    assert [route["dst"] for route in routes] == ["10.77.0.0/24"]
    assert json.loads(output(bed._switches.command(["ip", "-json", "route"]))) == []


def test_a_link_that_slows_under_load_goes_on_carrying():
    """Whole batches of frames are waiting at the uplink when it slows."""
    flow = "import socket; peer = socket.create_connection(('host1', 5000))\n"
    flow += "while True: peer.sendall(bytes(1 << 20))"
    with Testbed({"network": PAIR | {"host_rate": "40 Gbit/s", "uplink_rate": "4 Gbit/s"}}) as bed:

        def carries():
            before = shapers(bed._switches)["out0"]["bytes"]
            return eventually(lambda: shapers(bed._switches)["out0"]["bytes"] > before + (1 << 20))

        listen(bed, 1)
        bed.popen(0, [sys.executable, "-c", flow], stderr=subprocess.DEVNULL)
        for rate in ["4 Gbit/s", "100 Mbit/s"] * 4:
            bed.set_uplink(0, rate)
            assert carries(), rate


def test_only_traffic_between_racks_meets_the_uplinks(bed):
    def carried(target):
        listen(bed, target)
        before = shapers(bed._switches)
        assert send(bed, 0, f"host{target}").returncode == 0
        after = shapers(bed._switches)
        assert not any(qdisc["drops"] for qdisc in after.values())
        return {dev for dev in after if after[dev]["bytes"] - before[dev]["bytes"] > 1 << 20}

    assert carried(2) == {"port2"}
    assert carried(1) == {"out0", "in1", "port1"}


def test_links_are_shaped_both_ways_and_can_be_changed_and_cut():
    with Testbed({"network": PAIR}) as bed:
        bed.set_uplink(1, "20 Mbit/s")
        bed.set_host_link(0, "300 Mbit/s")
        uplinks = {"out0": 97, "in0": 97, "out1": 19, "in1": 19}
        assert mbits(bed._switches) == {"port0": 290, "port1": 970, **uplinks}
        assert [mbits(host) for host in bed._hosts] == [{"eth0": 290}, {"eth0": 970}]
        listen(bed, 1)
        assert send(bed, 0, "host1").returncode == 0
        bed.cut(1)
        assert "TimeoutError" in send(bed, 0, "host1", timeout=0.3).stderr


def test_drift_is_played():
    with Testbed({"network": PAIR, "drift": [{"at": "100 ms", "uplink": 0, "contention": 0.9}]}) as bed:
        assert mbits(bed._switches)["in0"] == 97
        bed.play()
        assert eventually(lambda: mbits(bed._switches)["in0"] == 9.7)
        assert mbits(bed._switches)["in1"] == 97


def test_a_host_can_start_a_command_on_another_in_the_same_directory(bed, tmp_path):
    nested = bed.command(0, bed.command(3, ["sh", "-c", 'echo "$(hostname) $(pwd -P) $0"', "two words"]))
    assert subprocess.check_output(nested, text=True, cwd=tmp_path) == f"host3 {tmp_path} two words\n"


def test_torchrun_needs_no_flags(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import os, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "x = torch.tensor([dist.get_rank() + 1])\n"
        "dist.all_reduce(x)\n"
        "os.write(1, f'{x.item()}\\n'.encode())\n"
        # Or one of Gloo's threads may free `x` while Python shuts down, which aborts the process.
        "dist.destroy_process_group()\n"
    )
    with Testbed({"network": PAIR | {"ranks_per_host": [2, 1]}}) as bed:
        done = bed.run([sys.executable, "-m", "torch.distributed.run", script], capture=True, timeout=300)
    assert (done.returncode, done.stdout.split()) == (0, ["6"] * 3), done.stderr
    assert "hostname of the client socket" not in done.stderr


def test_per_rank_sets_what_torchrun_would():
    with Testbed({"network": PAIR | {"ranks_per_host": [1, 2]}}) as bed:
        echo = "echo $(hostname) $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $MINE"
        lines = bed.run(
            ["sh", "-c", echo], per_rank=True, capture=True, env={"MINE": "x"}
        ).stdout.splitlines()
    assert lines == ["host0 0/3 0/1 x", "host1 1/3 0/2 x", "host1 2/3 1/2 x"]


def test_a_job_past_its_timeout_is_stopped(bed):
    job = bed.start(["sleep", "600"])
    with pytest.raises(subprocess.TimeoutExpired):
        job.wait(0.1)
    assert [process.returncode for process in job.processes] == [-signal.SIGTERM] * 4


@pytest.mark.parametrize(("failure", "code"), [("exit 7", 7), ("kill -9 $$", 137)])
def test_the_first_failure_ends_the_others_and_is_passed_on(failure, code):
    script = f"[ $PET_NODE_RANK = 2 ] && {failure}; exec sleep 600"
    assert subprocess.run([*CLI, "even", "--", "sh", "-c", script], cwd=ROOT, timeout=120).returncode == code


@pytest.mark.parametrize(
    "user", [["unshare", "-Urn"], ["unshare", "--map-user=1000", "--map-group=1000"]], ids=["Urn", "ordinary"]
)
def test_it_needs_no_real_root(user):
    if subprocess.run([*user, "true"]).returncode:
        pytest.skip("user namespaces are switched off")
    assert sorted(output([*user, *CLI, "even", "--", "hostname"]).split()) == [f"host{n}" for n in range(4)]


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_outlives_sigkill(kill):
    def machine():
        return Path("/proc/self/mountinfo").read_text(), Path("/etc/hosts").read_text(), psutil.net_if_addrs()

    before = machine()
    argv = [*CLI, "even", "--", "sh", "-c", "setsid sleep 600 & echo; wait"]
    with subprocess.Popen(argv, cwd=ROOT, stdout=subprocess.PIPE, start_new_session=True) as testbed:
        assert testbed.stdout.read(4) == b"\n" * 4
        family = psutil.Process(testbed.pid).children(recursive=True)
        assert len(family) == 5 + 4 + 4  # keepers, shells, sleeps
        kill(testbed.pid, signal.SIGKILL)
    assert eventually(lambda: not any(Path(f"/proc/{process.pid}/ns/net").exists() for process in family))
    assert machine() == before


PING = """
import socket, sys, time
peer = socket.socket(type=socket.SOCK_DGRAM)
peer.connect((sys.argv[1], 9))
peer.settimeout(0.5)
for _ in range(2):  # the second needs no ARP. A closed port answers with an error.
    began = time.monotonic()
    peer.send(b"")
    try: peer.recv(1)
    except ConnectionRefusedError: seconds = time.monotonic() - began
    except TimeoutError: seconds = float("inf")
print(seconds)
"""
COUNT = """
import socket
(server := socket.socket(type=socket.SOCK_DGRAM)).bind(("", 5000))
server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
print(flush=True)
count = 0
while server.recv(9) != b"end": count += 1
print(count)
"""
SCATTER = """
import socket, sys, time
peer = socket.socket(type=socket.SOCK_DGRAM)
for data in [b""] * 400 + [b"end"] * 100:
    peer.sendto(data, (sys.argv[1], 5000))
    time.sleep(0.001)
"""


def round_trip(bed, host, other):
    return float(output(bed.command(host, [sys.executable, "-c", PING, bed.address(other)])))


def test_each_tier_adds_its_latency_and_a_cut_uplink_comes_back():
    tier = {"switches": 2, "uplink_rate": "50 Mbit/s", "downlink_rate": "20 Mbit/s", "cross_latency": "40 ms"}
    with Testbed(
        {"network": PAIR | {"hosts": 4, "racks": 4, "cross_latency": "5 ms", "tier": [tier]}}
    ) as bed:
        assert round_trip(bed, 0, 1) >= 0.01
        assert 0.08 <= round_trip(bed, 0, 2) < float("inf")
        assert [mbits(bed._switches)[device] for device in ("out4", "in4")] == [49, 19]
        bed.cut(uplink=4)
        assert round_trip(bed, 0, 1) < round_trip(bed, 0, 2) == float("inf")
        bed.restore(uplink=4)
        assert eventually(lambda: round_trip(bed, 0, 2) < float("inf"))


def test_a_lossy_link_loses_its_share():
    with Testbed({"network": PAIR | {"cross_loss": 0.25}}) as bed:
        assert eventually(lambda: round_trip(bed, 0, 1) < float("inf"))
        with bed.popen(1, [sys.executable, "-c", COUNT], stdout=subprocess.PIPE) as counter:
            counter.stdout.readline()
            output(bed.command(0, [sys.executable, "-c", SCATTER, bed.address(1)]))
            assert 260 < int(counter.stdout.read()) < 340


def test_each_interface_carries_its_own_addresss_traffic():
    with Testbed({"network": {"hosts": 2, "host_rate": "1 Gbit/s", "interfaces": 2}}) as bed:
        assert bed.environment(0)["GLOO_SOCKET_IFNAME"] == "eth0,eth1"
        listen(bed, 1)
        assert send(bed, 0, "10.77.1.2").returncode == 0
        sent = {device: qdisc["bytes"] for device, qdisc in shapers(bed._switches).items()}
        assert sent["port1i1"] > 50 * sent["port1"]


def test_what_it_cannot_play_is_said():
    with pytest.raises(InputError, match="at most 64 hosts"):
        Testbed({"network": PAIR | {"hosts": 65}})
