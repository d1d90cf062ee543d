"""One host of `benchmarks.probes`. It needs no torch. The first prints the map that a probe finds."""

import json
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path

from dynamiccl.control.context import Context
from dynamiccl.control.link_server import Identify, LinkServer
from dynamiccl.control.linker import Linker
from dynamiccl.control.member import Member
from dynamiccl.control.rendezvous import Directory, Members
from dynamiccl.debug import set_debug
from dynamiccl.transport.sockets import gloo_interfaces

ENTRY = Path(sys.argv[1])


class Store:
    """Holds the one key that a rendezvous needs."""

    def set(self, key, value):
        ENTRY.with_suffix(".new").write_text(value)
        ENTRY.with_suffix(".new").rename(ENTRY)

    def compare_set(self, key, expected, desired):
        return ENTRY.read_bytes() if ENTRY.exists() else b""

    def delete_key(self, key):
        pass


set_debug(os.environ.get("DYNAMICCL_DEBUG") == "on")
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
members = Members(tuple(range(size)), rank, "probe", "world", gloo_interfaces())
member = Member(Context(rank, size), members, Directory(Store()), LinkServer(shared_memory=False))
member.start()
if coordinator := member.coordinator:
    coordinator.ask_all(Identify())
    for _ in range(3):
        coordinator.read_clocks(range(1, size))
        coordinator.ask_all(Identify())
    topology, seconds, _ = Linker(coordinator).probe(thorough=False)
    print(json.dumps({"topology": asdict(topology), "seconds": seconds}))
while not (coordinator or member.stopped):
    time.sleep(0.2)
member.close()
