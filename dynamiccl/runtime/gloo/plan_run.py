"""Runs any plan for any message: lays its tensors out as bytes, and combines the chunks that come."""

import select
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from time import perf_counter
from typing import NamedTuple
from zlib import crc32

import numpy as np

from dynamiccl.debug import ignored
from dynamiccl.plans import Planner
from dynamiccl.plans.program import Program, Transfer, compile_program
from dynamiccl.runtime.gloo.buffers import QUIET, arithmetic, bytes_of, is_flat, pack, scratch, unpack
from dynamiccl.runtime.messages import Message
from dynamiccl.transport.executor import Steps
from dynamiccl.transport.links import (
    ABORT,
    SLOTS,
    Link,
    LinkError,
    Settings,
    SocketLink,
    Stream,
    blame,
    slot_channel,
)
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


class Linked(NamedTuple):
    """A compiled plan on the links that it uses."""

    program: Program
    code: int
    links: Links
    sending: list[tuple[SocketLink, Settings]]
    receiving: list[Link]


class Plans:
    """What a group needs to run the plans for one map of the network."""

    def __init__(self, planner: Planner, rank: int, chunk_nbytes: int) -> None:
        self.rank, self.size, self.chunk_nbytes = rank, planner.topology.size, chunk_nbytes
        self.in_flight_nbytes = planner.in_flight_nbytes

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

        self._compiled = compiled
        self.use({})

    def use(self, links: Links) -> None:
        """Call it again when arms need more links."""
        self.links, compiled = links, self._compiled
        self.linked = lru_cache(CACHED_PROGRAMS)(lambda *key: _link(compiled(*key), links))


def _link(compiled: Compiled, links: Links) -> Linked:
    program, chosen = compiled.program, {peer: links[peer][:n] for peer, n in compiled.connections.items()}
    sending = []
    for peer, sends in program.sends.items():
        rate, used = compiled.pacing_rates.get(peer), chosen[peer][: len(sends)]
        settings = Settings(len(used) > 1, rate and rate / len(used))
        sending += [(link, settings) for link in used if isinstance(link, SocketLink)]
    receiving = [link for peer, each in program.receipts.items() for link in chosen[peer][: len(each)]]
    return Linked(program, compiled.code, chosen, sending, receiving)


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
        left = self._transfers.unsent_share if self._transfers else 1.0
        return left * self._message.nbytes / self._plans.in_flight_nbytes

    def steps(self, owns_inputs: bool) -> Steps:
        """With `owns_inputs`, the message's inputs are copies, which may be overwritten."""
        self.started = perf_counter()
        plans, message = self._plans, self._message
        collective, inputs, outputs = message.collective, message.inputs, message.outputs
        nbytes, rank = message.nbytes, plans.rank
        program, code, links, sending, receiving = plans.linked(
            self._arm, collective, message.root, nbytes, message.itemsize
        )
        self.started = now = perf_counter()  # compiling is done once, and is not the arm's time
        for sender, settings in sending:
            sender.configure(settings, now)
        for link in receiving:
            if nbytes > 2 * link.largest_message_nbytes:
                link.largest_message_nbytes, self.cold = nbytes, True
        self._stream.tag = (self._stream.tag ^ code) % ABORT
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

        quietly: Callable = QUIET.copy().run
        transfers = self._transfers = Transfers(program, links, self._stream)
        try:
            yield from transfers.steps(source, target, partial(quietly, combine))
        except BaseException as error:
            transfers.forget()
            if isinstance(error, LinkError):
                raise blame(error, links) from None
            raise
        if not in_place:
            unpack(target[shard] if collective == "reduce_scatter" else target, outputs)
