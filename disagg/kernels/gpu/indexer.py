"""The sparse attention indexer: one kernel scores each row's entries, and a second selects the top k.

For CUDA graphs, the score buffer is sized for the longest context, but both kernels stop at each row's own length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu.device import PDL, load_early, wait_for_previous_kernel
from disagg.kernels.gpu.routing import ordered_bits
from disagg.kernels.gpu.sparse import entry_slots
from disagg.kernels.specs import MAX_INDEX_SCORES, PagedCache, RowPositions

TARGET_PROGRAMS = 512
SCORES_AT_ONCE = 1024
DIGIT_BITS = 4  # a histogram costs more for each bin, so several short digits are faster than a few long ones
ROW_MULTIPLE = 16  # keeps each slice of rows aligned, so that Triton does not recompile


def pick_entries(
    q: Tensor, weights: Tensor, keys: PagedCache, rows: RowPositions, top_k: int, max_entries: int
) -> Tensor:
    num_rows, num_heads, dim = q.shape
    picks = q.new_empty(num_rows, top_k, dtype=torch.int32)
    rows_at_once = max(1, MAX_INDEX_SCORES // max_entries // ROW_MULTIPLE) * ROW_MULTIPLE
    scores = q.new_empty(min(num_rows, rows_at_once), max_entries, dtype=torch.float32)
    tile_keys = 32 if torch.float32 in (q.dtype, keys.kv.values.dtype) else 64
    tensors = (q.contiguous(), weights, *rows, picks)
    for part in zip(*(tensor.split(rows_at_once) for tensor in tensors), strict=True):
        own_q, own_weights, positions, table_offsets, own_picks = part
        num_splits = min(cdiv(TARGET_PROGRAMS, len(own_q)), cdiv(max_entries, tile_keys))
        _score_kernel[(len(own_q), num_splits)](
            own_q, own_weights, keys.kv.values, keys.kv.scales, keys.block_tables, positions, table_offsets, scores,
            weights.stride(0), max_entries, top_k, keys.ratio, keys.block_size,
            num_heads, max(16, next_power_of_2(num_heads)), dim,
            max(16, next_power_of_2(dim)), tile_keys, num_stages=3, **PDL,
        )  # fmt: skip
        _top_k_kernel[(len(own_q),)](
            scores,
            positions,
            own_picks,
            max_entries,
            top_k,
            keys.ratio,
            SCORES_AT_ONCE,
            DIGIT_BITS,
            num_warps=16,
            **PDL,
        )
    return picks


@triton.jit
def _score_kernel(
    q: tl.tensor, weights: tl.tensor, cache: tl.tensor, scales: tl.tensor, block_tables: tl.tensor,
    positions: tl.tensor, table_offsets: tl.tensor, scores: tl.tensor, weights_stride: tl.tensor,
    max_entries: tl.tensor, TOP_K: tl.constexpr, RATIO: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies [keys, dim] by [dim, heads], so that the sum over the heads stays within a warp."""
    row = tl.program_id(0).to(tl.int64)
    wait_for_previous_kernel()
    num_entries = (tl.load(positions + row) + 1) // RATIO
    block_table = block_tables + tl.load(table_offsets + row)
    if num_entries <= tl.maximum(TOP_K, tl.program_id(1) * KEYS):  # all entries are selected, or none is left here
        return
    head = tl.arange(0, PADDED_HEADS)
    column = tl.arange(0, PADDED_DIM)[None, :]
    query = tl.load(q + (row * HEADS + head[:, None]) * DIM + column, (head < HEADS)[:, None] & (column < DIM), 0.0)
    head_weights = tl.load(weights + row * weights_stride + head, head < HEADS, 0.0).to(tl.float32)
    for first in range(tl.program_id(1) * KEYS, num_entries, tl.num_programs(1) * KEYS):
        entry = first + tl.arange(0, KEYS)
        mask = entry < num_entries
        slot = entry_slots(block_table, entry, mask, RATIO, BLOCK_SIZE)
        keys = tl.load((cache + slot * DIM)[:, None] + column, mask[:, None] & (column < DIM), 0.0).to(query.dtype)
        by_head = tl.maximum(tl.dot(keys, tl.trans(query), input_precision="ieee"), 0.0)
        score = tl.sum(by_head * head_weights[None, :], 1)
        if scales is not None:
            score *= tl.load(scales + slot, mask, 0.0)
        tl.store(scores + row * max_entries + entry, score, mask)


@triton.jit
def _load_keys(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads float32 scores as unsigned integers in the same order."""
    return ordered_bits(tl.load(pointers, mask, 0.0)).to(tl.uint32, bitcast=True) ^ 0x80000000


@triton.jit
def _top_k_kernel(
    scores: tl.tensor, positions: tl.tensor, picks: tl.tensor, max_entries: tl.tensor, TOP_K: tl.constexpr,
    RATIO: tl.constexpr, TILE: tl.constexpr, BITS: tl.constexpr,
) -> None:  # fmt: skip
    """Radix select: finds the k-th largest score one digit at a time. Ties go to the earliest entries."""
    row = tl.program_id(0).to(tl.int64)
    num_entries = (load_early(positions + row) + 1) // RATIO
    wait_for_previous_kernel()
    own_scores = scores + row * max_entries
    own_picks = picks + row * TOP_K
    offset = tl.arange(0, TILE)
    if num_entries <= TOP_K:
        for first in range(0, num_entries, TILE):
            tl.store(own_picks + first + offset, first + offset, first + offset < num_entries)
        return

    digit = tl.arange(0, 1 << BITS)
    shift = tl.full([], 32, tl.uint32)
    prefix = tl.zeros([], tl.uint32)  # the bits of the k-th score above `shift`. A score that shares them is a "tie".
    num_ties = num_entries
    num_wanted = tl.full([], TOP_K, tl.int32)  # of the ties
    while (shift > 0) & (num_wanted < num_ties):
        shift -= BITS
        prefix <<= BITS
        counts = tl.zeros([1 << BITS], tl.int32)
        for first in range(0, num_entries, TILE):
            mask = first + offset < num_entries
            digits = (_load_keys(own_scores + first + offset, mask) >> shift) - prefix
            # Other scores go to bin 0. Its count never affects the choice, and can only delay the loop's end.
            counts += tl.histogram(tl.where(mask & (digits < 1 << BITS), digits, 0).to(tl.int32), 1 << BITS)
        chosen = tl.min(tl.where(tl.sum(counts) - tl.cumsum(counts, 0) < num_wanted, digit, (1 << BITS) - 1))
        num_wanted -= tl.sum(tl.where(digit > chosen, counts, 0))
        num_ties = tl.sum(tl.where(digit == chosen, counts, 0))
        prefix += chosen.to(tl.uint32)

    num_picked = tl.zeros([], tl.int32)
    for first in range(0, num_entries, TILE):
        mask = first + offset < num_entries
        leading = _load_keys(own_scores + first + offset, mask) >> shift
        is_above, is_tie = mask & (leading > prefix), mask & (leading == prefix)
        flags = is_above.to(tl.int32) + (is_tie.to(tl.int32) << 16)  # so that one scan counts both
        so_far, total = tl.cumsum(flags, 0), tl.sum(flags)
        rank = num_picked + (so_far & 0xFFFF) + tl.minimum(so_far >> 16, num_wanted) - 1
        tl.store(own_picks + rank, first + offset, is_above | (is_tie & (so_far >> 16 <= num_wanted)))
        num_taken = tl.minimum(total >> 16, num_wanted)
        num_picked += (total & 0xFFFF) + num_taken
        num_wanted -= num_taken
