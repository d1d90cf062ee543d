"""Ways of training. Each check runs on every rank and returns what must match stock's."""

import copy
import pickle
from contextlib import nullcontext

import torch
import torch._dynamo  # slow, so before the ranks fork
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.jobs.ranks import plans

STEPS = 8


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))


def ddp(model=None, **keywords):
    """Several buckets, and weights that differ until DDP broadcasts them."""
    return DistributedDataParallel(model or network(dist.get_rank()), bucket_cap_mb=0.002, **keywords)


def batches(steps=STEPS, seed=None):
    generator = torch.Generator().manual_seed(dist.get_rank() if seed is None else seed)
    return torch.randn(steps, 4, 16, generator=generator)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def weights(model):
    return [
        (each.full_tensor() if isinstance(each, DTensor) else each).detach() for each in model.parameters()
    ]


def train(model, data=None, optimizer=None):
    optimizer = optimizer or sgd(model)
    for inputs in batches() if data is None else data:
        optimizer.zero_grad()
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()


def trained(model, *rest):
    train(model, *rest)
    return weights(model)


def check_no_sync(rank, size):
    optimizer = sgd(model := ddp())
    for step, inputs in enumerate(batches()):
        with nullcontext() if step % 2 else model.no_sync():
            model(inputs).square().mean().backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


def check_join(rank, size):
    model = ddp(network(rank).append(nn.BatchNorm1d(16)), find_unused_parameters=True)
    with model.join():
        train(model, batches(2 + 3 * rank))
    return weights(model)


class Branches(nn.Module):
    def __init__(self, chosen):
        super().__init__()
        self.branches, self.chosen = nn.ModuleList(map(network, range(3))), chosen

    def forward(self, inputs):
        return self.branches[self.chosen](inputs)


def check_find_unused_parameters(rank, size):
    return trained(ddp(Branches(rank % 2), find_unused_parameters=True))


def check_static_graph(rank, size):
    return trained(ddp(Branches(1), static_graph=True))


def check_gradient_as_bucket_view(rank, size):
    return trained(ddp(gradient_as_bucket_view=True))


def check_compiled_model(rank, size):
    return trained(torch.compile(DistributedDataParallel(network()), backend="aot_eager"))


def check_compiled_collectives(rank, size):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(inputs):
        dist.all_reduce(total := inputs.sin())
        dist.all_gather_into_tensor(gathered := total.repeat(size, 1), total * inputs)
        return gathered.cos()

    return [step(inputs) for inputs in batches()]


def check_fp16_hook(rank, size):
    (model := ddp()).register_comm_hook(None, default_hooks.fp16_compress_hook)
    return trained(model)


def check_powersgd_hook(rank, size):
    """One bucket: with more, its callbacks make their calls in no fixed order."""
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=2)
    (model := DistributedDataParallel(network())).register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return trained(model)


def check_grad_scaler(rank, size):
    optimizer, scaler = sgd(model := ddp()), torch.amp.GradScaler("cpu", init_scale=1024)
    for step, inputs in enumerate(batches()):
        factor = {(2, 0): torch.inf, (5, size - 1): torch.nan}.get((step, rank), 1)
        optimizer.zero_grad()
        scaler.scale(model(inputs).square().mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 256
    return weights(model)


def check_sparse_gradients(rank, size):
    model = ddp(network().insert(0, nn.Embedding(50, 16, sparse=True)))
    return trained(model, (batches().abs() * 10).long())


def check_object_collectives(rank, size):
    objects = [{"rank": each, "text": "x" * 1000 * each} for each in range(size)]
    for root in range(size):
        dist.all_gather_object(gathered := [None] * size, objects[rank])
        dist.broadcast_object_list(sent := [objects[rank]], src=root)
        dist.scatter_object_list(mine := [None], objects, src=root)
        dist.gather_object(objects[rank], at_root := [None] * size if rank == root else None, dst=root)
        assert (gathered, sent, mine) == (objects, [objects[root]], [objects[rank]])
        assert at_root == (objects if rank == root else None)
    return []


def check_send_and_recv(rank, size):
    results, after, before = [], (rank + 1) % size, (rank - 1) % size
    for tag, inputs in enumerate(batches(), start=1):
        works = [dist.isend(inputs, after, tag=tag), dist.all_reduce(total := inputs.clone(), async_op=True)]
        sender = dist.recv(received := torch.empty_like(inputs), tag=tag)
        pair = [dist.P2POp(dist.isend, received, before), dist.P2POp(dist.irecv, back := inputs * 0, after)]
        for work in works + dist.batch_isend_irecv(pair):
            work.wait()
        assert sender == before and torch.equal(back, inputs)
        results += [total, received]
    return results


def mesh_of(size, *names):
    return dist.init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=names)


def check_replicated_and_sharded_mesh(rank, size):
    return trained(fully_shard(network(), mesh=mesh_of(size, "replicate", "shard")))


def check_sharded_and_tensor_parallel_mesh(rank, size):
    mesh = mesh_of(size, "data", "tensor")
    model = parallelize_module(network(), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return trained(fully_shard(model, mesh=mesh["data"]), batches(seed=rank // 2))


def check_zero_redundancy_optimizer(rank, size):
    model = ddp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    train(model, None, optimizer)
    optimizer.consolidate_state_dict(to=0)
    return weights(model)


def check_distributed_checkpoint(rank, size):
    mesh = dist.init_device_mesh("cpu", (size,))
    train(model := fully_shard(network(), mesh=mesh))
    saved = weights(model)
    checkpoint.save(model.state_dict(), checkpoint_id="now")
    saving = checkpoint.async_save(model.state_dict(), checkpoint_id="later", process_group=dist.new_group())
    train(model)
    saving.result()
    for name in "now", "later":
        checkpoint.load((fresh := fully_shard(network(1), mesh=mesh)).state_dict(), checkpoint_id=name)
        torch.testing.assert_close(weights(fresh), saved, rtol=0, atol=0)
    return weights(model)


def check_pickle_and_deepcopy(rank, size):
    train(model := ddp())
    return trained(pickle.loads(pickle.dumps(model))) + trained(copy.deepcopy(model))


def check_forked_loader_workers(rank, size):
    train(model := ddp())
    loader = torch.utils.data.DataLoader(batches(), None, num_workers=1, multiprocessing_context="fork")
    train(model, loader)
    plans.clear()  # they must go on after a worker has come and gone
    return trained(model, loader)


def check_profiler(rank, size):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(3))
        dist.broadcast(torch.ones(4), 0, async_op=True).wait()
        dist.all_gather_into_tensor(torch.ones(5 * size), torch.ones(5))
    events = [(each.name, each.input_shapes) for each in profile.events() if each.name.startswith("gloo:")]
    assert events == [("gloo:all_reduce", [[3]]), ("gloo:broadcast", [[4]]), ("gloo:all_gather", [[5]])]
    return []
