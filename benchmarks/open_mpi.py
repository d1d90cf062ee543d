"""Times Open MPI on the testbed or on this host."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import HERE

ALGORITHMS = {
    "all_reduce": {"its own choice": 0, "recursive doubling": 3, "segmented ring": 5, "Rabenseifner": 6},
    "all_gather": {"its own choice": 0, "ring": 4},
}
LINKS = 4  # with 8, Open MPI 5.0 hangs on a long link
BATCH_TIMEOUT_SECONDS = 25


def open_mpi(where, sizes, collective="all_reduce", batches=7, **settings):
    """The seconds for each size. `settings` are MCA parameters."""
    mpirun = [Path(sys.executable).with_name("mpirun"), "--allow-run-as-root", "--oversubscribe"]
    program = [sys.executable, HERE / "mpi_rank.py", collective, *map(str, (batches, *sizes))]
    variables = {f"OMPI_MCA_{name}": str(value) for name, value in settings.items()}
    if isinstance(where, int):
        command = [*mpirun, "-n", str(where), *program]
    else:
        # mpirun starts every rank on the first host, and each moves to its own.
        moves = "".join(
            f"{host}) exec {shlex.join(where.command(host, program))};; " for host in range(where.hosts)
        )
        interfaces = where.environment(0)["GLOO_SOCKET_IFNAME"]
        tcp = ["--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", interfaces, "-n", str(where.hosts)]
        command = where.command(0, [*mpirun, *tcp, "sh", "-c", f"case $OMPI_COMM_WORLD_RANK in {moves} esac"])
        variables |= {"PMIX_MCA_ptl_tcp_remote_connections": "1", "PMIX_MCA_ptl_tcp_if_include": "eth0"}
    printed = subprocess.check_output(
        ["timeout", str(batches * BATCH_TIMEOUT_SECONDS), *command], env=os.environ | variables
    )
    return json.loads(printed.splitlines()[-1])


def best_of_open_mpi(bed, nbytes, collective):
    """The least seconds over its algorithms and, on a long link, its connections; and the settings."""

    def seconds(name, links):
        settings = {f"coll_tuned_{collective.replace('_', '')}_algorithm": ALGORITHMS[collective][name]}
        settings |= {"coll_tuned_use_dynamic_rules": 1, "coll": "^han", "mpi_yield_when_idle": 1}
        return *open_mpi(bed, [nbytes], collective, 1, btl_tcp_links=links, **settings), name, links

    best = min(seconds(name, 1) for name in ALGORITHMS[collective])
    if bed.topology.longest_latency > 1e-3:
        try:
            best = min(best, seconds(best[1], LINKS))
        except subprocess.CalledProcessError:
            return best[0], f"{best[1]}; it did not finish with {LINKS} links"
    return best[0], f"{best[1]}, btl_tcp_links={best[2]}"
