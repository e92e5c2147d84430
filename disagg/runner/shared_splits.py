"""Divides the attention of decodes with shared prefixes among the GPU's programs (see `SharedAttention`).

Attention does not depend on the keys' positions. So a split that begins at a later block is written as one that begins
at position 0 of a later `table_offset`, and the kernel needs no other start.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from disagg.kernels.interface import QuerySpan, SharedAttention
from disagg.runner.key_splits import MERGE_INTS, SPLIT_INTS, Splitter, write_splits
from disagg.runner.request_state import aligned_slices
from disagg.scheduler.plan import MAX_SHARED_PREFIXES, SharedPrefix

MIN_PREFIX_KEYS = 256  # in one split


class SharedSplitter(NamedTuple):
    """Packs and views one section of a batch's buffer. Its size depends only on `num_rows`, the batch's decodes."""

    decodes: Splitter
    decode_tokens: int  # the most rows in a tile of one sequence's own keys
    target: int  # about this many splits of prefixes fill the device
    tile_rows: int  # the most rows in a tile of a prefix
    block_size: int

    def num_ints(self, num_rows: int) -> int:
        return int(self._sections(num_rows)[-1].stop)

    def view(self, buffer: Tensor, num_rows: int) -> SharedAttention:
        count, prefix_splits, own_splits, members, merges = (buffer[each] for each in self._sections(num_rows))
        num_partials = (1 + MAX_SHARED_PREFIXES) * num_rows
        num_partials += self.target * self.tile_rows + self.decodes.target * self.decode_tokens
        splits = (prefix_splits.view(-1, SPLIT_INTS), count, own_splits.view(-1, SPLIT_INTS))
        return SharedAttention(*splits, members.view(-1, 2), merges.view(-1, MERGE_INTS), num_partials)

    def pack(
        self,
        buffer: NDArray[np.int32],
        num_rows: int,
        own_tiles: NDArray[np.int32],
        spans: Mapping[int, QuerySpan],
        prefixes: Sequence[SharedPrefix],
    ) -> None:
        """`own_tiles` [n, 4] cover the first rows in order. `spans` are the same rows, by sequence id."""
        if not len(own_tiles):
            return
        count, prefix_splits, own_splits, members, merges = (buffer[each] for each in self._sections(num_rows))
        rows = list(range(own_tiles[:, 1].sum()))  # of `members`, where a row's own entry has the row's index
        num_own = len(rows)
        own_starts = np.zeros(num_own, np.int32)
        tiles: list[QuerySpan] = []
        for prefix in prefixes:
            # With dual-batch overlap, the other half has some of its sequences.
            if sharing := [spans[each] for each in prefix.ids if each in spans]:
                first = len(rows)
                rows += [span.row + offset for span in sharing for offset in range(span.length)]
                own_starts[rows[first:]] = prefix.end
                tiles += self._cut_evenly(range(first, len(rows)), prefix, sharing[0].table_offset)

        own_tiles = own_tiles.copy()
        starts = own_starts[own_tiles[:, 0]]
        own_tiles[:, 2] -= starts
        own_tiles[:, 3] += starts // self.block_size
        own_parts = self.decodes.count_parts(own_tiles)
        write_splits(own_tiles, own_parts, own_splits)
        num_parts = own_parts.repeat(own_tiles[:, 1])  # of each member
        if tiles:
            prefix_tiles = np.array(tiles, np.int32)
            prefix_parts = Splitter(self.target, MIN_PREFIX_KEYS, self.target).count_parts(prefix_tiles)
            write_splits(prefix_tiles, prefix_parts, prefix_splits)
            count[0] = prefix_parts.sum()
            num_parts = np.concatenate([num_parts, prefix_parts.repeat(prefix_tiles[:, 1])])

        # Give each row's partial results consecutive indices, so that they merge like those of any split decode.
        table = members.reshape(-1, 2)[: len(rows)]
        table[:, 0] = rows
        by_row = table[:, 0].argsort(kind="stable")
        table[by_row, 1] = num_parts[by_row].cumsum() - num_parts[by_row]
        merged = merges.reshape(-1, MERGE_INTS)[:num_own]
        merged[:, 0], merged[:, 1], merged[:, 2] = table[:num_own, 0], 1, table[:num_own, 1]
        merged[:, 3] = np.bincount(table[:, 0], num_parts)

    def _cut_evenly(self, members: range, prefix: SharedPrefix, table_offset: int) -> list[QuerySpan]:
        num_tiles = ceil(len(members) / self.tile_rows)
        bounds = (members.start + len(members) * tile // num_tiles for tile in range(num_tiles + 1))
        table_offset += prefix.start // self.block_size
        return [
            QuerySpan(first, stop - first, prefix.end - prefix.start, table_offset) for first, stop in pairwise(bounds)
        ]

    def _sections(self, num_rows: int) -> list[slice]:
        sizes = (
            1,
            SPLIT_INTS * (MAX_SHARED_PREFIXES * num_rows + self.target),
            self.decodes.split_ints(num_rows),
            2 * (1 + MAX_SHARED_PREFIXES) * num_rows,
            MERGE_INTS * num_rows,
        )
        return aligned_slices(sizes)
