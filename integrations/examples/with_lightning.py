"""Lightning: `dynamiccl run --nproc-per-node 2 with_lightning.py`.

With Lightning's own launcher: `dynamiccl exec python with_lightning.py`.
"""

import lightning
import torch
from torch import nn


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 1))

    def training_step(self, inputs):
        return nn.functional.mse_loss(self.layers(inputs), inputs[:, :1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


lightning.seed_everything(0)
model = Regression()
trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=1, barebones=True)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(1920, 64), batch_size=16))
if trainer.is_global_zero:
    torch.save(model.state_dict(), "weights.pt")
