"""DistributedDataParallel: `dynamiccl run --nproc-per-node 2 ddp.py`."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 1))
parallel = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(parallel.parameters(), lr=0.01)

torch.manual_seed(1 + dist.get_rank())
for _ in range(60):
    inputs = torch.randn(16, 64)
    optimizer.zero_grad()
    nn.functional.mse_loss(parallel(inputs), inputs[:, :1]).backward()
    optimizer.step()

if dist.get_rank() == 0:
    torch.save(model.state_dict(), "weights.pt")
dist.destroy_process_group()
