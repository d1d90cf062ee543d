"""One rank of a program, from `dynamiccl.enable` to its last step."""

import atexit

import torch.distributed as dist

import dynamiccl
from tests.programs.interpreter.records import Records
from tests.programs.interpreter.thread import GROUP_TIMEOUT, Thread


def run_rank(program, rank, enable, listener):
    """`listener` is the store's socket, already bound so that programs never compete for a port."""
    records, at_exit = Records(rank), program["at_exit"]
    thread = Thread(rank, None, {}, records)
    # Handlers run in reverse order, so this decides whether ours runs before dynamiccl's own or after it.
    if at_exit and at_exit["before_enable"]:
        atexit.register(thread.run, at_exit["steps"], "at_exit.")
    if enable:
        records.count_plans()
        dynamiccl.enable(summary="off")
    if at_exit and not at_exit["before_enable"]:
        atexit.register(thread.run, at_exit["steps"], "at_exit.")

    if program["store"] == "file":
        thread.store = dist.FileStore("store", program["size"])
    else:
        thread.store = tcp_store(listener, is_host=program["store"] == "rank 0" and rank == 0)
    thread.store.set_timeout(GROUP_TIMEOUT)
    dist.init_process_group(
        "gloo", store=thread.store, rank=rank, world_size=program["size"], timeout=GROUP_TIMEOUT
    )
    thread.groups["world"] = dist.group.WORLD
    thread.run(program["steps"])
    return thread


def tcp_store(listener, is_host):
    host, port = listener.getsockname()
    descriptor = listener.detach() if is_host else None
    listener.close()
    return dist.TCPStore(host, port, is_master=is_host, wait_for_workers=False, master_listen_fd=descriptor)
