"""A training job that knows nothing of dynamiccl. Rank 0 prints step numbers, then times as JSON."""

import argparse
import json
import os
import time
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

VOCABULARY, CONTEXT = 251, 16

KEPT = []


def mlp(width, count):
    layers = [nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(count)]
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, nn.Linear(width, VOCABULARY)), layers


def transformer(width):
    layers = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
        for _ in range(2)
    ]
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, nn.Linear(width, VOCABULARY)), layers


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", choices=["mlp", "transformer"], default="transformer")
    parser.add_argument("--width", type=int, default=236)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--bucket-mb", type=float)
    parser.add_argument("--layers", type=int, default=3, help="of the MLP")
    parser.add_argument("--fsdp", action="store_true")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # of in-place changes, which we do not make
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.manual_seed(0)
    model, layers = mlp(args.width, args.layers) if args.model == "mlp" else transformer(args.width)
    nbytes = sum(parameter.nbytes for parameter in model.parameters())
    torch.optim.SGD(model.parameters(), 0.1)  # the first optimizer takes seconds to import what it needs
    # Ranks finish importing at different times, which is no part of the job.
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), size, rank == 0, timedelta(minutes=5)
    )

    began = time.perf_counter()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    if args.fsdp:
        mesh = init_device_mesh("cpu", (size,))
        for module in *layers, model:
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=args.bucket_mb)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    data, moments = torch.Generator().manual_seed(rank), [time.perf_counter()]
    for step in range(args.steps):
        tokens = torch.randint(VOCABULARY, (args.batch, CONTEXT), generator=data)
        loss = nn.functional.cross_entropy(
            model(tokens).flatten(0, 1), (tokens.flatten() * 7 + 3) % VOCABULARY
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        moments.append(time.perf_counter())
        if rank == 0:
            print(step + 1, flush=True)
    dist.barrier()
    # Stock can deadlock if DDP's reducer is the last to let go of the group, since it does so with the GIL.
    KEPT.append(dist.group.WORLD)
    dist.destroy_process_group()
    if rank == 0:
        steps = torch.tensor(moments, dtype=torch.float64).diff().tolist()
        print(
            json.dumps(
                {
                    "seconds": time.perf_counter() - began,
                    "loss": loss.item(),
                    "nbytes": nbytes,
                    "steps": steps,
                }
            )
        )


if __name__ == "__main__":
    main()
