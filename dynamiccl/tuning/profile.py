"""A profile: what a job learned, kept in a JSON file as a prior for the next run."""

import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from typing import Any

from dynamiccl.errors import InputError
from dynamiccl.network.stored import adapter, upgrade_topology
from dynamiccl.network.topology import Topology
from dynamiccl.plans.plan import COLLECTIVES

FORMAT = "dynamiccl-profile"
VERSION = 2
LARGEST_NBYTES = 64 << 20


@dataclass(frozen=True)
class Learned:
    """One collective at one size class."""

    collective: str
    size: int
    nbytes: int
    """A message that the job really sent in this class."""
    best: str
    estimates: dict[str, float]
    """Bytes per second, for each arm that was measured."""

    def __post_init__(self) -> None:
        if self.collective not in COLLECTIVES:
            raise ValueError(f"collective must be one of {', '.join(COLLECTIVES)}")
        if not 0 < self.nbytes <= self.size < 1 << 63:
            raise ValueError("nbytes must be positive and at most size, which must be under 2^63")
        if self.best not in self.estimates or not all(
            0 < rate < float("inf") for rate in self.estimates.values()
        ):
            raise ValueError("estimates must be positive, and include the best arm")


@dataclass(frozen=True)
class GroupProfile:
    group: str
    backend: str
    """'gloo' or 'nccl'."""
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    """The host name of each rank."""
    topology: Topology | None
    """None for NCCL, and for a job that ended before a probe was worth its time."""
    learned: list[Learned]

    def __post_init__(self) -> None:
        if len(self.hosts) != len(self.ranks) or (self.topology and self.topology.size != len(self.ranks)):
            raise ValueError("ranks, hosts and topology must be of one size")


@dataclass(frozen=True)
class Profile:
    groups: list[GroupProfile]
    format: str = FORMAT
    version: int = VERSION


def load_profile(path: str | Path) -> Profile:
    """Raises InputError, naming the file and the cause, for one that is damaged or from a newer version."""
    status = Path(path).stat()
    if not S_ISREG(status.st_mode):  # reading a pipe could wait for ever
        raise InputError(f"{path}: not a profile: it is not a regular file")
    if status.st_size > LARGEST_NBYTES:
        raise InputError(f"{path}: a profile is at most {LARGEST_NBYTES >> 20} MiB")
    try:
        data = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not a profile, or a damaged one: {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise InputError(f'{path}: not a profile: it lacks "format": "{FORMAT}"')
    if data.get("version") not in (1, VERSION):
        raise InputError(
            f"{path}: has format version {data.get('version')!r}; this dynamiccl reads 1 to {VERSION}"
        )
    try:
        if data["version"] == 1 and isinstance(data.get("groups"), list):
            for group in data["groups"]:
                upgrade_topology(group)
        return adapter(Profile).validate_python(data | {"version": VERSION})
    except ValueError as error:
        first: Any = error.errors()[0] if hasattr(error, "errors") else {"loc": ["topology"], "msg": error}
        raise InputError(f"{path}: damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def save_profile(profile: Profile, path: str | Path) -> None:
    """A reader, or a crash, sees the old file or the new one and never a part."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as folder:
        draft = Path(folder, target.name)
        with draft.open("wb") as file:
            file.write(adapter(Profile).dump_json(profile, indent=1))
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
