"""Turns the tally into Prometheus metrics at scrape time, without a lock, so training never waits."""

import socket
from collections.abc import Iterator
from itertools import accumulate
from statistics import median

import psutil
from prometheus_client import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from dynamiccl.observe.links import links
from dynamiccl.observe.tally import DURATION_BOUNDS_SECONDS, GroupTally, Tally, WorkloadTally

MAX_INTERFACES = 16

HELP = {
    "calls_total": "Collective calls.",
    "message_bytes_total": "Bytes in the messages of those calls.",
    "call_duration_seconds": "From the last rank's start to the last rank's finish, for the timed calls.",
    "arm_throughput_bytes_per_second": "The EWMA of an arm's throughput.",
    "arm_pulls_total": "Rounds in which an arm was measured.",
    "arm_current": "1 for the arm in use when not exploring.",
    "exploration_calls_total": "Calls made while exploring.",
    "exploration_seconds_total": "Time lost to not running the best arm.",
    "switches_total": "Times that the best arm changed.",
    "changes_total": "Times that an arm's throughput moved by more than noise explains.",
    "speedup_ratio": "The current arm's throughput over stock's. Absent without a valid measurement.",
    "stock_age_seconds": "From stock's last measurement to the group's latest event.",
    "link_bandwidth_bytes_per_second": "A link's payload rate at the last probe, the slower way.",
    "link_direction_bytes_per_second": "A link's payload rate at the last probe, one way.",
    "link_delay_seconds": "What a link adds to the one-way latency.",
    "link_latency_seconds": "One-way latency at the last probe.",
    "probe_seconds_total": "Time spent probing the network.",
    "rank_wait_seconds_total": "Time that the others spent waiting for this rank.",
    "round_seconds_total": "Wall time that the waits were measured over.",
    "suspensions_total": "Times that the group went back to stock.",
    "nic_bytes_total": "Bytes through a network interface, from any process.",
    "nic_packets_total": "Packets through a network interface.",
    "nic_errors_total": "Errors on a network interface.",
    "nic_drops_total": "Packets dropped by a network interface.",
}
_NIC_FIELDS = {
    "nic_bytes_total": ("bytes_recv", "bytes_sent"),
    "nic_packets_total": ("packets_recv", "packets_sent"),
    "nic_errors_total": ("errin", "errout"),
    "nic_drops_total": ("dropin", "dropout"),
}
_HISTOGRAM = "call_duration_seconds"
_BOUNDS = [floatToGoString(bound) for bound in (*DURATION_BOUNDS_SECONDS, float("inf"))]

Samples = Iterator[tuple[str, dict[str, str], float]]


class Metrics(Collector):
    def __init__(self, tally: Tally, rank: int) -> None:
        self._tally = tally
        # node-exporter merges a host's textfiles, and refuses a series that two of them hold.
        self._labels = {"reporter": str(rank)}

    def describe(self) -> list[Metric]:
        return [_family(name) for name in HELP]

    def collect(self) -> list[Metric]:
        families = {name: _family(name) for name in HELP}
        for name, labels, value in self._samples():
            family = families[_HISTOGRAM if name.startswith(_HISTOGRAM) else name]
            family.add_sample(f"dynamiccl_{name}", labels | self._labels, value)
        return [family for family in families.values() if family.samples]

    def _samples(self) -> Samples:
        workloads, groups = self._tally.workloads.copy(), self._tally.groups.copy()
        for (name, collective, size), workload in workloads.items():
            common = {"group": name, "collective": collective, "size": size}
            for metric, labels, value in _workload_samples(workload, groups.get(name)):
                yield metric, common | labels, value
        for name, group in groups.items():
            for metric, labels, value in _group_samples(group):
                yield metric, {"group": name} | labels, value
        yield from _nic_samples()


def _family(name: str) -> Metric:
    kind = "histogram" if name == _HISTOGRAM else "counter" if name.endswith("_total") else "gauge"
    return Metric(f"dynamiccl_{name.removesuffix('_total')}", HELP[name], kind)


def _workload_samples(workload: WorkloadTally, group: GroupTally | None) -> Samples:
    latest, total, pulls = workload.latest, workload.total, dict(workload.pulls)
    if not (latest and total):
        return
    yield "calls_total", {}, total.calls
    yield "message_bytes_total", {}, total.nbytes
    yield "exploration_calls_total", {}, workload.exploring_calls
    yield "exploration_seconds_total", {}, total.exploration_seconds
    yield "switches_total", {}, workload.switches
    yield "changes_total", {}, workload.changes
    counts = list(accumulate(workload.duration_counts.copy()))
    for bound, count in zip(_BOUNDS, counts, strict=True):
        yield f"{_HISTOGRAM}_bucket", {"le": bound}, count
    yield f"{_HISTOGRAM}_count", {}, counts[-1]
    yield f"{_HISTOGRAM}_sum", {}, workload.duration_seconds
    for arm, count in pulls.items():
        yield "arm_pulls_total", {"arm": arm}, count
    if group is None:  # The overflow mixes sizes, so only its sums mean anything.
        return
    for arm in latest.estimates.keys() & {*pulls, latest.best}:
        yield "arm_throughput_bytes_per_second", {"arm": arm}, latest.estimates[arm]
    yield "arm_current", {"arm": latest.best}, 1
    if total.speedup:
        yield "speedup_ratio", {}, total.speedup
    if latest.stock_time is not None:
        yield "stock_age_seconds", {}, max(0.0, group.time - latest.stock_time)


def _group_samples(group: GroupTally) -> Samples:
    members, waits, topology = group.members, group.waits, group.topology
    yield "probe_seconds_total", {}, group.probe_seconds
    yield "suspensions_total", {}, group.suspensions
    if members and waits:
        yield "round_seconds_total", {}, waits.seconds
        for rank, host, seconds in zip(members.ranks, members.hosts, waits.waits, strict=False):
            yield "rank_wait_seconds_total", {"rank": str(rank), "host": host}, seconds
    if topology:
        # Containers can share a host name, and a series must not repeat: the slowest wins.
        found = sorted(links(topology), key=lambda link: -link.rate)
        for (kind, name), link in {(link.kind, link.name): link for link in found}.items():
            labels = {"kind": kind, "link": name}
            yield "link_bandwidth_bytes_per_second", labels, link.rate
            yield "link_direction_bytes_per_second", labels | {"direction": "up"}, link.up
            yield "link_direction_bytes_per_second", labels | {"direction": "down"}, link.down
            yield "link_delay_seconds", labels, link.latency
        racks = [[node for node in nodes if node < topology.hosts] for nodes in topology.children]
        if within := [topology.path_latency(*hosts[:2]) for hosts in racks if hosts[1:]]:
            yield "link_latency_seconds", {"path": "within_rack"}, median(within)
        if topology.root > topology.hosts:
            yield "link_latency_seconds", {"path": "across_racks"}, topology.longest_latency


def _nic_samples() -> Samples:
    host, counters = socket.gethostname(), psutil.net_io_counters(pernic=True)
    # A container host has an interface for each container.
    busiest = sorted(counters, key=lambda name: -counters[name].bytes_sent)[:MAX_INTERFACES]
    for interface in busiest:
        for metric, fields in _NIC_FIELDS.items():
            for direction, field in zip(("receive", "transmit"), fields, strict=True):
                labels = {"host": host, "interface": interface, "direction": direction}
                yield metric, labels, getattr(counters[interface], field)
