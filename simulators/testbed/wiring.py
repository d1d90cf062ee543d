"""The commands that wire a topology's hosts and switches together, and shape each link."""

from typing import NamedTuple

from dynamiccl.network.layout import Impairment
from dynamiccl.network.topology import Topology

# With no card to coalesce interrupts, a receiver wakes for every frame that a slow link lets through.
# Frames of three times the usual size cost a third of the CPU, and `Shaper` keeps the payload rate the same.
MTU = 4500
# Where the kernel has them, they take much of a bridge's time. The setting is the namespace's own.
NO_BRIDGE_FILTERS = "echo 0 | tee /proc/sys/net/bridge/bridge-nf-call-* || true"
TAP_QUEUE_PACKETS = 2**15 - 1  # the most that recent kernels allow
ETHERNET_HEADER_BYTES = 14
TCP_IP_HEADER_BYTES = 52
# A link that was idle lets a burst through at once, so this bounds how early any message arrives. Without
# one, a shaper whose timer fires late would lose rate, as a real link would not. From about 500 Mbit/s a
# burst holds a whole 64 KiB batch of frames, which the kernel then need not split.
BURST_SECONDS, MOST_BURST_BYTES, FAST_BURST_SECONDS = 1e-3, 128 << 10, 150e-6
# More than TCP's windows put in flight, so that a slow link delays packets and does not drop them.
QUEUE_BYTES = 64 * 2**20


class Cable(NamedTuple):
    """An uplink, or one interface's part of a host's. Traffic goes up by `lower`, and down by `upper`."""

    node: int
    interface: int
    lower: str
    upper: str
    impairment: Impairment

    @property
    def is_delayed(self) -> bool:
        return bool(self.impairment.delay_seconds or self.impairment.loss)

    @property
    def taps(self) -> tuple[str, str]:
        return f"{self.upper}a", f"{self.upper}b"


def interface_name(interface: int) -> str:
    return f"eth{interface}"


def address(host: int, interface: int = 0) -> str:
    return f"10.77.{interface}.{host + 1}"


def cables(topology: Topology, impairments: list[Impairment]) -> list[Cable]:
    impairments, halves = list(impairments), topology.children[topology.root]
    if len(halves) == 2 and (min(halves) >= topology.hosts or topology.interfaces == 1):
        # They are in series, so one delay line does for both.
        first, second = (impairments[node] for node in halves)
        loss = 1 - (1 - first.loss) * (1 - second.loss)
        impairments[halves[0]] = first._replace(
            delay_seconds=first.delay_seconds + second.delay_seconds, loss=loss
        )
        impairments[halves[1]] = second._replace(delay_seconds=0.0, loss=0.0)
    found = []
    for node, impairment in enumerate(impairments):
        for interface in range(topology.interfaces) if node < topology.hosts else ():
            port = f"port{node}" + f"i{interface}" * bool(interface)
            found.append(Cable(node, interface, interface_name(interface), port, impairment))
        if (switch := node - topology.hosts) >= 0:
            found.append(Cable(node, 0, f"out{switch}", f"in{switch}", impairment))
    return found


def upper_port(cable: Cable) -> str:
    """The device by which a cable joins the switch above."""
    return cable.taps[1] if cable.is_delayed else cable.upper


def switch_links(topology: Topology, cables: list[Cable], host_pids: list[int]) -> list[str]:
    """For `ip -batch` in the switches' namespace, once the delay lines have made their devices."""
    bridges = [f"switch{node}" for node in range(topology.hosts, topology.root + 1)]
    lines, bridge_of = [], {}
    for cable in cables:
        there = f"netns {host_pids[cable.node]}" if cable.node < topology.hosts else ""
        lines.append(
            f"link add name {cable.upper} mtu {MTU} type veth peer name {cable.lower} mtu {MTU} {there}"
        )
        if not there:
            bridge_of[cable.lower] = f"switch{cable.node}"
        if cable.is_delayed:
            bridges.append(joint := f"{cable.upper}j")
            bridge_of |= {cable.upper: joint, cable.taps[0]: joint}
            lines += [f"link set dev {tap} mtu {MTU} txqueuelen {TAP_QUEUE_PACKETS}" for tap in cable.taps]
        bridge_of[upper_port(cable)] = f"switch{topology.uplinks[cable.node].parent}"
    lines += [f"link add name {bridge} up type bridge mcast_snooping 0" for bridge in bridges]
    return lines + [f"link set dev {device} master {bridge} up" for device, bridge in bridge_of.items()]


def host_setup(topology: Topology, host: int) -> list[str]:
    """For `sh -e` on a host."""
    names = ["127.0.0.1 localhost", "::1 localhost", "::ffff:127.0.0.1 localhost"]
    for other, name in enumerate(topology.host_names):
        names.append(f"{address(other)} {name}")
        # torch's store listens on IPv6 and looks up the name of each peer in this form.
        names.append(f"::ffff:{address(other)} {name}-mapped")
    return [
        f"hostname {topology.host_names[host]}",
        "mount -t tmpfs -o mode=1777 shm /dev/shm",
        "cat > /dev/shm/hosts <<END",
        *names,
        "END",
        "mount --bind /dev/shm/hosts /etc/hosts",
        "rm /dev/shm/hosts",
        "ip link set dev lo up",
        # Or one interface would answer for another's address, and get its traffic.
        "echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore",
        *(
            f"ip address add {address(host, number)}/24 dev {name}; ip link set dev {name} up"
            for number, name in enumerate(map(interface_name, range(topology.interfaces)))
        ),
    ]


class Shaper:
    """Limits what leaves through a device."""

    def __init__(self, device: str, queue_seconds: float | None) -> None:
        self._device, self._queue_seconds, self._burst = device, queue_seconds, 0

    def command(self, payload_rate: float) -> str:
        """For `tc -batch`."""
        rate = payload_rate * (MTU + ETHERNET_HEADER_BYTES) / (MTU - TCP_IP_HEADER_BYTES)
        traffic = round(max(rate * FAST_BURST_SECONDS, min(rate * BURST_SECONDS, MOST_BURST_BYTES)))
        # It never shrinks: a queued batch of frames that no longer fitted would block the link for good.
        self._burst = max(self._burst, MTU + 2 * ETHERNET_HEADER_BYTES + traffic)
        limit = max(round(rate * self._queue_seconds), self._burst) if self._queue_seconds else QUEUE_BYTES
        bucket = f"tbf rate {8 * rate:.0f}bit burst {self._burst} limit {limit}"
        return f"qdisc replace dev {self._device} root handle 1: {bucket}"
