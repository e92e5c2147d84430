"""The paged attention kernel, for decode and prefill, GQA and MLA, and every KV dtype. attention.py launches it.

Each program takes a tile of tokens x the query heads that share a KV head, so it reads that head once.
"""

import math

import triton
import triton.language as tl

from disagg.kernels.gpu.dense_attention import softmax_step
from disagg.kernels.gpu.device import (
    run_beside_previous_kernel,
    wait_for_previous_kernel,
)
from disagg.kernels.gpu.packed import fma_pairs

# Converts four fp8 values to bfloat16 with bit operations, several times faster than cvt. prmt sign-extends bytes.
_FP8_TO_BF16 = tl.constexpr("""{
    .reg .b32 low, high;
    prmt.b32 low, $2, 0, 0x9180; shl.b32 low, low, 4;
    prmt.b32 high, $2, 0, 0xB3A2; shl.b32 high, high, 4;
    and.b32 $0, low, 0x87F087F0; and.b32 $1, high, 0x87F087F0;
}""")
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.constexpr_function
def fp8_weight_gain(dtype: tl.dtype) -> float:
    """A factor on (softmax weight * fp8 V scale) that keeps it from underflowing float16. The caller divides it out.

    A scale is the vector's absmax / 448, so the result cannot overflow.
    """
    return 256.0 if dtype.is_fp16() else 1.0


