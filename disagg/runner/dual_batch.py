"""Dual-batch overlap: a step runs as two microbatches, so one computes during the other's all-to-all.

The first half goes through each layer before the second, so a prompt may be split between them like any chunks.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from disagg.runner.batch import Batch, BatchBuilder, BatchLayout, BatchShape, Halves
from disagg.runner.request_state import aligned
from disagg.scheduler.halves import MIN_SPLIT_TOKENS, split_chunks
from disagg.scheduler.plan import Chunk, SharedPrefix


def split_shape(decodes: BatchShape) -> BatchShape:
    """A decode graph's shape under overlap. Only its size decides whether it is split, so all ranks agree."""
    if decodes.num_tokens < MIN_SPLIT_TOKENS:
        return decodes
    size = ceil(decodes.num_tokens / 2)
    half = replace(decodes, num_tokens=size, num_decodes=size, num_samples=size, num_sequences=size)
    return replace(decodes, halves=(half, half))


class DualBatchBuilder(BatchBuilder):
    """Its buffer holds the whole batch (for sampling), then each half, then the rows that join their outputs."""

    def __init__(
        self, layout: BatchLayout, chunks: tuple[Chunk, ...], shared_prefixes: Sequence[SharedPrefix] = ()
    ) -> None:
        super().__init__(layout, chunks)
        first, second = split_chunks(chunks)
        self._first = BatchBuilder(layout, first, shared_prefixes=shared_prefixes)
        self._second = BatchBuilder(layout, second, shared_prefixes=shared_prefixes)
        self.shape = replace(self.shape, halves=(self._first.shape, self._second.shape))

    def num_ints(self, shape: BatchShape) -> int:
        return self._starts(shape)[-1] + shape.num_tokens

    def pack(self, shape: BatchShape, state_changes: list[int]) -> NDArray[np.int32]:
        assert shape.halves
        rows = np.arange(self.shape.num_tokens, dtype=np.int32)
        rows[self._first.shape.num_tokens :] += shape.halves[0].num_tokens - self._first.shape.num_tokens  # its padding
        parts: tuple[NDArray[np.int32], ...] = (
            super().pack(shape, []),
            self._first.pack(shape.halves[0], state_changes),
            self._second.pack(shape.halves[1], []),
            rows,
        )
        buffer = np.zeros(self.num_ints(shape), np.int32)
        for start, part in zip(self._starts(shape), parts, strict=True):
            buffer[start : start + len(part)] = part
        return buffer

    def view(self, buffer: Tensor, shape: BatchShape, trim_last_layer: bool, dp_max_tokens: int) -> Batch:
        """`dp_max_tokens` is for each half."""
        assert shape.halves and not trim_last_layer
        _, first_start, second_start, rows_start = self._starts(shape)
        halves = Halves(
            self._first.view(buffer[first_start:], shape.halves[0], False, dp_max_tokens),
            self._second.view(buffer[second_start:], shape.halves[1], False, dp_max_tokens),
            rows=buffer[rows_start : rows_start + shape.num_tokens],
        )
        return replace(super().view(buffer, shape, False, dp_max_tokens), halves=halves)

    def _starts(self, shape: BatchShape) -> list[int]:
        starts = [0]
        for part in (shape, *(shape.halves or ())):
            starts.append(starts[-1] + aligned(super().num_ints(part)))
        return starts
