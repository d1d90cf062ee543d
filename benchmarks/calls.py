"""A job of nothing but collectives on random data, which knows nothing of dynamiccl.

Rank 0 prints step numbers, then times as JSON. Its checksum must be the same under stock.
"""

import argparse
import json
import os
import time
from datetime import timedelta
from importlib import import_module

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
parser.add_argument("--torchft", action="store_true", help="on a group of torchft's, with no default group")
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

group = import_module("torchft").ProcessGroupGloo() if args.torchft else None

began = time.perf_counter()
if group is None:
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
else:
    group.configure(f"{os.environ['MASTER_ADDR']}:{store.port}/job", str(rank), rank, size)
steps = []
for step in range(args.steps):
    time.sleep(args.pause)
    started = time.perf_counter()
    for work in [
        call(*each, group=group, async_op=args.buckets > 1) for each in zip(wholes, parts, strict=True)
    ]:
        work and work.wait()
    steps.append(time.perf_counter() - started)
    if rank == 0:
        print(step + 1, flush=True)
dist.barrier() if group is None else group.barrier(dist.BarrierOptions()).wait()
dist.destroy_process_group() if group is None else group.shutdown()
seconds = time.perf_counter() - began
if rank == 0:
    checksum = sum(int(each.sum()) for each in wholes + parts)
    print(json.dumps({"seconds": seconds, "steps": steps, "checksum": checksum}))
