"""Settled collectives against stock, Open MPI and the wire: `python -m benchmarks.collectives [CASE]...`"""

from typing import NamedTuple

from benchmarks.harness import DYNAMICCL, chosen, cluster, even, launch, racks, show
from benchmarks.open_mpi import open_mpi
from dynamiccl.network.quantities import parse_size
from dynamiccl.plans import COLLECTIVES, wire_limit_seconds
from dynamiccl.units import size_text, time_text


class Case(NamedTuple):
    network: dict | int
    sizes: str
    collective: str = "all_reduce"
    mpi: bool = False


ONE_HOST = "4KiB,64KiB,1MiB,4MiB,16MiB,64MiB"
CASES = {
    "4-interleaved": Case(racks([0, 1, 0, 1]), "16KiB,1MiB,8MiB", mpi=True),
    "4-contiguous": Case(racks([0, 0, 1, 1]), "16KiB,8MiB", mpi=True),
    "8-interleaved": Case(racks([0, 1] * 4), "16KiB,4MiB"),
    "16-interleaved": Case(racks([0, 1] * 8), "4MiB"),
    "5-unequal-racks": Case(racks([0, 1, 1, 0, 1], "150 Mbit/s"), "5555556B"),
    "7-over-3-racks": Case(racks([0, 1, 2, 0, 2, 0, 1]), "7MB"),
    "one-slow-uplink": Case(racks([0, 1, 2, 0, 2, 1], ["250 Mbit/s", "100 Mbit/s", "250 Mbit/s"]), "4MiB"),
    "2-ranks-a-host": Case(racks([0, 1, 0, 1], ranks_per_host=2), "8MiB"),
    "one-slow-host": Case(even(5, ["2 Gbit/s"] * 3 + ["200 Mbit/s", "2 Gbit/s"]), "8MiB"),
    "even": Case(even(4), "16KiB,8MiB"),
    **{name: Case(racks([0, 1, 0, 1]), "8MiB", name) for name in COLLECTIVES[1:]},
    "one-host-2": Case(2, ONE_HOST, mpi=True),
    "one-host-4": Case(4, ONE_HOST, mpi=True),
}


def measure(name, case):
    sizes = [parse_size(size) for size in case.sizes.split(",")]
    with cluster(case.network) as where:
        rows = launch(
            where,
            [
                *DYNAMICCL,
                "bench",
                "--json",
                "--sizes",
                case.sizes,
                "--collective",
                case.collective,
            ],
        )
        mpi = open_mpi(where, sizes) if case.mpi else [None] * len(sizes)
    for row, mpi_seconds in zip(rows, mpi, strict=True):
        tuned = row["tuned"]["seconds"]
        wired = not isinstance(where, int) and row["nbytes"] >= 1 << 20
        yield [
            name,
            size_text(row["nbytes"]),
            time_text(row["stock"]["seconds"]),
            time_text(mpi_seconds) if mpi_seconds else "",
            time_text(tuned),
            row["arm"],
            f"{row['speedup']:.2f}x",
            f"{mpi_seconds / tuned:.2f}x" if mpi_seconds else "",
            f"{tuned / wire_limit_seconds(where.topology, row['nbytes'], case.collective) - 1:+.1%}"
            if wired
            else "",
        ]


if __name__ == "__main__":
    headings = (
        "case",
        "size",
        "stock",
        "Open MPI",
        "tuned",
        "arm",
        "vs stock",
        "vs Open MPI",
        "over the wire's limit",
    )
    show(
        "Settled calls",
        headings,
        [row for name, case in chosen(CASES).items() for row in measure(name, case)],
    )
