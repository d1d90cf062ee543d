"""Accelerate: `dynamiccl run --nproc-per-node 2 with_accelerate.py`."""

import torch
from accelerate import Accelerator
from torch import nn

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 1))
parallel, optimizer, batches = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.01),
    torch.utils.data.DataLoader(torch.randn(1920, 64), batch_size=16),
)

for inputs in batches:
    optimizer.zero_grad()
    accelerator.backward(nn.functional.mse_loss(parallel(inputs), inputs[:, :1]))
    optimizer.step()

if accelerator.is_main_process:
    torch.save(model.state_dict(), "weights.pt")
accelerator.end_training()
