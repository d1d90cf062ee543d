"""Renders the report as one HTML page that loads nothing else."""

from base64 import b64encode
from itertools import islice
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dynamiccl import units
from dynamiccl.network.topology import Topology
from dynamiccl.observe import wording
from dynamiccl.observe.charts import chart
from dynamiccl.observe.diagnosis import Diagnosis
from dynamiccl.observe.history import History
from dynamiccl.observe.links import SLOW_SHARE, hosts_of, links, normal_rate, switch_names
from dynamiccl.observe.stragglers import find_stragglers, group_waits

MAX_CHARTS = 4
MAX_WAIT_TABLES = 4
MAX_MATRIX_HOSTS = 16
MAX_ROWS = 32


def render(history: History, diagnosis: Diagnosis) -> str:
    environment = Environment(
        loader=PackageLoader("dynamiccl.observe", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "rate": units.rate_text,
        "size": units.size_text,
        "time": units.time_text,
        "workload": wording.workload_text,
        "group": wording.group_text,
        "few": wording.few_text,
    }
    charts = []
    for series in history.heaviest[:MAX_CHARTS]:
        total = series.total
        change_times = history.change_times.get((total.group, total.collective, total.size), [])
        charts.append(
            (total, b64encode(chart(series, change_times, history.start, history.seconds)).decode())
        )
    waits = []
    for members, period in islice(group_waits(history), MAX_WAIT_TABLES):
        rows = zip(period.waits, period.last, members.ranks, members.hosts, strict=True)
        waits.append((period, sorted(rows, key=lambda row: -row[0])))
    probes = history.widest_probes
    return environment.get_template("page.html.j2").render(
        history=history,
        diagnosis=diagnosis,
        network=_network(probes[-1].topology) if probes else None,
        charts=charts,
        waits=waits,
        stragglers={straggler.rank for straggler in find_stragglers(history)},
        max_rows=MAX_ROWS,
    )


def _network(topology: Topology) -> dict[str, Any] | None:
    if not (found := links(topology)):
        return None
    # `links` lists the hosts first, in order. A large cluster shows its slowest and its fastest.
    hosts = sorted(range(len(topology.host_names)), key=lambda host: found[host].rate)
    if len(hosts) > MAX_MATRIX_HOSTS:
        hosts = hosts[: MAX_MATRIX_HOSTS // 2] + hosts[-MAX_MATRIX_HOSTS // 2 :]
    return {
        "topology": topology,
        "hosts": sorted(hosts, key=lambda host: topology.paths[host]),
        "switches": [(name, hosts_of(topology, node)) for node, name in switch_names(topology).items()],
        "links": sorted(found, key=lambda link: (link.kind == "host", link.rate)),
        "slow_rate": SLOW_SHARE * normal_rate(found),
    }
