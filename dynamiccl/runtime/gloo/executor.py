"""The one executor: runs any plan for any message, moving whichever chunk can move."""

import select
from dataclasses import replace
from functools import lru_cache
from zlib import crc32

import numpy as np

from dynamiccl.plans import Planner
from dynamiccl.plans.program import Program, compile_program
from dynamiccl.runtime.gloo.buffers import Arithmetic, arithmetic, bytes_of, is_flat, pack, scratch, unpack
from dynamiccl.runtime.gloo.links import TAG_NBYTES, Link
from dynamiccl.runtime.gloo.mesh import Mesh
from dynamiccl.runtime.messages import Message
from dynamiccl.runtime.sockets import PeerError

CACHED_PROGRAMS = 128


class Executor:
    def __init__(self, planner: Planner, mesh: Mesh) -> None:
        self.topology, self._mesh, self._size = planner.topology, mesh, planner.topology.size

        @lru_cache(CACHED_PROGRAMS)
        def prepared(
            arm: str, collective: str, root: int, nbytes: int, itemsize: int
        ) -> tuple[Program, bytes]:
            plan = planner.plan(arm, collective, root)
            plan = replace(plan, chunk_nbytes=min(plan.chunk_nbytes, mesh.chunk_nbytes))
            tag = crc32(f"{arm} {collective} {root} {itemsize}".encode()) << 32 ^ nbytes
            return compile_program(plan, mesh.rank, nbytes // itemsize, itemsize), tag.to_bytes(TAG_NBYTES)

        self._prepared = prepared

    def run(self, arm: str, message: Message, timeout_seconds: float) -> None:
        collective, inputs, outputs, nbytes = (
            message.collective,
            message.inputs,
            message.outputs,
            message.nbytes,
        )
        dtype, rank = inputs[0].dtype, self._mesh.rank
        program, tag = self._prepared(arm, collective, message.root, nbytes, dtype.itemsize)
        math = arithmetic(dtype, message.op) if message.op else None
        shard = slice(nbytes // self._size * rank, nbytes // self._size * (rank + 1))

        if collective == "all_gather":
            in_place = is_flat(outputs)
            source = target = bytes_of(outputs[0]) if in_place else scratch(nbytes)
            pack(inputs, source[shard])
        else:
            in_place = is_flat(inputs)
            source = target = bytes_of(inputs[0]) if in_place else pack(inputs, scratch(nbytes))
            if collective == "reduce_scatter" or (collective == "reduce" and rank != message.root):
                # The input must survive, so partial sums go elsewhere.
                target = scratch(nbytes) if in_place else source
                in_place, outputs = False, outputs if collective == "reduce_scatter" else ()
        with np.errstate(all="ignore"):  # inf and NaN are results, as they are under stock
            self._move(program, tag, source, target, math, timeout_seconds)
        if not in_place:
            unpack(target[shard] if collective == "reduce_scatter" else target, outputs)

    def _move(
        self,
        program: Program,
        tag: bytes,
        source: memoryview,
        target: memoryview,
        math: Arithmetic | None,
        timeout_seconds: float,
    ) -> None:
        links = self._mesh.links
        # Each queue is reversed, so that its next transfer is its last.
        sending = [(links[peer], transfers[::-1]) for peer, transfers in program.sends.items()]
        receiving = [(links[peer], transfers[::-1]) for peer, transfers in program.receipts.items()]
        for link, _ in sending + receiving:
            link.begin(tag)
        turns = [0] * program.chunks
        left = program.transfers
        while left:
            before = left
            for link, queue in sending:
                if queue and link.can_send:
                    start, stop, chunk, turn, _, _ = transfer = queue[-1]
                    if turns[chunk] >= turn and link.send(transfer, (target if turn else source)[start:stop]):
                        queue.pop()
                        left -= 1
            for link, queue in receiving:
                if queue and link.can_receive:
                    start, stop, chunk, turn, combine, final = queue[-1]
                    if turns[chunk] != turn:
                        continue
                    place = target[start:stop]
                    if (data := link.receive(stop - start, None if combine else place)) is None:
                        continue
                    if combine:
                        assert math is not None
                        out = math.typed(place)
                        own = out if turn or source is target else math.typed(source[start:stop])
                        math.combine(own, math.typed(data), out=out)
                        if final and math.divide:
                            math.divide(out, self._size, out=out)
                    link.release()
                    turns[chunk] += 1
                    queue.pop()
                    left -= 1
            if left == before:
                _wait(
                    [link for link, queue in sending if queue and turns[queue[-1].chunk] >= queue[-1].turn],
                    [link for link, queue in receiving if queue and turns[queue[-1].chunk] == queue[-1].turn],
                    timeout_seconds,
                )


def _wait(sending: list[Link], receiving: list[Link], timeout_seconds: float) -> None:
    """Until one of these links can go on."""
    masks: dict[Link, int] = {}
    for link in sending:
        if link.can_send:  # it heard so while it was receiving
            return
        masks[link] = link.send_event
    for link in receiving:
        if link.can_receive:
            return
        masks[link] = masks.get(link, 0) | select.POLLIN
    poller = select.poll()
    for link, mask in masks.items():
        poller.register(link.descriptor, mask)
    if not (events := dict(poller.poll(min(1000 * timeout_seconds, 2**31 - 1)))):
        peers = [link.peer for link in masks]
        raise PeerError(peers, f"did not answer within {timeout_seconds:g} s: timed out")
    for link in masks:
        if link.descriptor in events:
            link.wake(events[link.descriptor])
