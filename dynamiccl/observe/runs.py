"""Finds the runs in a log directory, and reads their records."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, TextIO

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from dynamiccl.errors import InputError
from dynamiccl.network.stored import upgrade_topology
from dynamiccl.observe.records import FORMAT, VERSION, End, Header, Record

MAX_LINE_CHARACTERS = 2**24
# torch's own limit on how long ranks wait for each other to start.
LAUNCH_SECONDS = 1800

_HEADER = TypeAdapter(Header)
_RECORD: TypeAdapter[Record | End] = TypeAdapter(
    Annotated[Record | End, Field(discriminator="kind")], config=ConfigDict(allow_inf_nan=False)
)


@dataclass
class LoggedRun:
    """One launch: a file from each process that led a group, earliest first."""

    files: list[tuple[Header, Path]]

    @property
    def started(self) -> float:
        return self.files[0][0].started

    @property
    def started_text(self) -> str:
        return f"{datetime.fromtimestamp(self.started, UTC):%Y-%m-%d %H:%M:%S} UTC"


def find_runs(source: Path) -> list[LoggedRun]:
    """The runs in a directory, or the one in a file. Oldest first."""
    jobs = defaultdict(list)
    for path in sorted(source.glob("*.jsonl")) if source.is_dir() else [source]:
        with _open(path) as file:
            if header := _header(next(_lines(file), ""), path):
                jobs[header.job].append((header, path))
    if not jobs:
        raise InputError(f"{source} holds no dynamiccl log (UTF-8 JSON Lines, as written by --log DIR)")
    runs = []
    pending = [sorted(files, key=lambda file: file[0].started) for files in jobs.values()]
    while pending:
        # Launches often share a job key. Theirs are the widest gaps between start times.
        files = pending.pop()
        gaps = [later.started - earlier.started for (earlier, _), (later, _) in pairwise(files)]
        if len({header.rank for header, _ in files}) == len(files) and max(gaps, default=0) < LAUNCH_SECONDS:
            runs.append(LoggedRun(files))
        else:
            cut = gaps.index(max(gaps)) + 1
            pending += [files[:cut], files[cut:]]
    return sorted(runs, key=lambda run: run.started)


def read_records(path: Path) -> Iterator[tuple[int, Record | End | None]]:
    """Each record with its line number, or None for a damaged line. A cut last line is left out."""
    parse = _RECORD.validator.validate_json
    with _open(path) as file:
        lines = _lines(file)
        old = (header := _header(next(lines), path)) and header.version == 1
        for number, line in enumerate(lines, 2):
            try:
                yield number, parse(_upgraded(line) if old and '"topology"' in line else line)
            except (ValueError, RecursionError):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise InputError(f"{path}:{number}: over {MAX_LINE_CHARACTERS:,} characters") from None
                if _header(line, path):
                    raise InputError(
                        f"{path}:{number}: a second log starts; give each its own file"
                    ) from None
                if line.endswith("\n") and line.strip():
                    yield number, None


def _upgraded(line: str) -> str:
    upgrade_topology(record := json.loads(line))
    return json.dumps(record)


def _open(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", errors="replace")


def _lines(file: TextIO) -> Iterator[str]:
    return iter(partial(file.readline, MAX_LINE_CHARACTERS), "")


def _header(line: str, path: Path) -> Header | None:
    """None for someone else's file, or one that was cut within its first line."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        return None
    if fields.get("version") not in (1, VERSION):
        raise InputError(
            f"{path} has log format version {fields.get('version')!r}, and this dynamiccl reads "
            f"versions 1 to {VERSION}; upgrade dynamiccl"
        )
    try:
        header = _HEADER.validate_python(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{path}:1: {problem['loc'][0]}: {problem['msg']}") from None
    if not 0 <= header.started < 1e11:
        raise InputError(f"{path}:1: started: expected seconds since 1970, not {header.started}")
    return header
