"""Open MPI's collectives, timed as `dynamiccl bench` times ours. The arguments are one's name, the batches,
and the sizes in bytes.
"""

import json
import sys
from statistics import median
from time import perf_counter

import numpy as np
from mpi4py import MPI

COLLECTIVE, BATCHES, BATCH_SECONDS = sys.argv[1], int(sys.argv[2]), 0.3
world = MPI.COMM_WORLD


def batch(values, calls):
    world.Barrier()
    began = perf_counter()
    for _ in range(calls):
        if COLLECTIVE == "all_gather":
            world.Allgather(MPI.IN_PLACE, values)
        else:
            world.Allreduce(MPI.IN_PLACE, values, MPI.MAX)
    return world.allreduce((perf_counter() - began) / calls, MPI.MAX)


seconds = []
for nbytes in map(int, sys.argv[3:]):
    values = np.random.default_rng(world.rank).integers(-(2**31), 2**31, nbytes // 4, np.int32)
    batch(values, 1)
    calls = max(1, round(BATCH_SECONDS / batch(values, 1)))
    seconds.append(median(batch(values, calls) for _ in range(BATCHES)))
if world.rank == 0:
    print(json.dumps(seconds))
