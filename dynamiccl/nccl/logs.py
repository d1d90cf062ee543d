"""Reads what one run of nccl-tests printed."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from dynamiccl.errors import InputError
from dynamiccl.nccl.arms import COLLECTIVES
from dynamiccl.units import size_text

MOST_BYTES = 1 << 30
MOST_LINE_CHARS = 1 << 20

# mpirun --tag-output, srun --label, and a terminal's colours.
_DECORATION = re.compile(r"\[\d+,\d+\]<std\w+>:|^ *\d+: |\x1b\[[\d;]*m")
_NCCL_MESSAGE = re.compile(r":\d+:\d+ \[-?\d+\] (?:\S+ )?NCCL [A-Z]+")
_RANK = re.compile(r"#\s+Rank\s+(\d+)(?:\s+Group\s+(\d+))?\s+Pid\s+\d+\s+on\s+(\S+)")
_PROGRAM = re.compile(r"\b([a-z_]{1,20})_perf(?:_mpi)?\b")
_FAILED = re.compile(r"#\s*Out of bounds values\s*:\s*[1-9]")
_ROW_START = re.compile(r"\s*\d+\s+\d+\s+[a-z]")
_ROW_REST = re.compile(r"\s*(?:\d[\d.e+-]*|N/A)\s+(?:\d[\d.e+-]*|N/A)\s")

_ELEMENT_BYTES = {"int8": 1, "uint8": 1, "half": 2, "bfloat16": 2, "float": 4, "int32": 4, "double": 8}
# The older layout prints the largest difference from the exact result, which rounding makes nonzero.
_ROUNDING_PER_RANK = {"half": 1e-2, "bfloat16": 1e-2, "float": 1e-5, "double": 1e-12}


@dataclass(frozen=True)
class Run:
    collective: str
    ranks: int
    nodes: int
    seconds: dict[int, float]
    """By message size in bytes: the out-of-place time, or the in-place time where that is the only one."""
    complete: bool


def read_run(path: Path) -> Run:
    reader = _Reader()
    try:
        for number, line in enumerate(_lines(path), 1):
            reader.read(number, _DECORATION.sub("", line))
        return reader.run()
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _lines(path: Path) -> Iterator[str]:
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"larger than {size_text(MOST_BYTES)}")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while line := file.readline(MOST_LINE_CHARS):
            if "\0" in line:
                raise InputError("not UTF-8 text")
            yield line


class _Reader:
    def __init__(self) -> None:
        self.program = ""
        self.devices: list[tuple[str, str, str]] = []
        self.hosts: set[str] = set()
        self.tables = 0
        self.columns: list[str] = []
        self.cells: list[str] = []
        self.row_line = 0
        self.rows: list[tuple[int, list[str]]] = []
        self.broken_line = 0
        self.failed = self.complete = False

    def read(self, number: int, line: str) -> None:
        line = self._without_message(line)
        words = line.split()
        if not self.columns and (program := _PROGRAM.search(line)):
            self.program = program[1]
        if device := _RANK.search(line):
            self.devices.append((device[1], device[2], device[3]))
            self.hosts.add(device[3])
        elif words[:3] == ["#", "size", "count"] and "busbw" in words:
            self.tables += 1
            self.columns = [word for word in words[1:] if word != "timestamp"]
        elif "Out of bounds values" in line:
            self.complete = True
            self.failed |= bool(_FAILED.search(line))
        elif self.columns and _ROW_START.match(line):
            if self.cells:
                self.broken_line = self.broken_line or self.row_line
            self.cells, self.row_line = words, number
        elif self.cells and _ROW_REST.match(line):
            self.cells += words
        if self.cells and len(self.cells) >= len(self.columns):
            self.rows.append((self.row_line, self.cells))
            self.cells = []

    def _without_message(self, line: str) -> str:
        """A row is printed in three parts, so NCCL's log can land inside it, with no space before."""
        if not (message := _NCCL_MESSAGE.search(line)):
            return line
        before, _, glued = line[: message.start()].rpartition(" ")
        host = next((glued[i:] for i in range(min(len(glued), 16)) if glued[i:] in self.hosts), glued)
        return f"{before} {glued.removesuffix(host)}\n"

    def run(self) -> Run:
        if not self.columns:
            raise InputError("no nccl-tests table: the line '# size count type ... busbw' is missing")
        if not self.devices:
            raise InputError("the '# Rank' lines are missing, so the number of ranks is unknown")
        group = [(rank, host) for rank, group, host in self.devices if group == self.devices[0][1]]
        ranks = len({rank for rank, _ in group})
        if ranks == 1:
            runs = "a run of one rank" if len(group) == 1 else f"{len(group)} separate runs of one rank each"
            raise InputError(f"{runs}: no communication was measured (was nccl-tests built with MPI=1?)")
        if self.tables > 1 or len(group) > ranks:
            raise InputError("several runs in one file; give each its own")
        if self.failed:
            raise InputError("the run reports wrong values ('Out of bounds values' is not 0)")
        if broken_line := self.broken_line or (self.cells and self.complete and self.row_line):
            raise InputError(f"line {broken_line}: the row has fewer cells than the header")
        if "time" not in self.columns:
            raise InputError("no 'time' column: run without -C, which times the host and not the collective")
        seconds = self._seconds(ranks)
        return Run(self._collective(), ranks, len({host for _, host in group}), seconds, self.complete)

    def _seconds(self, ranks: int) -> dict[int, float]:
        if len({(cells[2], self._cell(cells, "redop")) for _, cells in self.rows}) > 1:
            raise InputError("several types or operations in one table; run one of each")
        samples = defaultdict(list)
        for line, cells in self.rows:
            try:
                nbytes, times = int(cells[0]), self._numbers(cells, "time")
                wrong, errors = self._numbers(cells, "#wrong"), self._numbers(cells, "error")
            except ValueError as error:
                raise InputError(f"line {line}: {error}") from None
            rounding = _ROUNDING_PER_RANK.get(cells[2], 0) * (ranks - 1)
            if any(wrong) or not all(error <= rounding for error in errors):
                raise InputError(f"line {line}: the run reports wrong values at {size_text(nbytes)}")
            if nbytes and times:
                if not 0 < times[0] < math.inf:
                    raise InputError(f"line {line}: {times[0]} is not a time")
                samples[nbytes].append(times[0] / 1e6)
        if not samples:
            raise InputError("the table has no timed row, so nothing was measured")
        return {nbytes: median(samples[nbytes]) for nbytes in sorted(samples)}

    def _collective(self) -> str:
        if self.program in COLLECTIVES:
            return self.program
        if self.program:
            raise InputError(f"NCCL does not tune {self.program}; it tunes {', '.join(COLLECTIVES)}")
        # Older versions do not print their name. Only all-reduce reduces the whole message with no root.
        cells = self.rows[-1][1]
        whole = int(cells[0]) == int(cells[1]) * _ELEMENT_BYTES.get(cells[2], 0)
        if (
            whole
            and self._cell(cells, "redop") not in ("", "none")
            and self._cell(cells, "root") in ("", "-1")
        ):
            return "all_reduce"
        raise InputError("the collective is not named: add a first line such as '# all_gather_perf'")

    def _cell(self, cells: list[str], column: str) -> str:
        return cells[self.columns.index(column)] if column in self.columns else ""

    def _numbers(self, cells: list[str], column: str) -> list[float]:
        pairs = zip(self.columns, cells, strict=False)
        return [float(cell) for name, cell in pairs if name == column and cell != "N/A"]
