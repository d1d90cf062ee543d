"""A scenario: a network or a measured table, the work that runs on it, and how both drift."""

import os
import reprlib
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from importlib import resources
from operator import getitem
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from dynamiccl.errors import InputError
from dynamiccl.network.layout import Network, Tier
from dynamiccl.network.quantities import RATE_RANGE
from dynamiccl.network.sections import Drift, Name, Noise, Replay, Section, Workload
from dynamiccl.network.topology import PAYLOAD_SHARE, Topology
from dynamiccl.units import size_text, time_text

MAX_FILE_BYTES = 4 * 2**20
MAX_DRIFTS = 256


class Scenario(Section):
    """Build one with `load_scenario`. Every `seconds` counts from the scenario's start."""

    version: Literal[1]
    name: Name = "scenario"
    description: str = ""
    network: Network | None = None
    replay: Replay | None = None
    workload: Workload = Workload()
    noise: Noise = Noise()
    drift: Annotated[tuple[Drift, ...], Field(max_length=MAX_DRIFTS)] = ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.network is None) == (self.replay is None):
            raise ValueError("expected either a [network] table or a [replay] table")
        self._check_sizes("workload", self.workload.sizes)
        self.check_links(*((self.network.hosts, self.network.uplinks) if self.network else (0, 0)))
        loads = self.replay.seconds if self.replay else {}
        for number, change in enumerate(self.drift):
            key = f"drift[{number}]"
            if change.at >= self.workload.duration:
                end = time_text(self.workload.duration)
                raise ValueError(f"{key}.at: expected a time before workload.duration ({end})")
            if change.load is not None and change.load not in loads:
                raise ValueError(f"{key}.load: expected a load of replay.seconds ({', '.join(loads)})")
            self._check_sizes(key, change.sizes or ())
        return self

    def check_links(self, hosts: int, uplinks: int) -> None:
        """Raises ValueError if the drift changes a link that a network of this shape lacks."""
        for number, change in enumerate(self.drift):
            key = f"drift[{number}]"
            if change.host is not None and change.host >= hosts:
                raise ValueError(f"{key}.host: expected a number below {hosts}, since hosts count from 0")
            if change.uplink is not None and change.uplink >= uplinks:
                raise ValueError(f"{key}.uplink: expected one of the network's {uplinks} uplinks, from 0")

    def _check_sizes(self, key: str, sizes: tuple[int, ...]) -> None:
        if self.replay and not set(sizes) <= set(self.replay.sizes):
            known = ", ".join(map(size_text, self.replay.sizes))
            raise ValueError(f"{key}.sizes: expected sizes that replay.sizes has ({known})")

    def _in_force(self, seconds: float) -> list[Drift]:
        """In the order of their `at`, so that the later change wins."""
        return sorted((change for change in self.drift if change.strength(seconds)), key=lambda c: c.at)

    def topology(self, seconds: float = 0.0) -> Topology:
        """The network at this moment, in payload rates."""
        if self.network is None:
            raise InputError(f"{self.name} replays a measured table and describes no network")
        return self.drifted(self.network.topology(), seconds)

    def drifted(self, start: Topology, seconds: float) -> Topology:
        """What the changes in force at this moment make of the network `start`."""
        links = list(start.uplinks)
        # Contention takes its share of whatever rate the link has by then, so it comes last.
        for change in sorted(self._in_force(seconds), key=lambda change: change.rate is None):
            if change.changes_link:
                node = start.hosts + (change.uplink or 0) if change.host is None else change.host
                copies = start.interfaces if node < start.hosts else 1
                link, strength = links[node], float(change.strength(seconds))
                up, down = (
                    copies * _changed(rate / copies, change, strength) for rate in (link.up, link.down)
                )
                links[node] = replace(link, up=up, down=down)
        return replace(start, uplinks=tuple(links))

    def sizes(self, seconds: float = 0.0) -> tuple[int, ...]:
        """The bytes of each call in a step at this moment."""
        return [self.workload.sizes, *(c.sizes for c in self._in_force(seconds) if c.sizes)][-1]

    def load(self, seconds: float = 0.0) -> str:
        """The load of the replayed table at this moment."""
        if self.replay is None:
            raise InputError(f"{self.name} has no [replay] table")
        return [self.replay.first_load, *(c.load for c in self._in_force(seconds) if c.load)][-1]


