"""Opens a client of our own for the job's store. A wait of the job's would hold up one that we shared."""

import socket

import torch.distributed as dist

from dynamiccl.control.rendezvous import Directory
from dynamiccl.debug import log_error
from dynamiccl.transport.sockets import CONNECT_SECONDS


def open_directory(world: dist.ProcessGroup, may_have_left: bool) -> Directory:
    try:
        store = root = world.get_group_store()
        while isinstance(root, dist.PrefixStore):
            root = root.underlying_store
        if may_have_left and isinstance(root, dist.TCPStore):  # a new client would retry for minutes
            socket.create_connection((root.host, root.port), CONNECT_SECONDS).close()
        return Directory(store.clone())  # type: ignore[attr-defined]
    except Exception as error:
        log_error(error)
        return Directory(None, f"no client of the job's store could be made: {error}")
