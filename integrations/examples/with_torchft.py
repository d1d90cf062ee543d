"""DiLoCo under torchft: each site trains alone, and now and then they average what they have learned.

torchft_lighthouse --min_replicas 1 --bind 0.0.0.0:29510                   # once, anywhere
TORCHFT_LIGHTHOUSE=http://HOST:29510 dynamiccl exec python with_torchft.py N   # at each site N
"""

import argparse
import socket
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torchft import Manager, ProcessGroupGloo
from torchft.local_sgd import DiLoCo

parser = argparse.ArgumentParser()
parser.add_argument("site", type=int)
parser.add_argument("--width", type=int, default=512)
parser.add_argument("--syncs", type=int, default=20)
parser.add_argument("--least-sites", type=int, default=1)
args = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(64, args.width), nn.Tanh(), nn.Linear(args.width, args.width), nn.Linear(args.width, 1)
)
inner = torch.optim.SGD(model.parameters(), lr=0.001)
outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)

# A site of several ranks would be started by torchrun, which provides this store.
store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
manager = Manager(
    ProcessGroupGloo(timeout=timedelta(seconds=30)),
    load_state_dict=model.load_state_dict,
    state_dict=model.state_dict,
    min_replica_size=args.least_sites,
    use_async_quorum=False,
    rank=0,
    world_size=1,
    store_addr=socket.gethostname(),
    store_port=store.port,
    replica_id=f"site{args.site}",
)

torch.manual_seed(1 + args.site)
with DiLoCo(manager, [model], inner, outer, sync_every=4, pin_memory=False, use_bucketization=True):
    while (syncs := manager.current_step()) < args.syncs:
        inputs = torch.randn(16, 64)
        inner.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs[:, :1]).backward()
        inner.step()
        if manager.current_step() > syncs:
            print(
                f"sync {manager.current_step()} of {manager.num_participants()} sites at {time.time():.3f}",
                flush=True,
            )

torch.save(model.state_dict(), f"weights{args.site}.pt")
manager.shutdown()
