"""One rank's part of a plan, for one message length: what it sends and receives, in what order."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from dynamiccl.plans.plan import REDUCING, ROOTED, SHARING, Plan


class Transfer(NamedTuple):
    start: int
    stop: int
    """The chunk's bytes within the message."""
    chunk: int
    turn: int
    """How many receipts of this chunk come first. At 0 the rank has only its own input."""
    combine: bool = False
    """Of a receipt: combine it with what is here, rather than replace it."""
    final: bool = False
    """Of a receipt: it completes the reduction."""


@dataclass(frozen=True)
class Program:
    """Transfers by peer.

    All ranks order their transfers by one clock, on which each comes after those it depends on. So
    both ends of a link agree on its order, no rank waits in a cycle, and sums are taken in a fixed order.
    """

    sends: dict[int, list[Transfer]]
    receipts: dict[int, list[Transfer]]
    chunks: int
    transfers: int


def compile_program(plan: Plan, rank: int, count: int, itemsize: int) -> Program:
    """Gives each transfer a time on the common clock, and sorts each link's transfers by it.

    1. An edge has a level. Going up it is the sender's height, so a rank's children come before it. Going
       down it is the tallest tree's height plus the sender's depth, so it comes after the whole way up.
    2. A slice of p pieces starts piece i at i·f/p, where f is the pieces of the smallest slice. So every
       slice runs from 0 to f, and a link carries each in proportion to its size.
    3. Piece i crosses level l at i·f/p + l·lead. What it depends on is the same piece at a lower level,
       and so is earlier. A link that carries two levels has `lead` chunks of the first to send while it
       waits for the second, and so stays busy.
    4. At one time the higher level goes first, which finishes old chunks before it starts new ones.

    Both ends compute the same time for a transfer. So the earliest one that is not done heads its queue at
    both, with its inputs ready, and the plan cannot deadlock.
    """
    trees = plan.trees
    shares = [0, *accumulate(trees.shares.tolist())]
    chunk_items = max(1, plan.chunk_nbytes // itemsize)
    # The clock ticks in chunks of the smallest slice, so that slices of any size advance side by side.
    fewest = max(1, count * int(trees.shares.min()) // shares[-1] // chunk_items)
    lead = max(2, plan.lead_nbytes // plan.chunk_nbytes) if plan.lead_nbytes else 1
    reducing, sharing = plan.collective in REDUCING, plan.collective in SHARING
    top_level = int(trees.heights.max()) if reducing else 0
    timed: list[tuple[tuple[float, int, int], bool, int, Transfer]] = []
    chunk = 0

    for row, (first, last) in enumerate(pairwise(count * share // shares[-1] for share in shares)):
        parent, depth = int(trees.parents[row, rank]), int(trees.depths[row, rank])
        heights = trees.heights[row]
        below = np.flatnonzero(trees.parents[row] == rank).tolist()
        children = sorted((int(heights[child]), child) for child in below if child != rank)

        # (level, is a send, peer, turn, combine, final)
        steps: list[tuple[int, bool, int, int, bool, bool]] = []
        turn = 0
        if reducing:
            for level, child in children:
                steps.append((level, False, child, turn, True, parent == rank and turn + 1 == len(children)))
                turn += 1
            if parent != rank:
                steps.append((int(heights[rank]), True, parent, turn, False, False))
        if sharing:
            if parent != rank:
                steps.append((top_level + depth - 1, False, parent, turn, False, False))
                turn += 1
            steps += [(top_level + depth, True, child, turn, False, False) for _, child in children]

        pieces = -(-(last - first) // chunk_items)
        if plan.collective in ROOTED and pieces and not chunk:
            # Data flows one way, so an empty chunk goes the other. As under stock, a rank then cannot finish
            # a call that the ranks it sends to never make.
            above = [(depth if reducing else int(heights[rank]), parent)] if parent != rank else []
            under = [(depth + 1 if reducing else height, child) for height, child in children]
            sources, targets = (above, under) if reducing else (under, above)
            # A reduce's follows the first chunk of data. A broadcast's need not, so it counts as a chunk.
            after, chunk = (turn, 0) if reducing else (0, 1)
            for order, (level, peer) in enumerate(sources):
                timed.append(((math.inf, level, row), False, peer, Transfer(0, 0, 0, after + order)))
            for level, peer in targets:
                timed.append(((math.inf, level, row), True, peer, Transfer(0, 0, 0, after + len(sources))))
        for piece in range(pieces):
            start, stop = (
                (first + (last - first) * edge // pieces) * itemsize for edge in (piece, piece + 1)
            )
            for level, is_send, peer, turn, combine, final in steps:
                clock = piece * fewest / pieces + level * lead, -level, row
                timed.append((clock, is_send, peer, Transfer(start, stop, chunk, turn, combine, final)))
            chunk += 1

    program = Program({}, {}, chunk, len(timed))
    for _, is_send, peer, transfer in sorted(timed):
        (program.sends if is_send else program.receipts).setdefault(peer, []).append(transfer)
    return program
