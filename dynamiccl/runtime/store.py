"""Opens a client of our own for a store. A wait of the job's would hold up one that we shared."""

import socket

import torch.distributed as dist

from dynamiccl.control.rendezvous import Directory
from dynamiccl.debug import log_error
from dynamiccl.transport.sockets import CONNECT_SECONDS


def open_directory(world: dist.ProcessGroup, may_have_left: bool) -> Directory:
    try:
        return Directory(_clone(world.get_group_store(), may_have_left))
    except Exception as error:
        log_error(error)
        return Directory(None, f"no client of the job's store could be made: {error}")


def lazy_directory(store: dist.Store) -> Directory:
    """For a group with a store of its own. It connects in the background, when it is first used."""

    def connect() -> tuple[dist.Store, dist.Store]:
        return (client := _clone(store, may_have_left=True)), _root(client)

    return Directory(None, connect=connect)


def _clone(store: dist.Store, may_have_left: bool) -> dist.Store:
    if may_have_left and isinstance(root := _root(store), dist.TCPStore):  # a client would retry for minutes
        socket.create_connection((root.host, root.port), CONNECT_SECONDS).close()
    return store.clone()


def _root(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store
