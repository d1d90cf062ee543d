"""A scenario's [network] table: hosts, the racks that they are in, and any tiers of switches above those."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from dynamiccl.network.quantities import OneOrMany, Rate, Time
from dynamiccl.network.sections import MAX_RANKS, Count, Index, Number, Section
from dynamiccl.network.topology import PAYLOAD_SHARE, Topology, Uplink

MAX_TIERS, MAX_INTERFACES = 16, 8
LATENCY = 50e-6


def _one_message(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    try:
        return handler(value)
    except ValueError:
        raise ValueError("expected 'interleaved', 'contiguous' or a list of numbers") from None


Rates = Annotated[tuple[Rate, ...], Field(min_length=1, max_length=MAX_RANKS), OneOrMany]
Placement = Annotated[Literal["interleaved", "contiguous"] | tuple[Index, ...], WrapValidator(_one_message)]
Loss = Annotated[Number, Field(ge=0, le=0.5)]


class Impairment(NamedTuple):
    """What the testbed adds to one uplink, each way."""

    delay_seconds: float
    loss: float
    queue_seconds: float | None


class Switches(Section):
    """One level of switches. Rates are line rates in bytes per second, and a tuple of one stands for all.

    `cross_latency` and `cross_loss` are between two hosts whose traffic must use these uplinks and no higher.
    """

    placement: Placement = "contiguous"
    uplink_rate: Rates | None = None
    downlink_rate: Rates | None = None
    cross_latency: Time | None = None
    cross_loss: Loss | None = None
    queue: Annotated[Time, Field(gt=0)] | None = None

    def placed(self, below: int, count: int) -> tuple[int, ...]:
        if self.placement == "interleaved":
            return tuple(each % count for each in range(below))
        if self.placement == "contiguous":
            return tuple(each * count // below for each in range(below))
        return self.placement

    def check(self, below: int, count: int, key: str, noun: str, lower: str) -> None:
        if count > below:
            raise ValueError(f"{key}: expected at most {below}, since every {noun} needs a {lower}")
        if count > 1 and self.uplink_rate is None:
            raise ValueError(f"uplink_rate: expected a rate, since there are several {key}")
        for name in "uplink_rate", "downlink_rate", "cross_loss", "queue":
            if count == 1 and getattr(self, name) is not None:
                raise ValueError(f"{key}: expected 2 or more, since {name} is given")
        _check_lengths(self, ("uplink_rate", "downlink_rate"), count, noun)
        if len(placed := self.placed(below, count)) != below or set(placed) != set(range(count)):
            raise ValueError(
                f"placement: expected a {noun} for each of the {below} below, "
                f"using every number from 0 to {count - 1} ({key} = {count})"
            )


class Tier(Switches):
    switches: Annotated[Count, Field(ge=2)]


class Network(Switches):
    """Its own level of switches is the racks."""

    hosts: Count
    ranks_per_host: Annotated[tuple[Count, ...], Field(min_length=1), OneOrMany] = (1,)
    interfaces: Annotated[int, Field(strict=True, ge=1, le=MAX_INTERFACES)] = 1
    host_rate: Rates
    latency: Time = LATENCY
    loss: Loss = 0.0
    racks: Count = 1
    tier: Annotated[tuple[Tier, ...], Field(max_length=MAX_TIERS)] = ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.check(self.hosts, below := self.racks, "racks", "rack", "host")
        _check_lengths(self, ("ranks_per_host", "host_rate"), self.hosts, "host")
        if sum(_each(self.ranks_per_host, self.hosts)) > MAX_RANKS:
            raise ValueError(f"ranks_per_host: expected at most {MAX_RANKS} ranks in all")
        for number, tier in enumerate(self.tier):
            try:
                tier.check(below, tier.switches, "switches", "switch", "rack or switch below it")
            except ValueError as error:
                raise ValueError(f"tier[{number}].{error}") from None
            below = tier.switches
        return self

    @property
    def _levels(self) -> list[tuple[Switches, int]]:
        """Those that have uplinks, from the racks up."""
        return [(self, self.racks)] * (self.racks > 1) + [(tier, tier.switches) for tier in self.tier]

    @property
    def uplinks(self) -> int:
        """How many switches have one."""
        return sum(count for _, count in self._levels)

    def topology(self) -> Topology:
        """The network before any drift."""
        ups = downs = [rate * self.interfaces for rate in _each(self.host_rate, self.hosts)]
        latency, added, links = self.latency, self.latency, list[Uplink]()
        for level, count in [*self._levels, (Switches(), 1)]:
            first = len(links) + len(ups)
            for switch, up, down in zip(level.placed(len(ups), count), ups, downs, strict=True):
                links.append(Uplink(first + switch, up * PAYLOAD_SHARE, down * PAYLOAD_SHARE, added / 2))
            ups = list(_each(level.uplink_rate or (), count))
            downs = list(_each(level.downlink_rate or (), count)) or ups
            added = self.latency if level.cross_latency is None else max(0.0, level.cross_latency - latency)
            latency += added
        ranks = _each(self.ranks_per_host, self.hosts)
        host_of_rank = tuple(host for host, count in enumerate(ranks) for _ in range(count))
        names = tuple(f"host{host}" for host in range(self.hosts))
        return Topology(host_of_rank, names, tuple(links), self.interfaces)

    def impairments(self) -> list[Impairment]:
        """For each uplink of the topology. Only a latency that the file gives is played."""
        latency, loss = self.latency * ("latency" in self.model_fields_set), self.loss
        found = [Impairment(latency / 2, 1 - (1 - loss) ** 0.5, None)] * self.hosts
        for level, count in self._levels:
            added = max(0.0, (level.cross_latency or 0.0) - latency)
            passed = (1 - max(loss, level.cross_loss or 0.0)) / (1 - loss)
            found += [Impairment(added / 2, 1 - passed**0.5, level.queue)] * count
            latency, loss = latency + added, 1 - passed * (1 - loss)
        return found


def _check_lengths(section: Section, keys: tuple[str, ...], count: int, noun: str) -> None:
    for key in keys:
        if len(getattr(section, key) or "1") not in (1, count):
            raise ValueError(f"{key}: expected one value, or one for each {noun} ({count})")


def _each(values: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    return values * count if len(values) == 1 else values
