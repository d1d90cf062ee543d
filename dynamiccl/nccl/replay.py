"""Turns nccl-tests logs, one for each load and config, into a scenario that replays them."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dynamiccl.errors import InputError
from dynamiccl.nccl.arms import Arm
from dynamiccl.nccl.logs import Run, read_run
from dynamiccl.network.scenario import load_scenario
from dynamiccl.network.sections import MAX_SIZES
from dynamiccl.plans.stock import STOCK
from dynamiccl.units import size_text

LOG_SUFFIXES = (".txt", ".log", ".out")
STEPS_PER_LOAD = 2000
SECONDS_PER_LOAD = 60

Note = Callable[[str], None]


def import_logs(paths: Sequence[Path], note: Note) -> str:
    """The scenario as TOML. It runs the largest size under each load in turn, lightest first."""
    files = _files(paths)
    runs = {path: read_run(path) for path in files.values()}
    first = _check_alike(runs)
    sizes = _common_sizes(runs, note)
    arms = sorted({arm for _, arm in files}, key=lambda arm: (arm != STOCK, arm))
    if STOCK not in arms:
        note(f"no log is named LOAD.default.txt, so {arms[0]!r} is the baseline")

    seconds: dict[str, dict[str, list[float]]] = {load: {} for load, _ in sorted(files)}
    for load, rows in seconds.items():
        for arm in arms:
            if (load, arm) not in files:
                raise InputError(f"load {load!r} has no log for {arm!r}; every load needs the same configs")
            rows[arm] = [float(f"{runs[files[load, arm]].seconds[size]:.8g}") for size in sizes]
    loads = sorted(seconds, key=lambda load: sum(map(sum, seconds[load].values())))
    table = {
        "version": 1,
        "description": "Measured by nccl-tests",
        "workload": {
            "collective": first.collective,
            "sizes": sizes[-1:],
            "steps": STEPS_PER_LOAD * len(loads),
            "duration": f"{SECONDS_PER_LOAD * len(loads)} s",
        },
        "drift": [{"at": f"{SECONDS_PER_LOAD * i} s", "load": load} for i, load in enumerate(loads) if i],
        "replay": {
            "ranks": first.ranks,
            "nodes": first.nodes,
            "stock": arms[0],
            "sizes": sizes,
            "seconds": {load: seconds[load] for load in loads},
        },
    }
    load_scenario(table)
    return "\n".join(_toml(table)) + "\n"


def _files(paths: Sequence[Path]) -> dict[tuple[str, str], Path]:
    files: dict[tuple[str, str], Path] = {}
    for given in paths:
        inside = [path for path in sorted(given.glob("[!.]*")) if path.suffix.lower() in LOG_SUFFIXES]
        if given.is_dir() and not inside:
            raise InputError(f"{given}: no file ends in {', '.join(LOG_SUFFIXES)}")
        for path in inside or [given]:
            stem = path.stem if path.suffix.lower() in (*LOG_SUFFIXES, ".md") else path.name
            load, _, config = stem.rpartition(".")
            key = load or "measured", _arm_name(config)
            if not files.setdefault(key, path).samefile(path):
                raise InputError(f"{files[key]} and {path} are both load {key[0]!r}, config {key[1]!r}")
    return files


def _arm_name(config: str) -> str:
    config = config.lower()
    try:
        arm = None if config == "default" else Arm.parse(re.sub(r"[-_](?=ll|simple|\d)", "/", config))
    except InputError:
        return config  # Any config can be replayed, such as 'ring' with the protocol left to NCCL.
    return arm.name if arm else STOCK


def _check_alike(runs: dict[Path, Run]) -> Run:
    shapes = {f"{run.collective}, ranks={run.ranks}, nodes={run.nodes}": path for path, run in runs.items()}
    if len(shapes) > 1:
        listed = "; ".join(f"{path} has {shape}" for shape, path in shapes.items())
        raise InputError(f"the logs cannot be compared: {listed}")
    return next(iter(runs.values()))


def _common_sizes(runs: dict[Path, Run], note: Note) -> list[int]:
    every = {size for run in runs.values() for size in run.seconds}
    common = set(every)
    for path, run in runs.items():
        common &= run.seconds.keys()
        if not common:
            raise InputError(f"{path}: it has none of the sizes that the other logs share")
        if not run.complete:
            note(f"{path}: the run was cut short after {size_text(max(run.seconds))}")
        if missing := every - run.seconds.keys():
            note(f"{path}: it lacks {len(missing)} of {len(every)} sizes, which are left out of the scenario")
    sizes = sorted(common)
    if len(sizes) > MAX_SIZES:
        note(f"a scenario holds {MAX_SIZES} sizes, so that many of the {len(sizes)} were kept, evenly spaced")
        sizes = [sizes[i * (len(sizes) - 1) // (MAX_SIZES - 1)] for i in range(MAX_SIZES)]
    return sizes


def _toml(table: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[str]:
    """Each table's plain values must come before its tables. JSON's strings and arrays are TOML's too."""
    for name, value in table.items():
        key = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)
        if isinstance(value, dict):
            if not isinstance(next(iter(value.values())), dict):
                yield f"\n[{'.'.join((*path, key))}]"
            yield from _toml(value, (*path, key))
        elif not path and isinstance(value, list):
            for item in value:
                yield f"\n[[{key}]]"
                yield from _toml(item, (key,))
        else:
            yield f"{key} = {json.dumps(value, ensure_ascii=False)}"
