"""Merges the partial results of attention whose keys were split among programs."""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu.device import (
    PDL,
    wait_for_previous_kernel,
)

MERGE_PROGRAMS = 128  # per span; more would slow down the steps that have nothing to merge
ALL_MERGE_PROGRAMS = 1024
MERGED_AT_ONCE = 32


def merge_splits(partial: Tensor | None, out: Tensor, merges: Tensor) -> None:
    """partial is [splits, a tile's tokens * heads, dim + 4], and out [tokens, heads, dim]."""
    if partial is not None and len(merges):
        _, num_heads, dim = out.shape
        num_vectors, padded_dim = partial.shape[1], max(16, next_power_of_2(dim))
        num_warps = cdiv(padded_dim, 128)  # the fewest that hold a tile, as reductions across warps are slow
        # Spans may be shorter than a tile, as are decodes without drafts, and idle programs take time too.
        num_programs = min(num_vectors, MERGE_PROGRAMS, max(num_heads, ALL_MERGE_PROGRAMS // len(merges)))
        _merge_splits_kernel[(len(merges), num_programs)](
            partial, out, merges, num_vectors, num_heads, dim, padded_dim, MERGED_AT_ONCE, num_warps=num_warps, **PDL
        )


@triton.jit
def _merge_splits_kernel(
    partial: tl.tensor, out: tl.tensor, merges: tl.tensor, VECTORS: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Merges the partial results of one span. Each program takes some of its (token, head) vectors."""
    merge = merges + tl.program_id(0) * 4
    span_out = out + tl.load(merge).to(tl.int64) * HEADS * DIM
    length = tl.load(merge + 1)
    first_split = tl.load(merge + 2).to(tl.int64)
    num_parts = tl.load(merge + 3)
    wait_for_previous_kernel()  # no kernel writes `merges`
    for vector in range(tl.program_id(1), length * HEADS, tl.num_programs(1)):
        merge_vector(partial, span_out, vector, first_split, num_parts, VECTORS, DIM, PADDED_DIM, PARTS)


@triton.jit
def merge_vector(
    partial: tl.tensor, out: tl.tensor, vector: tl.tensor, first_split: tl.tensor, num_parts: tl.tensor,
    VECTORS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, PADDED_DIM)
    max_score = tl.full([], -1e30, tl.float32)
    weight_sum = tl.zeros([], tl.float32)
    acc = tl.zeros([PADDED_DIM], tl.float32)
    for first_part in range(0, num_parts, PARTS):
        part = first_part + tl.arange(0, PARTS)
        part_mask = part < num_parts
        ptrs = partial + ((first_split + part) * VECTORS + vector) * (DIM + 4)
        outputs = tl.load(ptrs[:, None] + column[None, :], part_mask[:, None] & (column < DIM)[None, :], 0.0)
        scores = tl.load(ptrs + DIM, part_mask, -1e30)
        sums = tl.load(ptrs + DIM + 1, part_mask, 0.0)
        new_max = tl.maximum(max_score, tl.max(scores))
        rescale = tl.exp2(max_score - new_max)
        weights = tl.exp2(scores - new_max)
        max_score = new_max
        weight_sum = weight_sum * rescale + tl.sum(weights * sums)
        acc = acc * rescale + tl.sum(outputs * weights[:, None], 0)
    tl.store(out + vector * DIM + column, acc / weight_sum, column < DIM)
