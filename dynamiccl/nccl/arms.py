"""NCCL's arms and their names: "stock", "ring/simple", "tree/ll128/8"."""

from dataclasses import dataclass
from typing import ClassVar, Self

from dynamiccl.errors import InputError
from dynamiccl.plans.stock import STOCK

# Each in NCCL's own order, which is the order of the cost table.
COLLECTIVES = ("broadcast", "reduce", "all_gather", "reduce_scatter", "all_reduce")
ALGORITHMS = ("tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat")
PROTOCOLS = ("ll", "ll128", "simple")

MOST_CHANNELS = 64
# NCCL would take any count for these on trust, even one above the channels that it has.
OWN_CHANNELS = ("collnet_direct", "collnet_chain", "nvls")


@dataclass(frozen=True)
class Arm:
    """A forced choice. Stock forces nothing, and is `None` wherever an `Arm` may stand."""

    backend: ClassVar = "nccl"

    algorithm: str
    protocol: str
    channels: int = 0
    """An upper bound; 0 keeps NCCL's own count."""

    def __post_init__(self) -> None:
        if self.algorithm not in ALGORITHMS:
            raise InputError(f"arm {self.name!r}: the algorithms are {', '.join(ALGORITHMS)}")
        if self.protocol not in PROTOCOLS:
            raise InputError(f"arm {self.name!r}: the protocols are {', '.join(PROTOCOLS)}")
        if not 0 <= self.channels <= MOST_CHANNELS:
            raise InputError(f"arm {self.name!r}: NCCL has at most {MOST_CHANNELS} channels")
        if self.channels and self.algorithm in OWN_CHANNELS:
            raise InputError(f"arm {self.name!r}: {self.algorithm} takes no channel count")

    @property
    def pair(self) -> str:
        """The algorithm and protocol, which is what NCCL offers or withholds."""
        return f"{self.algorithm}/{self.protocol}"

    @property
    def name(self) -> str:
        return self.pair + (f"/{self.channels}" if self.channels else "")

    @classmethod
    def parse(cls, name: str) -> Self | None:
        match name.strip().lower().split("/"):
            case [word] if word == STOCK:
                return None
            case [algorithm, protocol]:
                return cls(algorithm, protocol)
            case [algorithm, protocol, channels] if channels.isdecimal():
                return cls(algorithm, protocol, int(channels))
        raise InputError(f"arm {name!r}: expected {STOCK} or ALGORITHM/PROTOCOL[/CHANNELS], like ring/simple")
