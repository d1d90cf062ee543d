"""The tables of a scenario file, each checked on its own."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from dynamiccl.network.quantities import MAX_SECONDS, OneOrMany, Rate, Size, Time

MAX_RANKS = 4096
MAX_STEPS = 1_000_000
MAX_SIZES = 64
MAX_NAMES = 256
MAX_MODEL_ERROR = 0.9
# A ramp is a staircase, so that the testbed reshapes a link, and the simulator costs its plans, this often.
RAMP_STAIRS = 16

Count = Annotated[int, Field(strict=True, ge=1, le=MAX_RANKS)]
Index = Annotated[int, Field(strict=True, ge=0, lt=MAX_RANKS)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Name = Annotated[str, Field(pattern=r"^\P{C}+$", max_length=100)]
Sizes = Annotated[tuple[Size, ...], Field(min_length=1, max_length=MAX_SIZES), OneOrMany]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


_Row = tuple[Annotated[Number, Field(ge=1e-9, le=MAX_SECONDS)], ...]


class Replay(Section):
    """A measured table in place of a network: `seconds[load][arm]` has one entry for each of `sizes`."""

    ranks: Count
    nodes: Count | None = None
    stock: Name = "default"
    sizes: Sizes
    seconds: Annotated[
        dict[Name, Annotated[dict[Name, _Row], Field(max_length=MAX_NAMES)]],
        Field(min_length=1, max_length=MAX_NAMES),
    ]

    @property
    def first_load(self) -> str:
        return next(iter(self.seconds))

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.nodes and self.nodes > self.ranks:
            raise ValueError(f"nodes: expected at most one for each of the {self.ranks} ranks")
        if len(set(self.sizes)) != len(self.sizes):
            raise ValueError("sizes: expected each size once")
        arms = self.seconds[self.first_load].keys()
        if self.stock not in arms:
            raise ValueError(f"stock: expected one of the arms ({', '.join(arms)}), got {self.stock!r}")
        if "stock" in arms and self.stock != "stock":
            raise ValueError("stock: expected 'stock', since an arm has that name")
        for load, rows in self.seconds.items():
            if rows.keys() != arms:
                raise ValueError(f"seconds.{load}: expected the arms of the first load ({', '.join(arms)})")
            for arm, row in rows.items():
                if len(row) != len(self.sizes):
                    raise ValueError(f"seconds.{load}.{arm}: expected {len(self.sizes)} times, one per size")
        return self


class Workload(Section):
    """Each step computes, then makes one call at each of `sizes`. The steps span `duration` evenly."""

    collective: Literal["all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"] = "all_reduce"
    sizes: Sizes = (8 * 2**20,)
    compute: Time = 0.0
    steps: Annotated[int, Field(strict=True, ge=1, le=MAX_STEPS)] = 1000
    duration: Annotated[Time, Field(gt=0)] = 60.0


class Noise(Section):
    """Every time is multiplied by log-normal jitter, and now and then by a spike.

    `model_error` is how far the cost model may fall short of a true time, as a share of it.
    """

    jitter: Annotated[Number, Field(ge=0, le=1)] = 0.05
    spike_chance: Annotated[Number, Field(ge=0, le=1)] = 0.0
    spike_factor: tuple[Number, Number] = (2.0, 6.0)
    model_error: Annotated[Number, Field(ge=0, le=MAX_MODEL_ERROR)] = 0.1
    model_error_every: Annotated[Time, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not 1 <= self.spike_factor[0] <= self.spike_factor[1] <= 1000:
            raise ValueError("spike_factor: expected [least, most], both from 1 to 1000")
        return self


class Drift(Section):
    """One change: to a link's rate, to the workload's sizes, or to a replay's load."""

    at: Time = 0.0
    until: Time | None = None
    every: Time | None = None
    ramp: Time = 0.0
    uplink: Index | None = None
    host: Index | None = None
    rate: Rate | None = None
    contention: Annotated[Number, Field(ge=0, le=0.999)] | None = None
    sizes: Sizes | None = None
    load: Name | None = None

    @property
    def changes_link(self) -> bool:
        return self.uplink is not None or self.host is not None

    @model_validator(mode="after")
    def _one_change(self) -> Self:
        given = {key for key, value in self if value is not None}
        if len(given & {"uplink", "host", "sizes", "load"}) != 1:
            raise ValueError("expected exactly one of uplink, host, sizes and load")
        amounts = given & {"rate", "contention"}
        if self.changes_link and len(amounts) != 1:
            raise ValueError("expected either rate or contention for this link")
        if not self.changes_link and (amounts or self.ramp):
            raise ValueError("expected rate, contention and ramp only with uplink or host")
        if self.until is not None and self.until <= self.at:
            raise ValueError("until: expected a time later than 'at'")
        if self.every is not None and (self.until is None or self.every <= self.until - self.at):
            raise ValueError("every: expected a period longer than the time from 'at' to 'until'")
        return self

    def strength(self, seconds: Any) -> Any:
        """How far the change has come, from 0 to 1, at one moment or at each of an array of them."""
        # The nanosecond keeps rounding from moving a change that falls exactly on a step.
        age = seconds - self.at + 1e-9
        begun = age >= 0
        if self.every:
            age %= self.every
        lasting = self.until is None or age < self.until - self.at
        stair = np.clip(np.floor(RAMP_STAIRS * age / self.ramp) / RAMP_STAIRS, 0, 1) if self.ramp else 1.0
        return (begun & lasting) * stair