def _changed(rate: float, change: Drift, strength: float) -> float:
    if change.rate is not None:
        return (1 - strength) * rate + strength * change.rate * PAYLOAD_SHARE
    return max(rate * (1 - strength * (change.contention or 0.0)), RATE_RANGE[0] * PAYLOAD_SHARE)


type Source = Scenario | Mapping[str, Any] | str | os.PathLike[str]


def shipped_scenarios() -> dict[str, Path]:
    """The file of each scenario that comes with dynamiccl, by name."""
    folder = Path(str(resources.files("dynamiccl.scenarios")))
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_scenario(source: Source) -> Scenario:
    """Take a file's path, a shipped scenario's name, or a dict with a file's keys (`version` optional)."""
    if isinstance(source, Scenario):
        return source
    if isinstance(source, Mapping):
        return _checked({"version": 1, **source}, "scenario")
    path = Path(source)
    if not path.exists() or path.is_dir():
        shipped = shipped_scenarios()
        if str(source) not in shipped:
            raise InputError(f"{source}: expected a scenario file, or one of {', '.join(shipped)}")
        path = shipped[str(source)]
    with path.open("rb") as file:
        raw = file.read(MAX_FILE_BYTES + 1)
    if len(raw) > MAX_FILE_BYTES:
        raise InputError(f"{path}: expected a file of at most {size_text(MAX_FILE_BYTES)}")
    try:
        table = tomllib.loads(raw.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: expected TOML in UTF-8: {error}") from None
    return _checked({"name": path.stem[:100], **table}, str(path))


def _checked(table: Mapping[str, Any], origin: str) -> Scenario:
    try:
        return Scenario.model_validate(table)
    except ValidationError as failure:
        # Another version explains every other fault, and a misspelt key explains a missing one.
        first = min(
            failure.errors(),
            key=lambda fault: (fault["loc"] != ("version",), fault["type"] != "extra_forbidden"),
        )
        raise InputError(f"{origin}: {_explained(first, table)}") from None


_TABLES: dict[Any, type[Section]] = {
    "network": Network,
    "replay": Replay,
    "workload": Workload,
    "noise": Noise,
    "drift": Drift,
}


def _explained(fault: Mapping[str, Any], table: Mapping[str, Any]) -> str:
    """One of pydantic's errors as 'key: expected ..., got ...'."""
    path = fault["loc"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    if path[2:] and path[-1] == 0 and not isinstance(reduce(getitem, path[:-1], table), list | tuple):
        key = key.removesuffix("[0]")  # The user wrote one value, not a list.
    message = fault["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    if path == ("version",):
        message = "expected 'version = 1' at the top of the file, the only format that this release reads"
    elif fault["type"] == "extra_forbidden":
        known = (Tier if "tier" in path[:-1] else _TABLES[path[0]] if path[1:] else Scenario).model_fields
        message = f"unknown key; expected one of {', '.join(known)}"
    elif fault["type"] == "missing":
        message = "expected a value, but there is none"
    elif fault["type"] == "model_type":
        message = "expected one table"
    elif path in (("drift",), ("network", "tier")) and fault["type"] == "tuple_type":
        message = f"expected tables headed [[{key[1:]}]]"
    elif fault["type"] == "string_pattern_mismatch":
        message = "expected one line of printable text"
    elif not isinstance(fault["input"], Mapping):
        message += f", got {reprlib.repr(fault['input'])}"
    # A check across keys starts its message with the key that it blames.
    text = f"{key}{'.' if ': expected' in message else ': '}{message}".lstrip(".: ")
    return text if text.isprintable() else repr(text)[1:-1]
