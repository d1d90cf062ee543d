"""Jobs for real NCCL. Ranks that outnumber the GPUs share them, and pose as hosts joined by loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from datetime import timedelta
from itertools import cycle, islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from dynamiccl.nccl.arms import Arm
from dynamiccl.nccl.environment import prepare_environment
from dynamiccl.nccl.plugin import Plugin

NUMEL = 1 << 20
SHARED_GPU = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}


def launch(folder, job, *flags, size=2, backend="nccl", eager=False, logged=True):
    """Returns what the job returned on rank 0, and all that was printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "dynamiccl", "run", *flags, f"--nproc-per-node={size}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", __file__]
    command += [job.__name__, backend, "eager" if eager else "lazy"]
    environment = {**os.environ, "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    if logged:
        environment |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "TUNING"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return json.loads(Path(folder, "result.json").read_text()), done.stderr


def logged_choices(folder):
    """The algorithm and protocol, and the channel count, of each all-reduce in rank 0's log from NCCL."""
    line = r"AllReduce: \d+ Bytes -> Algo (\w+) proto (\w+) channel\{Lo\.\.Hi\}=\{(\d+)\.\.(\d+)\}"
    found = re.findall(line, Path(folder, "nccl-0.log").read_text())
    return [(f"{algorithm}/{protocol}".lower(), int(b) - int(a) + 1) for algorithm, protocol, a, b in found]


def checked_sum(step, numel=NUMEL, is_async=False):
    """Whether the sum is exact, as a tensor, so that the CPU need not wait for it."""
    size = dist.get_world_size()
    pattern = (torch.arange(numel, device="cuda") + step) % 251
    values = (pattern + dist.get_rank()).float()
    if work := dist.all_reduce(values, async_op=is_async):
        work.wait()
    return values.eq(size * pattern + sum(range(size))).all()


def sums(count=600):
    """The CPU gets up to ten calls ahead, as in a job that reads its loss."""
    for first in range(0, count, 10):
        steps = range(first, first + 10)
        assert torch.stack([checked_sum(step, is_async=step % 2 == 1) for step in steps]).all()
    return count


def switches():
    """Drives the plugin directly, since a tuner changes arms only a few times a second."""
    plugin = Plugin()
    plugin.watch()
    right = [checked_sum(0, NUMEL // 16)]
    offer = plugin.finish()
    assert offer, "NCCL did not consult the plugin"
    pairs = [arm for arm in offer.predicted_seconds if arm.algorithm in ("ring", "tree")]
    arms = list(islice(cycle(Arm(arm.algorithm, arm.protocol, n) for n in (0, 1, 2) for arm in pairs), 3000))
    for step, arm in enumerate(arms):
        plugin.decide(arm, offer.communicator, offer.collective, offer.nbytes)
        right.append(checked_sum(step, NUMEL // 16, is_async=step % 5 == 0))
        assert plugin.finish().applied
    assert torch.stack(right).all()
    return [arm.name for arm in arms]


def training():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 256))
    model = DistributedDataParallel(layers.cuda(), bucket_cap_mb=1)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-3), []
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(300):
        inputs = torch.randn(64, 256, device="cuda")
        loss = torch.nn.functional.mse_loss(model(inputs), inputs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    mine = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    theirs = mine.clone()
    dist.broadcast(theirs, 0)
    assert torch.equal(mine, theirs)
    return [losses[0].item(), losses[-1].item()]


def both_backends():
    for step in range(100):
        on_cpu = torch.ones(1024)
        dist.all_reduce(on_cpu)
        assert on_cpu.eq(dist.get_world_size()).all() and checked_sum(step)


def graph_and_coalescing():
    sums(20)
    size, values = dist.get_world_size(), torch.ones(NUMEL, device="cuda")
    with dist._coalescing_manager(device=values.device):
        dist.broadcast(values, 0)
        dist.broadcast(torch.ones_like(values), 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(values)
    for step in range(100):
        values.fill_(step)
        graph.replay()
        assert values.eq(size * step).all() and checked_sum(step)
    graph.reset()  # NCCL does not let go of a communicator that a graph still uses


def speeds():
    """Seconds for each all-reduce, by its bytes, from the first call on."""
    seconds = {}
    for nbytes, count in (4 << 10, 20_000), (1 << 20, 5000), (32 << 20, 300):
        values = torch.randn(nbytes // 4, device="cuda")
        dist.barrier()
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            dist.all_reduce(values, dist.ReduceOp.AVG)
        torch.cuda.synchronize()
        seconds[nbytes] = (time.perf_counter() - began) / count
    return seconds


def main(job, backend, init):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.environ["NCCL_DEBUG_FILE"] = f"nccl-{rank}.log"
    if size > torch.cuda.device_count():
        os.environ.update(SHARED_GPU, NCCL_HOSTID=f"host-{rank}")
    if job == "switches":
        assert prepare_environment() is None
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group(
        backend, timeout=timedelta(minutes=3), device_id=device if init == "eager" else None
    )
    result = globals()[job]()
    torch.cuda.synchronize()
    dist.destroy_process_group()
    if rank == 0:
        Path("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
