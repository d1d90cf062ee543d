"""A job of nothing but collectives on random data, which knows nothing of dynamiccl.

Rank 0 prints step numbers, then times as JSON. Its checksum must be the same under stock.
"""

import argparse
import json
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument(
    "--collective", choices=["all_reduce", "all_gather", "reduce_scatter"], default="all_reduce"
)
parser.add_argument("--nbytes", type=float, required=True)
parser.add_argument("--buckets", type=int, default=1, help="asynchronous calls in each step")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--pause", type=float, default=0.0, help="seconds between steps")
args = parser.parse_args()
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
generator, shard = torch.Generator().manual_seed(rank), int(args.nbytes) // 4 // size
# As integers, results are exact. Repeated sums would end in zeros, so all-reduce takes the maximum.
wholes, parts = (
    [
        torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32, generator=generator)
        for _ in range(args.buckets)
    ]
    for count in (shard * size, shard)
)
call = {
    "all_reduce": lambda whole, _, **options: dist.all_reduce(whole, dist.ReduceOp.MAX, **options),
    "all_gather": dist.all_gather_single,
    "reduce_scatter": lambda whole, part, **options: dist.reduce_scatter_single(part, whole, **options),
}[args.collective]
store = dist.TCPStore(
    os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), size, rank == 0, timedelta(minutes=5)
)

began = time.perf_counter()
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
steps = []
for step in range(args.steps):
    time.sleep(args.pause)
    started = time.perf_counter()
    for work in [call(*each, async_op=args.buckets > 1) for each in zip(wholes, parts, strict=True)]:
        work and work.wait()
    steps.append(time.perf_counter() - started)
    if rank == 0:
        print(step + 1, flush=True)
dist.barrier()
dist.destroy_process_group()
seconds = time.perf_counter() - began
if rank == 0:
    checksum = sum(int(each.sum()) for each in wholes + parts)
    print(json.dumps({"seconds": seconds, "steps": steps, "checksum": checksum}))
