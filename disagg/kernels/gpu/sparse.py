"""Sparse attention, which reads only a sliding window and the entries that the indexer selected.

Every row has its own keys, so each program takes some heads of one row, in prefill as in decode. If there are too few
rows to fill the GPU, each row's keys are split among several programs, and a second kernel merges the results.

Tiles are transposed, [keys, heads] and [dim, heads], because a row may have too few heads to be the tensor cores' first
operand. Keys are loaded in narrow chunks of columns, so that each thread computes the addresses of only a few keys.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu.device import PDL, Tiling, wait_for_previous_kernel
from disagg.kernels.gpu.merge import merge_vector
from disagg.kernels.gpu.paged_kernel import fp8_weight_gain
from disagg.kernels.specs import AttentionOptions, PagedCache, RowPositions

TARGET_PROGRAMS = 256
MAX_PARTS = 32
CHUNK = 64  # columns of a key that are loaded and multiplied at once
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_LOG2_E = tl.constexpr(math.log2(math.e))


def sparse_attention(
    q: Tensor,
    rows: RowPositions,
    window: PagedCache | None,
    entries: PagedCache | None,
    picks: Tensor | None,
    options: AttentionOptions,
    sinks: Tensor | None = None,
) -> Tensor:
    num_rows, num_heads, dim = q.shape
    value_dim = options.value_dim
    any_cache = window or entries
    assert any_cache
    is_16_bit = torch.float32 not in (q.dtype, any_cache.kv.values.dtype)
    tiling = _tiling(num_rows, num_heads, is_16_bit)
    num_tiles = cdiv(num_heads, tiling.rows)
    num_parts = min(cdiv(TARGET_PROGRAMS, num_rows * num_tiles), MAX_PARTS)
    # A key has two sections: "main", which is also the value, and "rest". With fp8 KV, the rest is the RoPE part,
    # which is stored separately. In DeepSeek-V4, the value includes the rest too.
    rest_dim = any_cache.kv.rotated_dim or dim - value_dim
    assert value_dim in (dim, dim - rest_dim) and (any_cache.kv.scales is None or any_cache.kv.rotated_dim == rest_dim)
    main_dim = dim - rest_dim
    sections = ((0, main_dim), (main_dim, dim))
    chunks = tuple(
        (first, end) for start, end in sections for first in range(start, end, CHUNK)
    )  # with its section's end

    out = q.new_empty(num_rows, num_heads, value_dim)
    partial = None
    if num_parts > 1:
        partial = q.new_empty(num_rows * num_parts, num_heads, value_dim + 4, dtype=torch.float32)
    _sparse_attention_kernel[(num_rows, num_tiles, num_parts)](
        q.contiguous(), out, partial, sinks, *rows, *_arguments(window), *_arguments(entries), picks,
        options.scale * math.log2(math.e), window.window if window else 0, entries.ratio if entries else 1,
        0 if picks is None else picks.shape[1], num_heads, tiling.rows, dim, value_dim, main_dim, chunks,
        sum(first < value_dim for first, _ in chunks), CHUNK, tiling.keys, any_cache.first_entry,
        num_warps=tiling.warps, num_stages=tiling.stages, **PDL,
    )  # fmt: skip
    if num_parts > 1:
        _merge_kernel[(num_rows, num_heads)](
            partial, out, num_parts, num_heads, value_dim, max(16, next_power_of_2(value_dim)),
            max(4, next_power_of_2(num_parts)), **PDL,
        )  # fmt: skip
    return out


def _tiling(num_rows: int, num_heads: int, is_16_bit: bool) -> Tiling:
    if not is_16_bit:
        return Tiling(rows=16, keys=16, warps=4, stages=1)
    # Larger tiles of heads read the keys fewer times. Looking up the keys uses up two of the stages.
    has_many_heads = num_heads > 16 and num_rows * cdiv(num_heads, 32) >= TARGET_PROGRAMS // 2
    return Tiling(rows=32 if has_many_heads else 16, keys=32, warps=4, stages=4)


def _arguments(cache: PagedCache | None) -> tuple[Tensor | int | None, ...]:
    if not cache:
        return None, None, None, None, 1
    return cache.kv.values, cache.kv.scales, cache.kv.rotated, cache.block_tables, cache.block_size


@triton.jit
def entry_slots(
    block_table: tl.tensor, entry: tl.tensor, mask: tl.tensor, RATIO: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """Maps a sequence's entry indices to their slots in a PagedCache."""
    last_token = ((entry + 1) * RATIO - 1).to(tl.uint32)  # unsigned division is just a shift
    block = tl.load(block_table + last_token // BLOCK_SIZE, mask, 0).to(tl.uint32)
    token_slot = block * BLOCK_SIZE + last_token % BLOCK_SIZE
    return (token_slot // (RATIO if RATIO < BLOCK_SIZE else BLOCK_SIZE)).to(tl.int64)


@triton.jit
def _sparse_attention_kernel(
    q: tl.tensor, out: tl.tensor, partial: tl.tensor, sinks: tl.tensor, positions: tl.tensor, table_offsets: tl.tensor,
    window: tl.tensor, window_scales: tl.tensor, window_rotated: tl.tensor, window_tables: tl.tensor,
    WINDOW_BLOCK_SIZE: tl.constexpr, entries: tl.tensor, entry_scales: tl.tensor, entry_rotated: tl.tensor,
    entry_tables: tl.tensor, ENTRY_BLOCK_SIZE: tl.constexpr, picks: tl.tensor, log2_scale: tl.tensor,
    WINDOW: tl.constexpr, RATIO: tl.constexpr, TOP_K: tl.constexpr, HEADS: tl.constexpr, TILE_HEADS: tl.constexpr,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, MAIN_DIM: tl.constexpr, CHUNKS: tl.constexpr,
    VALUE_CHUNKS: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr, FIRST_ENTRY: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    head_mask = head < HEADS
    part, num_parts = tl.program_id(2), tl.num_programs(2)
    max_score = tl.full([TILE_HEADS], -1e30, tl.float32)
    weight_sums = tl.zeros([KEYS, TILE_HEADS], tl.float32)  # summed over the keys only at the end
    if sinks is not None:  # only the first split includes the sink
        has_sink = head_mask & (part == 0)
        max_score = tl.where(has_sink, tl.load(sinks + head, head_mask, 0.0) * _LOG2_E, max_score)
        weight_sums += ((tl.arange(0, KEYS) == 0)[:, None] & has_sink[None, :]).to(tl.float32)
    wait_for_previous_kernel()
    num_tokens = tl.load(positions + row) + 1
    table_offset = tl.load(table_offsets + row)

    column = tl.arange(0, COLUMNS)[:, None]
    query: tl.tuple = ()
    accs: tl.tuple = ()
    for chunk in tl.static_range(len(CHUNKS)):
        query_ptrs = q + (row * HEADS + head[None, :]) * DIM + CHUNKS[chunk][0] + column
        query += (tl.load(query_ptrs, head_mask[None, :] & (CHUNKS[chunk][0] + column < CHUNKS[chunk][1]), 0.0),)
        if chunk < VALUE_CHUNKS:
            accs += (tl.zeros([COLUMNS, TILE_HEADS], tl.float32),)
    if window is not None:  # the window's tiles start from the last part, and the entries' from the first
        accs, max_score, weight_sums = _attend(
            accs, max_score, weight_sums, query, window, window_scales, window_rotated, window_tables + table_offset,
            None, tl.maximum(num_tokens - WINDOW, 0) + (num_parts - 1 - part) * KEYS, num_tokens, log2_scale, 1,
            WINDOW_BLOCK_SIZE, DIM, MAIN_DIM, CHUNKS, FIRST_ENTRY,
        )  # fmt: skip
    if entries is not None:
        own_picks = None if picks is None else picks + row * TOP_K
        num_entries = num_tokens // RATIO if picks is None else tl.minimum(num_tokens // RATIO, TOP_K)
        accs, max_score, weight_sums = _attend(
            accs, max_score, weight_sums, query, entries, entry_scales, entry_rotated, entry_tables + table_offset,
            own_picks, part * KEYS, num_entries, log2_scale, RATIO, ENTRY_BLOCK_SIZE, DIM, MAIN_DIM, CHUNKS,
            FIRST_ENTRY,
        )  # fmt: skip

    weight_sum = tl.sum(weight_sums, 0)
    if partial is None:
        target, factor = out + (row * HEADS + head) * VALUE_DIM, 1 / weight_sum
    else:
        target = partial + ((row * num_parts + part) * HEADS + head) * (VALUE_DIM + 4)
        factor = tl.full([TILE_HEADS], 1.0, tl.float32)
        tl.store(target + VALUE_DIM, max_score, head_mask)
        tl.store(target + VALUE_DIM + 1, weight_sum, head_mask)
    for chunk in tl.static_range(VALUE_CHUNKS):
        own_column = CHUNKS[chunk][0] + column
        result = accs[chunk] * factor[None, :]
        if (window_scales is not None or entry_scales is not None) and CHUNKS[chunk][0] < MAIN_DIM:
            result *= 1 / fp8_weight_gain(q.dtype.element_ty)
        tl.store(target[None, :] + own_column, result, head_mask[None, :] & (own_column < CHUNKS[chunk][1]))


@triton.jit
def _attend(
    accs: tl.tuple, max_score: tl.tensor, weight_sums: tl.tensor, query: tl.tuple, cache: tl.tensor, scales: tl.tensor,
    rotated: tl.tensor, block_table: tl.tensor, picks: tl.tensor, begin: tl.tensor, end: tl.tensor,
    log2_scale: tl.tensor, RATIO: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr, MAIN_DIM: tl.constexpr,
    CHUNKS: tl.constexpr, FIRST_ENTRY: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds this program's tiles of entries, from `begin` to `end`, to the online softmax. They index `picks`, if any.

    `query` and `accs` have a tile [columns, heads] for each chunk. Chunks of fp8 values gain `fp8_weight_gain`.
    """
    KEYS: tl.constexpr = weight_sums.shape[0]
    DTYPE: tl.constexpr = query[0].dtype
    column = tl.arange(0, query[0].shape[0])[None, :]
    for first in range(begin, end, tl.num_programs(2) * KEYS):
        index = first + tl.arange(0, KEYS)
        mask = index < end
        entry = index if picks is None else tl.load(picks + index, mask, 0)
        if FIRST_ENTRY:
            mask &= entry >= FIRST_ENTRY
        slot = entry_slots(block_table, entry, mask, RATIO, BLOCK_SIZE)[:, None]
        key_scales = 1.0 if scales is None else tl.load(scales + slot, mask[:, None], 0.0)
        keys: tl.tuple = ()
        for chunk in tl.static_range(len(CHUNKS)):
            own_column = CHUNKS[chunk][0] + column
            is_real = mask[:, None] & (own_column < CHUNKS[chunk][1])
            if rotated is not None and CHUNKS[chunk][0] >= MAIN_DIM:
                keys += (tl.load(rotated + slot * (DIM - MAIN_DIM) + (own_column - MAIN_DIM), is_real, 0.0).to(DTYPE),)
            else:
                key_ptrs = cache + slot * (DIM if rotated is None else MAIN_DIM) + own_column
                keys += (_convert_keys(tl.load(key_ptrs, is_real, 0.0), DTYPE),)

        scores = tl.zeros(weight_sums.shape, tl.float32)
        for chunk in tl.static_range(len(CHUNKS)):
            scores = tl.dot(keys[chunk], query[chunk], scores, input_precision="ieee")
            if CHUNKS[chunk][0] < MAIN_DIM and CHUNKS[chunk][0] + column.shape[1] >= MAIN_DIM:  # the last with a scale
                scores *= key_scales
        scores = tl.where(mask[:, None], scores * log2_scale, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 0))
        weights = tl.exp2(scores - new_max[None, :])
        rescale = tl.exp2(max_score - new_max)[None, :]
        max_score = new_max
        weight_sums = weight_sums * rescale + weights

        rest_weights = weights.to(DTYPE)
        main_weights = rest_weights if scales is None else (weights * (key_scales * fp8_weight_gain(DTYPE))).to(DTYPE)
        new_accs: tl.tuple = ()
        for chunk in tl.static_range(len(accs)):
            own_weights = main_weights if CHUNKS[chunk][0] < MAIN_DIM else rest_weights
            new_accs += (tl.dot(tl.trans(keys[chunk]), own_weights, accs[chunk] * rescale, input_precision="ieee"),)
        accs = new_accs
    return accs, max_score, weight_sums


@triton.jit
def _convert_keys(keys: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Converts fp8 through float32, which is faster, and only once.

    The compiler would repeat the conversion in the layout of each dot that reads the keys. It cannot look through an
    instruction that is marked as impure, even one that only copies.
    """
    if keys.dtype.is_fp8():
        keys = keys.to(tl.float32).to(DTYPE)
        if not _IS_INTERPRETED and DTYPE.primitive_bitwidth == 16:
            keys = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [keys], keys.dtype, False, 2)
    return keys.to(DTYPE)


@triton.jit(do_not_specialize=["num_parts"])
def _merge_kernel(
    partial: tl.tensor, out: tl.tensor, num_parts: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    row_out = out + row * HEADS * DIM
    merge_vector(partial, row_out, tl.program_id(1), row * num_parts, num_parts, HEADS, DIM, PADDED_DIM, PARTS)
