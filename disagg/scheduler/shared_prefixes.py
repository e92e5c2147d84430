"""Finds the KV blocks that several decodes have in common, so that a step reads them once (cascade attention).

The prefix cache gives sequences with a common prefix the same blocks, so only block ids are compared. A full-attention
block table only grows while its sequence runs, so a sequence is compared once, when it is admitted.
`runner/shared_splits.py` turns the result into work for the kernels.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from disagg.cache.groups import CacheGroups
from disagg.scheduler.plan import MAX_SHARED_PREFIXES, SharedPrefix
from disagg.scheduler.sequence import Sequence

# What sharing costs, in reads of KV that take as long. Measured on an H100.
SHARED_READS = 1.5  # the batched read of a prefix, in one decode's reads of it
MEMBER_KEYS = 768  # for each decode in a prefix; so short a prefix comes from the L2 cache almost for free
DECODE_KEYS = 128  # for each of the step's decodes, as all are merged, and the graph has more padding
STEP_BYTES = 32 << 20  # for the extra kernel, in each layer of a rank


class _Branch(NamedTuple):
    """A node of the prefix tree: a run of the sorted decodes, and the number of blocks that they all have in common."""

    first: int
    stop: int
    num_blocks: int
    children: list["_Branch"]

    @property
    def size(self) -> int:
        return self.stop - self.first


class SharedPrefixFinder:
    """Keeps the running sequences sorted by their block tables, so that those with a common prefix are neighbours."""

    def __init__(self, groups: CacheGroups) -> None:
        self._groups = groups.sharing_groups
        self._block_size = groups.block_size
        layouts = [groups[index].layout for index in self._groups]
        self._key_bytes = max((each.token_bytes // each.rank_layers for each in layouts), default=0)
        self.block_keys = groups.block_size  # more in a coarse simulation
        self._sequences: list[Sequence] = []
        self._tables: list[bytes] = []  # of each sequence, with the cache groups interleaved
        self._num_common: list[int] = []  # the blocks that each sequence has in common with the one before it
        self._last_decoding: list[Sequence] = []
        self._last_found: tuple[SharedPrefix, ...] = ()

    def add(self, sequence: Sequence) -> None:
        """Takes a sequence that has just been given its blocks."""
        # The block of its last token is left out, since a decode may write to it.
        num_blocks = (len(sequence.token_ids) - 1) // self._block_size
        if not self._groups or num_blocks * self.block_keys <= MEMBER_KEYS:
            return
        table = np.array([sequence.blocks.tables[group].ids[:num_blocks] for group in self._groups]).T.tobytes()
        index = bisect_left(self._tables, table)
        self._sequences.insert(index, sequence)
        self._tables.insert(index, table)
        self._num_common.insert(index, 0)
        self._compare_with_previous(index)
        self._compare_with_previous(index + 1)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._sequences:
            index = self._sequences.index(sequence)
            del self._sequences[index], self._tables[index], self._num_common[index]
            self._compare_with_previous(index)
        self._last_decoding, self._last_found = [], ()  # it may come back with other blocks

    def find(self, decoding: list[Sequence]) -> tuple[SharedPrefix, ...]:
        """The prefixes that are worth reading once in a step that decodes these sequences."""
        if not any(self._num_common):
            return ()
        if decoding != self._last_decoding:
            self._last_decoding, self._last_found = decoding, self._choose(decoding)
        return self._last_found

    def _compare_with_previous(self, index: int) -> None:
        if index == len(self._tables):
            return
        self._num_common[index] = 0
        entry_bytes = 4 * len(self._groups)
        table, previous = self._tables[index], self._tables[index - 1]
        if index and table.startswith(previous[:entry_bytes]):
            size = min(len(table), len(previous))
            differs = np.frombuffer(table, np.uint8, size) != np.frombuffer(previous, np.uint8, size)
            num_blocks = int(differs.argmax() if differs.any() else size) // entry_bytes
            if num_blocks * self.block_keys > MEMBER_KEYS:
                self._num_common[index] = num_blocks

    def _choose(self, decoding: list[Sequence]) -> tuple[SharedPrefix, ...]:
        is_decoding = set(decoding).__contains__
        indices = [index for index, sequence in enumerate(self._sequences) if is_decoding(sequence)]
        ids = [self._sequences[index].id for index in indices]
        roots = _prefix_trees([min(self._num_common[before + 1 : index + 1]) for before, index in pairwise(indices)])

        member_blocks = MEMBER_KEYS / self.block_keys
        chosen = list(_worth_sharing(roots, member_blocks))
        while any(depth > MAX_SHARED_PREFIXES for _, _, depth in chosen):
            member_blocks = 2 * member_blocks + 1
            chosen = list(_worth_sharing(roots, member_blocks))

        saved_keys = sum(
            (each.size - SHARED_READS) * (each.num_blocks - start) * self.block_keys - each.size * MEMBER_KEYS
            for each, start, _ in chosen
        )
        if (saved_keys - DECODE_KEYS * len(decoding)) * self._key_bytes < STEP_BYTES:
            return ()
        return tuple(
            SharedPrefix(
                tuple(ids[each.first : each.stop]), start * self._block_size, each.num_blocks * self._block_size
            )
            for each, start, _ in chosen
        )


def _prefix_trees(num_common: list[int]) -> list[_Branch]:
    """The roots of the trees of sorted sequences, where i and i + 1 have `num_common[i]` blocks in common."""
    path = [_Branch(0, 0, 0, [])]  # the branches that the current sequence is in; their `stop` is not yet known
    for index, num_blocks in enumerate([*num_common, 0]):
        ended: list[_Branch] = []
        while num_blocks < path[-1].num_blocks:
            first, _, length, children = path.pop()
            ended = [_Branch(first, index + 1, length, children + ended)]
        if num_blocks > path[-1].num_blocks:
            path.append(_Branch(ended[0].first if ended else index, 0, num_blocks, []))
        path[-1].children.extend(ended)
    return path[0].children


def _worth_sharing(roots: list[_Branch], member_blocks: float) -> Iterator[tuple[_Branch, int, int]]:
    """Yields each branch that saves over `member_blocks` reads for each member, with its first block and its depth.

    If a branch is not shared, its children start where it would have. Parents come before their children.
    """
    pending = [(root, 0, 1) for root in roots]
    while pending:
        branch, start, depth = pending.pop()
        # Without this branch, each child would read its blocks as a batch, and each other member by itself.
        num_reads = branch.size - sum(child.size - SHARED_READS for child in branch.children)
        if (num_reads - SHARED_READS) * (branch.num_blocks - start) > member_blocks * branch.size:
            yield branch, start, depth
            start, depth = branch.num_blocks, depth + 1
        pending += [(child, start, depth) for child in branch.children]
