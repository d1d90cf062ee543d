"""A job that knows nothing of dynamiccl, for the launchers' tests. `job.py spawn` starts its own ranks."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def work(rank, size=None):
    where = {"init_method": Path("store").absolute().as_uri(), "world_size": size} if size else {}
    dist.init_process_group("gloo", rank=rank, **where)
    for _ in range(40):
        dist.all_reduce(total := torch.ones(1000))
        assert (total == dist.get_world_size()).all()
    facts = {"arguments": sys.argv[1:], "backend": dist.get_backend(), "ours": "dynamiccl" in sys.modules}
    Path(f"facts{rank}.json").write_text(json.dumps(facts))
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1:] == ["spawn"]:
        torch.multiprocessing.spawn(work, (2,), nprocs=2)
    elif "SLURM_PROCID" in os.environ:
        work(int(os.environ["SLURM_PROCID"]), 2)
    else:
        work(int(os.environ["RANK"]))
