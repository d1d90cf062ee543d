"""Reads stored data, and the topology of a profile or a log of version 1, which knew only hosts and racks."""

from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from dynamiccl.network.topology import Topology


@dataclass
class _Version1:
    host_of_rank: tuple[int, ...]
    rack_of_host: tuple[int, ...]
    host_names: tuple[str, ...]
    host_rates: tuple[float, ...]
    uplink_rates: tuple[float, ...]
    latency: float = 50e-6
    cross_latency: float = 100e-6


def upgrade_topology(owner: Any) -> None:
    """Rewrites the `topology` of a group or a record, as parsed from JSON. Raises ValueError if damaged."""
    if isinstance(owner, dict) and owner.get("topology") is not None:
        old = adapter(_Version1).validate_python(owner["topology"])
        owner["topology"] = asdict(Topology.of_racks(**vars(old)))


@cache
def adapter(kind: type) -> Any:
    from pydantic import TypeAdapter  # late: a job with no profile should not wait for it

    return TypeAdapter(kind)
