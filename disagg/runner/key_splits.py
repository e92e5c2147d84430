"""Splits attention's keys among several programs, as FlashDecoding does, so that a few long sequences fill the GPU.

This applies to decodes, and to the tiles of a short chunk after a long context, such as a chat's next turn.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from disagg.kernels.interface import KeySplit, QuerySpan, SplitMerge

SPAN_INTS = len(QuerySpan._fields)
SPLIT_INTS = len(KeySplit._fields)
MERGE_INTS = len(SplitMerge._fields)
# Smaller splits would cost more to merge than they gain.
MIN_DECODE_KEYS = 128
MIN_TILE_KEYS = 1024


class Splitter(NamedTuple):
    target: int  # about this many splits fill the device
    min_keys: int  # in one split
    max_parts: int  # the most splits for one span

    @classmethod
    def for_decodes(cls, target: int) -> "Splitter":
        """A single sequence is already at full speed with a third of the target."""
        return cls(target, MIN_DECODE_KEYS, max(1, target // 3))

    @classmethod
    def for_tiles(cls, target: int, num_tiles: int) -> "Splitter":
        """If there are enough tiles to fill the device, they are not split, and need no merge."""
        return cls(target, MIN_TILE_KEYS, target) if num_tiles <= target else cls(0, MIN_TILE_KEYS, 1)

    def split_ints(self, num_spans: int) -> int:
        return SPLIT_INTS * min(num_spans + self.target, num_spans * self.max_parts)

    def merge_ints(self, num_spans: int) -> int:
        return MERGE_INTS * min(num_spans, self.target // 2)

    def split(self, spans: NDArray[np.int32], splits_out: NDArray[np.int32], merges_out: NDArray[np.int32]) -> None:
        """Shares the splits among spans [n, 4] by their keys, so that one long sequence does not delay the rest.

        The GPU starts programs in order, so the longest splits come first.
        """
        if not len(spans):
            return
        num_keys = spans[:, 2].astype(np.int64) + spans[:, 1]
        # The extra half split gives spans of almost equal length the same share.
        shares = num_keys * (2 * self.target + 1) // (2 * num_keys.sum())
        shares = np.minimum(shares, -(-num_keys // self.min_keys))
        num_parts = np.maximum(np.minimum(shares, self.max_parts), 1)
        order = np.argsort(-num_keys // num_parts)
        spans, num_parts = spans[order], num_parts[order]
        first_splits = num_parts.cumsum() - num_parts

        splits = splits_out.reshape(-1, SPLIT_INTS)[: num_parts.sum()]
        splits[:, :SPAN_INTS] = spans.repeat(num_parts, axis=0)
        splits[:, SPAN_INTS] = np.arange(len(splits)) - first_splits.repeat(num_parts)
        splits[:, SPAN_INTS + 1] = num_parts.repeat(num_parts)
        merges = np.array([spans[:, 0], spans[:, 1], first_splits, num_parts]).T[num_parts > 1]
        merges_out[: merges.size] = merges.ravel()
