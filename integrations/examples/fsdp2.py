"""FSDP2: `dynamiccl run --nproc-per-node 2 fsdp2.py`."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 1))
for module in model[0], model:
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

torch.manual_seed(1 + dist.get_rank())
for _ in range(60):
    inputs = torch.randn(16, 64)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs), inputs[:, :1]).backward()
    optimizer.step()

weights = {name: shard.full_tensor() for name, shard in model.state_dict().items()}
if dist.get_rank() == 0:
    torch.save(weights, "weights.pt")
dist.destroy_process_group()
