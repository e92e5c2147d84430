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
    def for_decodes(cls, target: int, max_parts: int) -> "Splitter":
        return cls(target, MIN_DECODE_KEYS, max_parts)

    @classmethod
    def for_tiles(cls, target: int, num_tiles: int) -> "Splitter":
        """If there are enough tiles to fill the device, they are not split, and need no merge."""
        return cls(target, MIN_TILE_KEYS, target) if num_tiles <= target else cls(0, MIN_TILE_KEYS, 1)

    def split_ints(self, num_spans: int) -> int:
        return SPLIT_INTS * min(num_spans + self.target, num_spans * self.max_parts)

    def merge_ints(self, num_spans: int) -> int:
        return MERGE_INTS * min(num_spans, self.target // 2)

    def count_parts(self, spans: NDArray[np.int32]) -> NDArray[np.int64]:
        """Shares the splits among spans [n, 4] by their keys, so that one long sequence does not delay the rest."""
        num_keys = _num_keys(spans)
        # The extra half split gives spans of almost equal length the same share.
        shares = num_keys * (2 * self.target + 1) // (2 * num_keys.sum())
        shares = np.minimum(shares, -(-num_keys // self.min_keys))
        num_parts: NDArray[np.int64] = np.maximum(np.minimum(shares, self.max_parts), 1)
        return num_parts

    def split(self, spans: NDArray[np.int32], splits_out: NDArray[np.int32], merges_out: NDArray[np.int32]) -> None:
        if len(spans):
            merges = write_splits(spans, self.count_parts(spans), splits_out)
            merges = merges[merges[:, 3] > 1]
            merges_out[: merges.size] = merges.ravel()


def write_splits(spans: NDArray[np.int32], num_parts: NDArray[np.int64], out: NDArray[np.int32]) -> NDArray[np.int64]:
    """Writes the KeySplits of spans [n, 4], and returns a SplitMerge for each span, [n, 4].

    The GPU starts programs in order, so the longest splits come first.
    """
    order = np.argsort(-_num_keys(spans) // num_parts)
    spans, num_parts = spans[order], num_parts[order]
    first_splits = num_parts.cumsum() - num_parts
    splits = out.reshape(-1, SPLIT_INTS)[: num_parts.sum()]
    splits[:, :SPAN_INTS] = spans.repeat(num_parts, axis=0)
    splits[:, SPAN_INTS] = np.arange(len(splits)) - first_splits.repeat(num_parts)
    splits[:, SPAN_INTS + 1] = num_parts.repeat(num_parts)
    return np.array([spans[:, 0], spans[:, 1], first_splits, num_parts]).T


def _num_keys(spans: NDArray[np.int32]) -> NDArray[np.int64]:
    return spans[:, 2].astype(np.int64) + spans[:, 1]
