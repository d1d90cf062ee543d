"""The commands that wire hosts to racks and racks to a core, and shape each link."""

from dynamiccl.network.topology import Topology

INTERFACE = "eth0"
# With no card to coalesce interrupts, a receiver wakes for every frame that a slow link lets through.
# Frames of three times the usual size cost a third of the CPU, and `Shaper` keeps the payload rate the same.
MTU = 4500
ETHERNET_HEADER_BYTES = 14
TCP_IP_HEADER_BYTES = 52
# A link that was idle lets a burst through at once, so this bounds how early any message arrives.
# From about 3.5 Gbit/s a burst holds a whole 64 KiB batch of frames, which the kernel then need not split.
BURST_SECONDS = 150e-6
# A shaper whose timer fires late loses the rate that its burst cannot make up, as a real link would not.
LATE_SECONDS, SLOW_BURST_BYTES = 1e-3, 32768
# More than TCP's windows put in flight, so that a slow link delays packets and does not drop them.
QUEUE_BYTES = 64 * 2**20


def address(host: int) -> str:
    return f"10.77.0.{host + 1}"


def switch_links(topology: Topology, host_pids: list[int]) -> list[str]:
    """For `ip -batch` in the switches' namespace."""
    lines = ["link add name core type bridge mcast_snooping 0"]
    bridge_of = {"core": ""}
    for rack in range(len(topology.uplink_rates)):
        lines.append(f"link add name rack{rack} type bridge mcast_snooping 0")
        lines.append(f"link add name out{rack} mtu {MTU} type veth peer name in{rack} mtu {MTU}")
        bridge_of |= {f"rack{rack}": "", f"out{rack}": f"rack{rack}", f"in{rack}": "core"}
    for host, pid in enumerate(host_pids):
        lines.append(
            f"link add name port{host} mtu {MTU} type veth peer name {INTERFACE} mtu {MTU} netns {pid}"
        )
        bridge_of[f"port{host}"] = f"rack{topology.rack_of_host[host]}"
    for device, bridge in bridge_of.items():
        lines.append(f"link set dev {device} {'master ' + bridge if bridge else ''} up")
    return lines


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
        f"ip address add {address(host)}/24 dev {INTERFACE}",
        f"ip link set dev {INTERFACE} up",
    ]


class Shaper:
    """Limits what leaves through a device."""

    def __init__(self, device: str) -> None:
        self._device, self._burst = device, 0

    def command(self, payload_rate: float) -> str:
        """For `tc -batch`."""
        rate = payload_rate * (MTU + ETHERNET_HEADER_BYTES) / (MTU - TCP_IP_HEADER_BYTES)
        traffic = round(max(rate * BURST_SECONDS, min(rate * LATE_SECONDS, SLOW_BURST_BYTES)))
        # It never shrinks: a queued batch of frames that no longer fitted would block the link for good.
        self._burst = max(self._burst, MTU + 2 * ETHERNET_HEADER_BYTES + traffic)
        bucket = f"tbf rate {8 * rate:.0f}bit burst {self._burst} limit {QUEUE_BYTES}"
        return f"qdisc replace dev {self._device} root handle 1: {bucket}"