@triton.jit(do_not_specialize=["num_tiles", "num_slots"])
def paged_attention_kernel(
    q: tl.tensor, out: tl.tensor, partial: tl.tensor, cache: tl.tensor, scales: tl.tensor, rotated: tl.tensor,
    sinks: tl.tensor, splits: tl.tensor, block_tables: tl.tensor, num_tiles: tl.tensor, q_stride: tl.tensor,
    num_slots: tl.tensor, log2_scale: tl.tensor, WINDOW: tl.constexpr, DECODE: tl.constexpr,
    BESIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, TILE_HEADS: tl.constexpr,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PADDED_VALUE_DIM: tl.constexpr, PADDED_ROPE_DIM: tl.constexpr,
    LATENT: tl.constexpr, BLOCK_SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, TOKENS: tl.constexpr,
    FIRST_KEY: tl.constexpr, lookahead: tl.tensor, members: tl.tensor, num_prefix_splits: tl.tensor,
) -> None:  # fmt: skip
    """A decode program handles one tile. Any other loops over tiles, as a persistent kernel."""
    if BESIDE:
        if run_beside_previous_kernel():
            return
    else:
        wait_for_previous_kernel()
    TILES_PER_SPLIT: tl.constexpr = KV_HEADS * ((HEADS // KV_HEADS + TILE_HEADS - 1) // TILE_HEADS)
    if num_prefix_splits is not None:
        num_tiles = tl.load(num_prefix_splits) * TILES_PER_SPLIT
    num_programs = tl.num_programs(0) - 1 if BESIDE else tl.num_programs(0)
    num_steps = 1 if DECODE else tl.cdiv(num_tiles - tl.program_id(0), num_programs)
    for step in tl.range(num_steps, disable_licm=True):  # hoisting would use registers that decodes need
        tile = step * num_programs + tl.program_id(0)
        split_index = tile // TILES_PER_SPLIT
        split = splits + split_index * 6
        if tl.load(split + 1) > 0:  # length 0 is padding
            _attend_tile(
                q, out, partial, cache, scales, rotated, sinks, split, split_index, tile % TILES_PER_SPLIT,
                block_tables, q_stride, num_slots, log2_scale, WINDOW, DECODE, HEADS, KV_HEADS, TILE_HEADS, DIM,
                VALUE_DIM, PADDED_VALUE_DIM, PADDED_ROPE_DIM, LATENT, BLOCK_SIZE, ROWS, KEYS, TOKENS, FIRST_KEY,
                lookahead, members,
            )  # fmt: skip


@triton.jit
def _attend_tile(
    q: tl.tensor, out: tl.tensor, partial: tl.tensor, cache: tl.tensor, scales: tl.tensor, rotated: tl.tensor,
    sinks: tl.tensor, split: tl.tensor, split_index: tl.tensor, head_tile: tl.tensor, block_tables: tl.tensor,
    q_stride: tl.tensor, num_slots: tl.tensor, log2_scale: tl.tensor, WINDOW: tl.constexpr, DECODE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, TILE_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr, PADDED_ROPE_DIM: tl.constexpr, LATENT: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, TOKENS: tl.constexpr, FIRST_KEY: tl.constexpr, lookahead: tl.tensor,
    members: tl.tensor,
) -> None:  # fmt: skip
    IS_PREFIX: tl.constexpr = members is not None and not DECODE
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    TILES_PER_GROUP: tl.constexpr = (GROUP_SIZE + TILE_HEADS - 1) // TILE_HEADS
    first_row = tl.load(split)
    length = tl.load(split + 1)
    first_position = tl.load(split + 2)
    block_table = block_tables + tl.load(split + 3)

    # Each of the tile's rows is one query head of one token.
    kv_head = head_tile // TILES_PER_GROUP
    token = tl.arange(0, ROWS) // TILE_HEADS
    head_in_group = head_tile % TILES_PER_GROUP * TILE_HEADS + tl.arange(0, ROWS) % TILE_HEADS
    row = (first_row + token).to(tl.int64)
    head = kv_head * GROUP_SIZE + head_in_group
    row_mask = (token < length) & (head_in_group < GROUP_SIZE)
    if members is not None:
        row = tl.load(members + 2 * row, row_mask, 0).to(tl.int64)
    column = tl.arange(0, PADDED_VALUE_DIM)[None, :]
    rope_column = VALUE_DIM + tl.arange(0, PADDED_ROPE_DIM)[None, :]  # MLA's RoPE part follows the value
    query_ptrs = (q + row * q_stride + head * DIM)[:, None]
    query = tl.load(query_ptrs + column, row_mask[:, None] & (column < VALUE_DIM), 0.0)
    if LATENT:
        query_rope = tl.load(query_ptrs + rope_column, row_mask[:, None] & (rope_column < DIM), 0.0)

    context_len = first_position if IS_PREFIX else first_position + length
    if lookahead is not None:  # an image's tokens also attend to its later tokens
        last_visible = tl.where(row_mask, first_position + token + tl.load(lookahead + row, row_mask, 0), 0)
        context_len = tl.max(last_visible) + 1
    begin = tl.maximum(first_position - WINDOW + 1, FIRST_KEY) if WINDOW else FIRST_KEY
    end = context_len
    part = 0
    if partial is not None:
        part = tl.load(split + 4)
        num_parts = tl.load(split + 5)
        keys_per_part = tl.cdiv(tl.cdiv(context_len - begin, num_parts), KEYS) * KEYS
        begin += part * keys_per_part
        end = tl.minimum(begin + keys_per_part, context_len)
    key_base = kv_head.to(tl.int64) * num_slots
    value_base = key_base if LATENT else (kv_head + KV_HEADS).to(tl.int64) * num_slots

    max_score = tl.full([ROWS], -1e30, tl.float32)
    weight_sum = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, PADDED_VALUE_DIM], tl.float32)
    if sinks is not None:  # only the first split includes the sink
        has_sink = row_mask & (part == 0)
        max_score = tl.where(has_sink, tl.load(sinks + head, row_mask, 0.0) * _LOG2_E, max_score)
        weight_sum = has_sink.to(tl.float32)
    # Apply the fp8 scales to whichever is smaller: the scores, or the K and V tiles.
    SCALES_SCORES: tl.constexpr = scales is not None and ROWS < PADDED_VALUE_DIM
    DTYPE: tl.constexpr = query.dtype
    STRIDE: tl.constexpr = DIM if rotated is None else VALUE_DIM
    ROPE_DIM: tl.constexpr = DIM - VALUE_DIM
    # Prefill loops over the keys in two ranges. All rows can see the first range, so it needs no causal mask.
    TWO_PASSES: tl.constexpr = not DECODE and not WINDOW
    for MASKED in tl.static_range(0 if TWO_PASSES else 1, 2):
        stop = end if MASKED else tl.maximum(begin, tl.minimum(first_position, end) // KEYS * KEYS)
        for first_key in range(begin, stop, KEYS):
            position = first_key + tl.arange(0, KEYS)
            # Clamping to the last key is cheaper than masking every load.
            read = (tl.minimum(position, end - 1) if MASKED else position).to(tl.uint32)
            slot = tl.load(block_table + read // BLOCK_SIZE) * BLOCK_SIZE + (read % BLOCK_SIZE).to(tl.int32)
            keys = _load_vectors(
                cache, scales, key_base, slot, 0, VALUE_DIM, PADDED_VALUE_DIM, STRIDE, DTYPE, SCALES_SCORES
            )
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if LATENT:
                values = keys
            else:
                values = _load_vectors(
                    cache, scales, value_base, slot, 0, VALUE_DIM, PADDED_VALUE_DIM, STRIDE, DTYPE, SCALES_SCORES
                )
            if SCALES_SCORES:
                scores *= _load_scales(scales + key_base, slot, DTYPE)[None, :]
            if LATENT:
                if rotated is None:
                    ends = _load_vectors(cache, None, key_base, slot, VALUE_DIM, DIM, PADDED_ROPE_DIM, DIM, DTYPE)
                else:
                    ends = _load_vectors(rotated, None, key_base, slot, 0, ROPE_DIM, PADDED_ROPE_DIM, ROPE_DIM, DTYPE)
                scores = tl.dot(query_rope, tl.trans(ends), scores, input_precision="ieee")
            if MASKED and IS_PREFIX:
                scores = tl.where(position[None, :] < end, scores, float("-inf"))
            elif MASKED:
                is_visible = position[None, :] <= (first_position + token)[:, None]
                if lookahead is not None:
                    is_visible |= position[None, :] <= last_visible[:, None]
                if WINDOW:
                    is_visible &= position[None, :] > (first_position + token - WINDOW)[:, None]
                scores = tl.where(is_visible, scores, float("-inf"))

            weights, max_score, weight_sum, acc = softmax_step(scores, log2_scale, max_score, weight_sum, acc)
            if SCALES_SCORES:
                weights *= _load_scales(scales + value_base, slot, DTYPE)[None, :] * fp8_weight_gain(DTYPE)
            acc = tl.dot(weights.to(DTYPE), values, acc, input_precision="ieee")
        begin = stop
    if SCALES_SCORES:
        acc *= 1 / fp8_weight_gain(DTYPE)

    out_mask = row_mask[:, None] & (column < VALUE_DIM)
    out_ptrs = (out + (row * HEADS + head) * VALUE_DIM)[:, None] + column
    if members is not None:
        vector = (tl.load(members + 1 + 2 * (first_row + token), row_mask, 0) + part).to(tl.int64) * HEADS + head
        _store_partial(partial, vector, acc, max_score, weight_sum, row_mask, VALUE_DIM, PADDED_VALUE_DIM)
    elif partial is None:  # noqa: SIM114 (this is known at compile time, and the next only when it runs)
        tl.store(out_ptrs, acc / weight_sum[:, None], out_mask)
    elif num_parts == 1:
        tl.store(out_ptrs, acc / weight_sum[:, None], out_mask)
    else:
        vector = (split_index.to(tl.int64) * TOKENS + token) * HEADS + head
        _store_partial(partial, vector, acc, max_score, weight_sum, row_mask, VALUE_DIM, PADDED_VALUE_DIM)


@triton.jit
def _store_partial(
    partial: tl.tensor, vector: tl.tensor, acc: tl.tensor, max_score: tl.tensor, weight_sum: tl.tensor,
    row_mask: tl.tensor, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, PADDED_DIM)[None, :]
    pointers = partial + vector * (DIM + 4)
    tl.store(pointers[:, None] + column, acc, row_mask[:, None] & (column < DIM))
    tl.store(pointers + DIM, max_score, row_mask)
    tl.store(pointers + DIM + 1, weight_sum, row_mask)


@triton.jit
def _load_vectors(
    cache: tl.tensor, scales: tl.tensor, base: tl.tensor, slot: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr,
    COLUMNS: tl.constexpr, DIM: tl.constexpr, DTYPE: tl.constexpr, UNSCALED: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Loads columns FIRST to END of one head's slots [n], as [n, COLUMNS]. UNSCALED leaves fp8 scales to the caller."""
    column = FIRST + tl.arange(0, COLUMNS)[None, :]
    pointers = (cache + base * DIM + slot.to(tl.int64) * DIM)[:, None] + column
    tile = tl.load(pointers) if FIRST + COLUMNS == END else tl.load(pointers, column < END, 0.0)
    if scales is not None and DTYPE.is_bf16():
        bits = tile.to(tl.int8, bitcast=True)
        tile = tl.inline_asm_elementwise(_FP8_TO_BF16, "=r,=r,r", [bits], tl.bfloat16, True, 4)
        if not UNSCALED:
            tile = fma_pairs(tile, _load_scales(scales + base, slot, DTYPE).to(DTYPE)[:, None], tl.zeros([], DTYPE))
    elif scales is not None and not UNSCALED:
        tile = tile.to(tl.float32) * _load_scales(scales + base, slot, DTYPE)[:, None]
    return tile.to(DTYPE)


@triton.jit
def _load_scales(scales: tl.tensor, slot: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """For bfloat16, includes a factor of 2 ** 120: `_FP8_TO_BF16` does not correct the exponent bias."""
    return tl.load(scales + slot) * (2.0**120 if DTYPE.is_bf16() else 1.0)
