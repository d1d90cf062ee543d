"""A job for the live tests: `train.py STEPS [LATE_RANK]`. It knows nothing of dynamiccl."""

import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
late = sys.argv[2:] == [str(dist.get_rank())]
gradients = torch.zeros(2**17)
for _ in range(int(sys.argv[1])):
    time.sleep(0.1 if late else 0.02)
    dist.all_reduce(gradients)
dist.destroy_process_group()
