"""Runs any plan for any message: lays its tensors out as bytes, and combines the chunks that come."""

import select
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from time import perf_counter
from typing import NamedTuple
from zlib import crc32

import numpy as np

from dynamiccl.debug import ignored
from dynamiccl.plans import Planner
from dynamiccl.plans.program import Program, Transfer, compile_program
from dynamiccl.runtime.gloo.buffers import arithmetic, bytes_of, is_flat, pack, scratch, unpack
from dynamiccl.runtime.messages import Message
from dynamiccl.transport.executor import Steps
from dynamiccl.transport.links import ABORT, SLOTS, Link, LinkError, SocketLink, Stream, blame, slot_channel
from dynamiccl.transport.transfers import Links, Transfers

CACHED_PROGRAMS = 128
FLUSH_SECONDS = 2.0


class Compiled(NamedTuple):
    program: Program
    code: int
    """Stands for the arm."""
    connections: dict[int, int]
    pacing_rates: dict[int, float]
    """Both by peer."""


class Plans:
    """What a group needs to run the plans for one map of the network."""

    def __init__(self, planner: Planner, rank: int, chunk_nbytes: int) -> None:
        self.rank, self.size, self.chunk_nbytes = rank, planner.topology.size, chunk_nbytes
        self.in_flight_nbytes = planner.in_flight_nbytes
        self.links: Links = {}
        """Replaced as arms need more."""

        @lru_cache(CACHED_PROGRAMS)
        def compiled(arm: str, collective: str, root: int, nbytes: int, itemsize: int) -> Compiled:
            plan = planner.plan(arm, collective, root)
            plan = replace(plan, chunk_nbytes=min(plan.chunk_nbytes, chunk_nbytes))
            program = compile_program(plan, rank, nbytes // itemsize, itemsize)
            peers = list(program.sends.keys() | program.receipts.keys())
            counts = dict(
                zip(
                    peers, planner.connections_between(plan, rank, np.array(peers, int)).tolist(), strict=True
                )
            )
            return Compiled(program, crc32(arm.encode()), counts, planner.pacing_rates(plan, rank))

        self.compiled = compiled


def announce_loss(channel: int, links: Iterable[Link], lost_rank: int) -> Steps:
    """Tells the peers that wait for this rank. The coordinator would too, but it may be the lost one."""
    deadline, waiting = perf_counter() + FLUSH_SECONDS, list(links)
    for link in waiting:
        for slot in range(SLOTS):
            link.abort(slot_channel(channel, slot), lost_rank)
    while perf_counter() < deadline:
        links, waiting = waiting, []
        for link in links:
            with ignored(LinkError):
                waiting += [] if link.flush() else [link]
        if not waiting:
            return
        yield dict.fromkeys(waiting, select.POLLOUT)


class PlanRun:
    """One call. `digest` stands for it and for all of the group's calls before it."""

    def __init__(self, plans: Plans, arm: str, message: Message, channel: int, digest: int) -> None:
        self._plans, self._arm, self._message = plans, arm, message
        self._stream = Stream(channel, digest)
        self._transfers: Transfers | None = None
        self._share = 0.0
        """Of the message, in each chunk that this rank sends."""
        self.started = 0.0
        self.cold = False
        """One of its links had yet to carry a message near this size, so its time says little of the arm."""

    @property
    def moved(self) -> float:
        """When a chunk last came or went."""
        return self._transfers.moved if self._transfers else self.started

    @property
    def awaited(self) -> list[int]:
        awaited = self._transfers.awaited.keys() if self._transfers else set()
        return [peer for peer, links in self._plans.links.items() if awaited & set(links)]

    def backlog(self) -> float:
        """See `Task.backlog`."""
        left = self._transfers.unsent * self._share if self._transfers else 1.0
        return left * self._message.nbytes / self._plans.in_flight_nbytes

    def steps(self, owns_inputs: bool) -> Steps:
        """With `owns_inputs`, the message's inputs are copies, which may be overwritten."""
        self.started = perf_counter()
        plans, message = self._plans, self._message
        collective, inputs, outputs = message.collective, message.inputs, message.outputs
        nbytes, rank = message.nbytes, plans.rank
        compiled = plans.compiled(self._arm, collective, message.root, nbytes, message.itemsize)
        links = self._prepare_links(compiled)
        self.started = perf_counter()  # compiling is done once, and is not the arm's time
        self._stream.tag = (self._stream.tag ^ compiled.code) % ABORT
        math = arithmetic(inputs[0].dtype, message.op) if message.op else None
        shard = slice(nbytes // plans.size * rank, nbytes // plans.size * (rank + 1))

        if collective == "all_gather":
            in_place = is_flat(outputs)
            source = target = bytes_of(outputs[0]) if in_place else scratch(nbytes)
            pack(inputs, source[shard])
        else:
            in_place = is_flat(inputs)
            source = target = bytes_of(inputs[0]) if in_place else pack(inputs, scratch(nbytes))
            if collective == "reduce_scatter" or (collective == "reduce" and rank != message.root):
                # The input must survive, so partial sums go elsewhere.
                target = scratch(nbytes) if in_place and not owns_inputs else source
                in_place, outputs = False, outputs if collective == "reduce_scatter" else ()

        def combine(transfer: Transfer, data: memoryview) -> None:
            assert math is not None
            start, stop, _, turn, _, final = transfer
            out = math.typed(target[start:stop])
            own = out if turn or source is target else math.typed(source[start:stop])
            math.combine(own, math.typed(data), out=out)
            if final and math.divide:
                math.divide(out, plans.size, out=out)

        transfers = self._transfers = Transfers(compiled.program, links, self._stream)
        self._share = 1 / max(1, transfers.unsent)
        try:
            yield from transfers.steps(source, target, combine)
        except BaseException as error:
            transfers.forget()
            if isinstance(error, LinkError):
                raise blame(error, links) from None
            raise
        if not in_place:
            unpack(target[shard] if collective == "reduce_scatter" else target, outputs)

    def _prepare_links(self, compiled: Compiled) -> Links:
        nbytes, chosen = self._message.nbytes, {}
        for peer, count in compiled.connections.items():
            links = chosen[peer] = self._plans.links[peer][:count]
            if sends := compiled.program.sends.get(peer):
                rate, used = compiled.pacing_rates.get(peer), min(count, len(sends))
                for link in links[:used]:
                    if isinstance(link, SocketLink):
                        link.configure(used > 1, rate and rate / used)
            for link in links[: len(compiled.program.receipts.get(peer, ()))]:
                if nbytes > 2 * link.largest_message_nbytes:
                    link.largest_message_nbytes, self.cold = nbytes, True
        return chosen
