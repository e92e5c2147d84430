"""The sparse attention indexer: one kernel scores each row's entries, and a second selects the top k.

For CUDA graphs, the score buffer is sized for the longest context, but both kernels stop at each row's own length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu.device import PDL, wait_for_previous_kernel
from disagg.kernels.gpu.sparse import entry_slots
from disagg.kernels.specs import MAX_INDEX_SCORES, PagedCache, RowPositions

TARGET_PROGRAMS = 1024
SCORES_AT_ONCE = 2048
ROW_MULTIPLE = 16  # keeps each slice of rows aligned, so that Triton does not recompile


def pick_entries(
    q: Tensor, weights: Tensor, keys: PagedCache, rows: RowPositions, top_k: int, max_entries: int
) -> Tensor:
    num_rows, num_heads, dim = q.shape
    picks = q.new_empty(num_rows, top_k, dtype=torch.int32)
    rows_at_once = max(1, MAX_INDEX_SCORES // max_entries // ROW_MULTIPLE) * ROW_MULTIPLE
    scores = q.new_empty(min(num_rows, rows_at_once), max_entries, dtype=torch.float32)
    tile_keys = 32 if torch.float32 in (q.dtype, keys.kv.values.dtype) else 64
    tensors = (q.contiguous(), weights.contiguous(), *rows, picks)
    for part in zip(*(tensor.split(rows_at_once) for tensor in tensors), strict=True):
        own_q, own_weights, positions, table_offsets, own_picks = part
        num_splits = min(cdiv(TARGET_PROGRAMS, len(own_q)), cdiv(max_entries, tile_keys))
        _score_kernel[(len(own_q), num_splits)](
            own_q, own_weights, keys.kv.values, keys.kv.scales, keys.block_tables, positions, table_offsets, scores,
            max_entries, top_k, keys.ratio, keys.block_size, num_heads, max(16, next_power_of_2(num_heads)), dim,
            max(16, next_power_of_2(dim)), tile_keys, num_stages=2, **PDL,
        )  # fmt: skip
        _top_k_kernel[(len(own_q),)](
            scores, positions, own_picks, max_entries, top_k, keys.ratio, SCORES_AT_ONCE, num_warps=8, **PDL
        )
    return picks


@triton.jit
def _score_kernel(
    q: tl.tensor, weights: tl.tensor, cache: tl.tensor, scales: tl.tensor, block_tables: tl.tensor,
    positions: tl.tensor, table_offsets: tl.tensor, scores: tl.tensor, max_entries: tl.tensor,
    TOP_K: tl.constexpr, RATIO: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    num_entries = (tl.load(positions + row) + 1) // RATIO
    if num_entries <= TOP_K:  # every entry will be selected, so no scores are needed
        return
    block_table = block_tables + tl.load(table_offsets + row)
    head = tl.arange(0, PADDED_HEADS)[:, None]
    column = tl.arange(0, PADDED_DIM)[None, :]
    query = tl.load(q + (row * HEADS + head) * DIM + column, (head < HEADS) & (column < DIM), 0.0)
    head_weights = tl.load(weights + row * HEADS + head, head < HEADS, 0.0).to(tl.float32)
    for first in range(tl.program_id(1) * KEYS, num_entries, tl.num_programs(1) * KEYS):
        entry = first + tl.arange(0, KEYS)
        mask = entry < num_entries
        slot = entry_slots(block_table, entry, mask, RATIO, BLOCK_SIZE)
        keys = tl.load((cache + slot * DIM)[:, None] + column, mask[:, None] & (column < DIM), 0.0).to(query.dtype)
        by_head = tl.maximum(tl.dot(query, tl.trans(keys), input_precision="ieee"), 0.0)
        score = tl.sum(by_head * head_weights, 0)
        if scales is not None:
            score *= tl.load(scales + slot, mask, 0.0)
        tl.store(scores + row * max_entries + entry, score, mask)


@triton.jit
def _ordered_bits(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Maps float32 scores to non-negative 32-bit integers with the same ordering."""
    bits = tl.load(pointers, mask, 0.0).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) + (1 << 31)


@triton.jit
def _top_k_kernel(
    scores: tl.tensor, positions: tl.tensor, picks: tl.tensor, max_entries: tl.tensor, TOP_K: tl.constexpr,
    RATIO: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Radix select: finds the k-th largest score one byte at a time. Ties go to the earliest entries."""
    wait_for_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    num_entries = (tl.load(positions + row) + 1) // RATIO
    own_scores = scores + row * max_entries
    own_picks = picks + row * TOP_K
    offset = tl.arange(0, TILE)
    if num_entries <= TOP_K:
        for first in range(0, num_entries, TILE):
            tl.store(own_picks + first + offset, first + offset, first + offset < num_entries)
        return

    digit = tl.arange(0, 256)
    threshold = tl.zeros([], tl.int64)  # the leading bytes of the k-th score found so far
    num_ties = tl.full([], TOP_K, tl.int32)  # how many scores with that prefix are still to be selected
    for shift in tl.static_range(24, -8, -8):
        counts = tl.zeros([256], tl.int32)
        for first in range(0, num_entries, TILE):
            mask = first + offset < num_entries
            leading = _ordered_bits(own_scores + first + offset, mask) >> shift
            # Scores with another prefix go to bin 0, whose count never affects the choice.
            counts += tl.histogram(tl.where(mask & (leading >> 8 == threshold), leading & 255, 0).to(tl.int32), 256)
        num_above = tl.sum(counts) - tl.cumsum(counts, 0)
        chosen = tl.min(tl.where(num_above < num_ties, digit, 255))
        num_ties -= tl.sum(tl.where(digit > chosen, counts, 0))
        threshold = threshold * 256 + chosen

    num_picked = tl.zeros([], tl.int32)
    for first in range(0, num_entries, TILE):
        mask = first + offset < num_entries
        bits = _ordered_bits(own_scores + first + offset, mask)
        is_tie = (mask & (bits == threshold)).to(tl.int32)
        is_picked = (mask & (bits > threshold)) | ((is_tie == 1) & (tl.cumsum(is_tie, 0) <= num_ties))
        tl.store(own_picks + num_picked + tl.cumsum(is_picked.to(tl.int32), 0) - 1, first + offset, is_picked)
        num_picked += tl.sum(is_picked.to(tl.int32))
        num_ties -= tl.sum(is_tie)
