"""Attention on the GPU. One paged Triton kernel takes all but long prompt chunks (see dense_attention.py).

It serves decode and prefill, grouped and latent heads, and every cache dtype. A program takes a tile of tokens times
the query heads that share one KV head, so it reads that head once. In decode, a long sequence's keys are split among
several programs (see runner/batch.py), and a second kernel merges their results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu.dense_attention import dense_attention, softmax_step
from disagg.kernels.gpu.device import (
    LARGE_SHARED_MEMORY,
    PDL,
    Tiling,
    run_beside_previous_kernel,
    wait_for_previous_kernel,
)
from disagg.kernels.interface import AttentionMetadata, QueryShape
from disagg.kernels.specs import QKV, AttentionOptions
from kv_transfer.tensor import KVTensor

TARGET_PROGRAMS = 768  # a few for each SM of a large GPU, so that uneven ones even out
MERGED_AT_ONCE = 32
_LOG2_E = tl.constexpr(math.log2(math.e))


def attention(
    qkv: QKV, cache: KVTensor, metadata: AttentionMetadata, options: AttentionOptions, sinks: Tensor | None = None
) -> Tensor:
    q = qkv[0]
    dense_prefills = metadata.dense_prefills if len(cache.values) == 2 else []  # latents take expanded_attention
    if dense_prefills and len(metadata.spans) == 1:
        return dense_attention(qkv, cache, metadata, dense_prefills[0], options.scale)  # saves a copy
    out = q.new_empty(*q.shape[:2], options.value_dim)
    if len(metadata.prefill_tiles):
        _paged_attention(q, out, cache, metadata, options, sinks, decode=False)
    if len(metadata.decode_splits):
        _paged_attention(q, out, cache, metadata, options, sinks, decode=True)
    for span in dense_prefills:
        out[span.rows] = dense_attention(qkv, cache, metadata, span, options.scale)
    return out


def _tiling(shape: QueryShape, cache: KVTensor, decode: bool, beside_prompts: bool = False) -> Tiling:
    """A row is one query head of one token. The wider a head, the fewer rows and keys fit on the chip."""
    is_latent = len(cache.values) == 1
    stages = 5 if LARGE_SHARED_MEMORY else 3  # reading the block table takes some of them
    if shape.dtype == torch.float32:
        return Tiling(rows=16, keys=16, warps=4, stages=1)
    if shape.dim > 128 or is_latent:
        keys = 32 if is_latent or shape.dim <= 256 else 16  # a latent is both key and value
        tiling = Tiling(rows=16 if decode else 32, keys=keys, warps=4 if decode else 8, stages=2)
    elif beside_prompts:  # a program of each kind then fits in one SM's shared memory
        tiling = Tiling(rows=16, keys=64, warps=4, stages=stages)
    elif decode:  # with more stages, it could not start while the kernel before it is ending
        tiling = Tiling(rows=16, keys=128 if cache.scales is None else 64, warps=4, stages=3)
    else:
        tiling = Tiling(rows=128, keys=64, warps=8, stages=stages)
    if cache.values.dtype == torch.float32:  # each key takes twice the shared memory
        return tiling._replace(keys=max(16, tiling.keys // 2))
    return tiling


def tile_tokens(shape: QueryShape, cache: KVTensor) -> int:
    group_size = shape.heads // cache.values.shape[1]
    return max(1, _tiling(shape, cache, decode=False).rows // group_size)


def target_splits(shape: QueryShape, cache: KVTensor) -> int:
    num_kv_heads = cache.values.shape[1]
    tiles_per_group = cdiv(shape.heads // num_kv_heads, _tiling(shape, cache, decode=True).rows)
    return max(1, int(TARGET_PROGRAMS // (num_kv_heads * tiles_per_group)))


def _paged_attention(
    q: Tensor,
    out: Tensor,
    cache: KVTensor,
    metadata: AttentionMetadata,
    options: AttentionOptions,
    sinks: Tensor | None,
    decode: bool,
) -> None:
    spans = metadata.decode_splits if decode else metadata.prefill_tiles
    _, num_heads, dim = q.shape
    value_dim = out.shape[2]
    parts, num_kv_heads, num_slots, _ = cache.values.shape
    # Decodes are bound by memory, and prompts by arithmetic, so the two run side by side.
    beside_prompts = decode and bool(len(metadata.prefill_tiles))
    tiling = _tiling(QueryShape(num_heads, dim, q.dtype), cache, decode, beside_prompts)
    group_size = num_heads // num_kv_heads
    tile_heads = min(group_size, tiling.rows)
    num_tiles = len(spans) * num_kv_heads * cdiv(group_size, tile_heads)
    padded_value_dim = max(16, next_power_of_2(value_dim))
    padded_rope_dim = max(16, next_power_of_2(dim - value_dim))
    partial = None
    if decode:
        # Each split leaves its unnormalized output, its highest score and its sum of weights, padded to 16 bytes.
        partial = q.new_empty(len(spans), num_heads, value_dim + 4, dtype=torch.float32)
    _paged_attention_kernel[(num_tiles + beside_prompts,)](
        q, out, partial, cache.values, cache.scales, sinks, spans, metadata.block_tables,
        q.stride(0), num_slots, options.scale * math.log2(math.e), options.window, spans.shape[1], beside_prompts,
        num_heads, num_kv_heads, tile_heads, dim, value_dim, padded_value_dim, padded_rope_dim, parts == 1,
        metadata.block_size, tiling.rows, tiling.keys, num_warps=tiling.warps, num_stages=tiling.stages, **PDL,
    )  # fmt: skip
    if decode and len(metadata.decode_merges):
        _merge_splits_kernel[(len(metadata.decode_merges), num_heads)](
            partial, out, metadata.decode_merges, num_heads, value_dim, padded_value_dim, MERGED_AT_ONCE, **PDL
        )


@triton.constexpr_function
def fp8_weight_gain(dtype: tl.dtype) -> float:
    """A softmax weight times an fp8 value's scale would underflow float16, so it is held this many times larger.

    A scale is the vector's largest number over 448, so the product cannot overflow.
    """
    return 256.0 if dtype.is_fp16() else 1.0


@triton.jit(do_not_specialize=["num_slots"])
def _paged_attention_kernel(
    q: tl.tensor, out: tl.tensor, partial: tl.tensor, cache: tl.tensor, scales: tl.tensor, sinks: tl.tensor,
    spans: tl.tensor, block_tables: tl.tensor, q_stride: tl.tensor, num_slots: tl.tensor, log2_scale: tl.tensor,
    WINDOW: tl.constexpr, SPAN_INTS: tl.constexpr, BESIDE_PROMPTS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, TILE_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr, PADDED_ROPE_DIM: tl.constexpr, LATENT: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    if BESIDE_PROMPTS:
        if run_beside_previous_kernel():
            return
    else:
        wait_for_previous_kernel()
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    TILES_PER_GROUP: tl.constexpr = (GROUP_SIZE + TILE_HEADS - 1) // TILE_HEADS
    span_index = tl.program_id(0) // (KV_HEADS * TILES_PER_GROUP)
    span = spans + span_index * SPAN_INTS
    first_row = tl.load(span)
    length = tl.load(span + 1)
    first_position = tl.load(span + 2)
    block_table = block_tables + tl.load(span + 3)
    if length == 0:
        return

    # Each of the tile's rows is one query head of one token.
    head_tile = tl.program_id(0) % (KV_HEADS * TILES_PER_GROUP)
    kv_head = head_tile // TILES_PER_GROUP
    token = tl.arange(0, ROWS) // TILE_HEADS
    head_in_group = head_tile % TILES_PER_GROUP * TILE_HEADS + tl.arange(0, ROWS) % TILE_HEADS
    row = (first_row + token).to(tl.int64)
    head = kv_head * GROUP_SIZE + head_in_group
    row_mask = (token < length) & (head_in_group < GROUP_SIZE)
    column = tl.arange(0, PADDED_VALUE_DIM)[None, :]
    rope_column = VALUE_DIM + tl.arange(0, PADDED_ROPE_DIM)[None, :]  # a latent's key goes on past its value
    query_ptrs = (q + row * q_stride + head * DIM)[:, None]
    query = tl.load(query_ptrs + column, row_mask[:, None] & (column < VALUE_DIM), 0.0)
    if LATENT:
        query_rope = tl.load(query_ptrs + rope_column, row_mask[:, None] & (rope_column < DIM), 0.0)

    context_len = first_position + length
    begin = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW else 0
    end = context_len
    part = 0
    if partial is not None:
        part = tl.load(span + 4)
        num_parts = tl.load(span + 5)
        keys_per_part = tl.cdiv(tl.cdiv(context_len - begin, num_parts), KEYS) * KEYS
        begin += part * keys_per_part
        end = tl.minimum(begin + keys_per_part, context_len)
    key_base = kv_head.to(tl.int64) * num_slots
    value_base = (kv_head + KV_HEADS).to(tl.int64) * num_slots

    max_score = tl.full([ROWS], -1e30, tl.float32)
    weight_sum = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, PADDED_VALUE_DIM], tl.float32)
    if sinks is not None:  # the first part counts the sink
        has_sink = row_mask & (part == 0)
        max_score = tl.where(has_sink, tl.load(sinks + head, row_mask, 0.0) * _LOG2_E, max_score)
        weight_sum = has_sink.to(tl.float32)
    # A prompt's keys take two passes. The first has those that all of the tile's rows see, and so needs no mask.
    TWO_PASSES: tl.constexpr = partial is None and not WINDOW
    for MASKED in tl.static_range(0 if TWO_PASSES else 1, 2):
        stop = end if MASKED else first_position // KEYS * KEYS
        for first_key in range(begin, stop, KEYS):
            position = first_key + tl.arange(0, KEYS)
            key_mask = position < end if MASKED else tl.full([KEYS], True, tl.int1)
            slot = tl.load(block_table + position // BLOCK_SIZE, key_mask, 0) * BLOCK_SIZE + position % BLOCK_SIZE
            mask = key_mask[:, None] & (column < VALUE_DIM)
            key_ptrs = (cache + (key_base + slot) * DIM)[:, None]
            keys = tl.load(key_ptrs + column, mask, 0.0).to(query.dtype)
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if LATENT:
                keys_rope = tl.load(key_ptrs + rope_column, key_mask[:, None] & (rope_column < DIM), 0.0)
                scores = tl.dot(query_rope, tl.trans(keys_rope.to(query.dtype)), scores, input_precision="ieee")
                values = keys
            else:
                values = tl.load((cache + (value_base + slot) * DIM)[:, None] + column, mask, 0.0).to(query.dtype)
            if scales is not None:
                scores *= tl.load(scales + key_base + slot, key_mask, 0.0)[None, :]
            if MASKED:
                is_visible = position[None, :] <= (first_position + token)[:, None]
                if WINDOW:
                    is_visible &= position[None, :] > (first_position + token - WINDOW)[:, None]
                scores = tl.where(is_visible, scores, float("-inf"))

            weights, max_score, weight_sum, acc = softmax_step(scores, log2_scale, max_score, weight_sum, acc)
            if scales is not None:
                value_scales = tl.load(scales + (key_base if LATENT else value_base) + slot, key_mask, 0.0)
                weights *= value_scales[None, :] * fp8_weight_gain(query.dtype)
            acc = tl.dot(weights.to(query.dtype), values, acc, input_precision="ieee")
        begin = stop
    if scales is not None:
        acc *= 1 / fp8_weight_gain(query.dtype)

    out_mask = row_mask[:, None] & (column < VALUE_DIM)
    out_ptrs = (out + (row * HEADS + head) * VALUE_DIM)[:, None] + column
    if partial is None:  # noqa: SIM114 (this is known at compile time, and the next only when it runs)
        tl.store(out_ptrs, acc / weight_sum[:, None], out_mask)
    elif num_parts == 1:
        tl.store(out_ptrs, acc / weight_sum[:, None], out_mask)
    else:
        split_ptrs = partial + (span_index.to(tl.int64) * HEADS + head) * (VALUE_DIM + 4)
        tl.store(split_ptrs[:, None] + column, acc, out_mask)
        tl.store(split_ptrs + VALUE_DIM, max_score, row_mask)
        tl.store(split_ptrs + VALUE_DIM + 1, weight_sum, row_mask)


@triton.jit
def _merge_splits_kernel(
    partial: tl.tensor, out: tl.tensor, merges: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """A program merges one head of one token."""
    wait_for_previous_kernel()
    merge = merges + tl.program_id(0) * 3
    num_parts = tl.load(merge + 2)
    if num_parts == 0:
        return
    first_split = tl.load(merge + 1).to(tl.int64)
    merge_splits(partial, out, tl.load(merge), tl.program_id(1), first_split, num_parts, HEADS, DIM, PADDED_DIM, PARTS)


@triton.jit
def merge_splits(
    partial: tl.tensor, out: tl.tensor, row: tl.tensor, head: tl.tensor, first_split: tl.tensor, num_parts: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, PADDED_DIM)
    max_score = tl.full([], -1e30, tl.float32)
    weight_sum = tl.zeros([], tl.float32)
    acc = tl.zeros([PADDED_DIM], tl.float32)
    for first_part in range(0, num_parts, PARTS):
        part = first_part + tl.arange(0, PARTS)
        part_mask = part < num_parts
        ptrs = partial + ((first_split + part) * HEADS + head) * (DIM + 4)
        outputs = tl.load(ptrs[:, None] + column[None, :], part_mask[:, None] & (column < DIM)[None, :], 0.0)
        scores = tl.load(ptrs + DIM, part_mask, -1e30)
        new_max = tl.maximum(max_score, tl.max(scores))
        rescale = tl.exp2(max_score - new_max)
        weights = tl.exp2(scores - new_max)
        max_score = new_max
        weight_sum = weight_sum * rescale + tl.sum(weights * tl.load(ptrs + DIM + 1, part_mask, 0.0))
        acc = acc * rescale + tl.sum(outputs * weights[:, None], 0)
    tl.store(out + (row * HEADS + head) * DIM + column, acc / weight_sum, column < DIM)
