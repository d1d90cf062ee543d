"""Made-up jobs as streams of events, and ways to read back what the observers made of them."""

import random
import socket
import time
import urllib.request
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families

from dynamiccl.network.topology import Topology
from dynamiccl.observe import Observers
from dynamiccl.options import Options
from dynamiccl.tuning.events import Changed, Measured, Probed, Started, Switched, Waits

HOSTS = ("node0", "node1", "node2", "node3")
SIZE = 2**23
FAST, SLOW = 5e8, 31.25e6


def network(racks=(0, 0, 0, 0), rates=(FAST,) * 4, uplinks=(FAST,), names=HOSTS):
    return Topology.of_racks(tuple(range(len(racks))), racks, names, rates, uplinks)


def started(group="world", ranks=(0, 1, 2, 3), hosts=HOSTS, mode="tune"):
    return Started(0.0, group, ranks, hosts, "gloo", mode, "adaptive")


def measured(time, arm="hier:256k", *, rate=SIZE * 4.0, size=SIZE, group="world", **fields):
    """Two calls. By default each takes 0.25 s, where stock takes 1 s."""
    defaults = {
        "collective": "all_reduce",
        "calls": 2,
        "nbytes": 2 * size,
        "durations": (size / rate,) * 2,
        "exploring": False,
        "exploration_seconds": 0.0,
        "best": arm,
        "estimates": {"stock": float(SIZE), arm: rate},
        "stock_time": 0.0,
    }
    return Measured(time, group, size=size, arm=arm, **defaults | fields)


def job(rounds=60, *, topology=None, late=lambda step: {}, rate=lambda step: SIZE * 4.0, arm="hier:256k"):
    """A round a second. In each, a random rank is a little late; `late` gives longer waits by rank."""
    rng, topology = random.Random(0), topology or network()
    yield started(ranks=topology.host_of_rank, hosts=topology.host_names)
    yield Probed(0.0, "world", topology, 0.5, 2**24)
    yield Switched(0.0, "world", "all_reduce", SIZE, "stock", arm)
    for step in range(1, rounds + 1):
        yield measured(step, arm, rate=rate(step))
        if rate(step) != rate(step - 1):
            yield Changed(step, "world", "all_reduce", SIZE, arm, rate(step - 1), rate(step))
        waits = {rng.randrange(topology.size): rng.expovariate(4)} | late(step)
        yield Waits.of(step, "world", 1.0, tuple(waits.get(rank, 0.0) for rank in range(topology.size)))


def observe(events, rank=0, registry=None, **options):
    with closing(Observers(Options.load(options), rank=rank, registry=registry)) as observers:
        for event in events:
            observers(event)
    return observers


def free_port(count=1):
    """The first of `count` loopback ports in a row that are free now."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first:
            port = first.getsockname()[1]
            try:
                for offset in range(1, count):
                    socket.create_server(("127.0.0.1", port + offset)).close()
            except OSError:
                continue
            return port


def get(port, path="/metrics"):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}{path}", timeout=60) as response:
        return response.read().decode()


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return result
