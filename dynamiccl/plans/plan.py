"""A plan: the message cut into slices, each summed up one tree of ranks and shared back down it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer]

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
REDUCING = frozenset({"all_reduce", "reduce_scatter", "reduce"})
"""Data flows up each tree, and is combined on the way."""
SHARING = frozenset({"all_reduce", "all_gather", "broadcast"})
"""Data flows down each tree. One rank computes each result, so every rank gets the same bits."""
SHARDED = frozenset({"all_gather", "reduce_scatter"})
"""Slice i is rank i's shard: there is one for each rank, all of one size."""
ROOTED = frozenset({"broadcast", "reduce"})
"""Every tree has the caller's root at its top."""
_SLICES_AT_ONCE = 16  # so that a large group's stay in cache


@dataclass(frozen=True, eq=False)
class Trees:
    parents: Ints
    """parents[slice, rank]. The rank at the top of a tree is its own parent."""
    shares: Ints
    """The size of each slice, relative to the others. Integers, so that all ranks cut alike."""

    @classmethod
    def even(cls, parents: Ints) -> "Trees":
        return cls(parents, np.ones(len(parents), np.int64))

    def rerooted(self, root: int) -> "Trees":
        """The same edges, with this rank at the top of every tree."""
        parents = self.parents.copy()
        for row in parents:
            rank = below = root
            while (above := row[rank]) != rank:
                row[rank], below, rank = below, rank, above
            row[rank] = below
        return Trees(parents, self.shares)

    def to_top(self, edge_values: NDArray) -> NDArray:
        """For each slice and rank, the sum of the values on the edges from that rank to the top."""
        (slices, size), sums = self.parents.shape, np.where(self.is_edge, edge_values, 0)
        for first in range(0, slices, _SLICES_AT_ONCE):
            parents, block = (each[first : first + _SLICES_AT_ONCE] for each in (self.parents, sums))
            above = parents + np.arange(0, parents.size, size)[:, None]
            while (step := block.take(above)).any():  # each pass doubles the distance covered
                block += step
                above = above.take(above)
        return sums

    @cached_property
    def is_edge(self) -> NDArray[np.bool_]:
        return self.parents != np.arange(self.parents.shape[1])

    @cached_property
    def depths(self) -> Ints:
        return self.to_top(np.ones(1, np.int32))

    @cached_property
    def heights(self) -> Ints:
        """The longest way down to a leaf."""
        slices, size = self.parents.shape
        heights = np.zeros(slices * size, np.int32)
        depths = self.depths.ravel()
        by_depth = np.split(np.argsort(depths), np.cumsum(np.bincount(depths))[:-1])
        for cells in by_depth[:0:-1]:
            np.maximum.at(heights, cells - cells % size + self.parents.ravel()[cells], heights[cells] + 1)
        return heights.reshape(slices, size)


@dataclass(frozen=True, eq=False)
class Plan:
    collective: str
    trees: Trees
    chunk_nbytes: int
    """Slices travel in chunks of at most this size, so that every level of a tree works at once."""
    lead_nbytes: int = 0
    """How far, within a slice, one level's traffic runs ahead of the next on a link that carries both.
    Enough that the link never waits for an answer from its other end, and little enough that the last
    level is not left with a backlog. At 0, a chunk is passed on while it is still in cache."""
    connections: int = 1
    """On each interface, to the farthest peers. Nearer ones get fewer, in proportion to their latency."""
    paced: bool = False
    """Connections are held to their share of the slowest link on their way."""

    def chunks(self, nbytes: int) -> int:
        """How many chunks the largest slice of a message has."""
        largest = nbytes * int(self.trees.shares.max()) // int(self.trees.shares.sum())
        return max(1, -(-largest // self.chunk_nbytes))
