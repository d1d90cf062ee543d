"""Draws networks for the testbed, each from a seed."""

from random import Random

from dynamiccl.network.topology import Topology

SHAPES = "flat", "racks", "three-tier", "sites", "sites-of-racks"


def draw(seed: int, slower: float = 1) -> tuple[str, dict]:
    """A shape's name, and a scenario of 2 to 8 hosts. Each uplink is slower than the links below it."""
    rng, shape = Random(seed), SHAPES[seed % len(SHAPES)]

    def mbit(rate: float) -> str:
        return f"{round(rate / slower)} Mbit/s"

    def between(low: float, high: float) -> float:
        return low * (high / low) ** rng.random()

    host_rate = between(1000, 4000)
    if shape == "flat":
        hosts, interfaces, rate = rng.randint(2, 6), rng.choice([1, 1, 2]), between(150, 800)
        rates = [rate] * hosts
        if hosts > 2 and rng.random() < 0.5:
            rates[rng.randrange(hosts)] /= between(2, 6)
        return shape, {
            "network": {"hosts": hosts, "interfaces": interfaces, "host_rate": [*map(mbit, rates)]}
        }
    racks = rng.choice([2, 2, 3]) if shape in ("racks", "sites") else 4
    hosts = rng.randint(racks if shape == "sites" else 2 * racks, 6 if shape == "sites" else 8)
    rate = host_rate / between(2, 16) if shape != "sites" else between(100, 900)
    network = {
        "hosts": hosts,
        "racks": racks,
        "placement": rng.sample([host % racks for host in range(hosts)], hosts),
        "host_rate": mbit(host_rate),
        "uplink_rate": mbit(rate),
    }
    far = {"cross_latency": f"{between(3, 40):.1f} ms", "queue": f"{between(15, 100):.0f} ms"}
    if shape == "racks" and racks > 2:
        network["uplink_rate"] = [mbit(rate / rng.choice([1, 1, 2.5])) for _ in range(racks)]
    elif shape == "racks" and rng.random() < 0.3:
        network["downlink_rate"] = [mbit(rate), mbit(rate / 2)]
    elif shape == "sites":
        network |= far
    elif racks == 4:
        tier = {"switches": 2, "placement": "interleaved", "uplink_rate": mbit(rate / between(2, 5))}
        network["tier"] = [tier | (far if shape == "sites-of-racks" else {})]
    return shape, {"network": network}


def cuts(topology: Topology) -> set[frozenset[int]]:
    """The structure, wherever its root is: for each link that hosts share, the side without host 0."""
    everyone = frozenset(range(topology.hosts))
    sides = (everyone - set(under) if 0 in under else frozenset(under) for under in topology.hosts_under)
    return {side for side in sides if 1 < len(side) < topology.hosts - 1}
