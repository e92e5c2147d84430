"""Paged attention. One kernel serves decode and prefill, grouped and latent heads, and every cache dtype.

A program takes a tile of tokens times the query heads that share one KV head, so it reads that head once. For
single tokens, several programs split the sequence and a second kernel merges them.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu.dense_attention import attend_dense
from disagg.kernels.gpu.device import EARLY_LAUNCH, ROOMY, take_turn
from disagg.kernels.interface import Queries, QueryShape
from kv_transfer.cache import KVTensor

PROGRAMS = 512  # about as many as a large GPU runs at once
MOST_SPLITS = 32


class Tiling(NamedTuple):
    rows: int  # tokens times heads
    keys: int
    warps: int
    stages: int


def _tiling(shape: QueryShape, cache: KVTensor, single: bool) -> Tiling:
    """The wider a head, the fewer rows and keys fit in registers and shared memory."""
    if shape.dtype == torch.float32:
        return Tiling(16, 16, 4, 1)
    if shape.dim > 128 or len(cache.values) == 1:  # a latent
        return Tiling(16 if single else 32, 32, 4 if single else 8, 2)
    if single:
        return Tiling(16, 128 if cache.scales is None else 64, 4, 3)
    return Tiling(128, 64, 8, 5 if ROOMY else 3)


def tile_tokens(shape: QueryShape, cache: KVTensor) -> int:
    group = shape.heads // cache.values.shape[1]
    return max(1, _tiling(shape, cache, single=False).rows // group)


def attend(
    q: Tensor, k: Tensor, v: Tensor | None, cache: KVTensor, queries: Queries, scale: float, value_dim: int
) -> Tensor:
    if v is not None and queries.dense and len(queries.spans) == 1:
        return attend_dense(q, k, v, queries.dense[0], scale)
    out = q.new_empty(*q.shape[:2], value_dim)
    for spans, single in ((queries.singles, True), (queries.tiles, False)):
        if len(spans):
            _attend_paged(q, out, cache, queries, spans, single, scale)
    for span in queries.dense:
        assert v is not None
        out[span.row : span.row + span.length] = attend_dense(q, k, v, span, scale)
    return out


def _attend_paged(
    q: Tensor, out: Tensor, cache: KVTensor, queries: Queries, spans: Tensor, single: bool, scale: float
) -> None:
    (_, heads, dim), value_dim, (parts, kv_heads, slots, _) = q.shape, out.shape[2], cache.values.shape
    group = heads // kv_heads
    tiling = _tiling(QueryShape(heads, dim, q.dtype), cache, single)
    together = min(group, tiling.rows)
    strips = kv_heads * cdiv(group, together)
    splits = max(1, min(MOST_SPLITS, PROGRAMS // (len(spans) * strips))) if single else 1
    padded = max(16, next_power_of_2(value_dim))
    partial = q.new_empty(len(spans), heads, splits, value_dim + 4, dtype=torch.float32) if splits > 1 else None
    _attend[(len(spans) * strips, splits)](
        q, out, partial, cache.values, cache.scales, spans, queries.table,
        q.stride(0), slots, scale * math.log2(math.e),
        heads, kv_heads, together, dim, value_dim, padded, max(16, next_power_of_2(dim - value_dim)), parts == 1,
        queries.block_size, tiling.rows, tiling.keys, num_warps=tiling.warps, num_stages=tiling.stages,
        **EARLY_LAUNCH,
    )  # fmt: skip
    if partial is not None:
        _merge[(len(spans) * heads,)](partial, out, splits, value_dim, padded, MOST_SPLITS, **EARLY_LAUNCH)


@triton.jit(do_not_specialize=["cache_slots"])
def _attend(
    q: tl.tensor, out: tl.tensor, partial: tl.tensor, cache: tl.tensor, scales: tl.tensor, spans: tl.tensor,
    table: tl.tensor, q_stride: tl.tensor, cache_slots: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, TOGETHER: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, PADDED_REST: tl.constexpr, LATENT: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    take_turn()
    GROUP: tl.constexpr = HEADS // KV_HEADS
    PIECES: tl.constexpr = (GROUP + TOGETHER - 1) // TOGETHER
    span, strip = spans + tl.program_id(0) // (KV_HEADS * PIECES) * 4, tl.program_id(0) % (KV_HEADS * PIECES)
    first_row, length, start, blocks = tl.load(span), tl.load(span + 1), tl.load(span + 2), table + tl.load(span + 3)
    if length == 0:  # padding
        return
    token, member = tl.arange(0, ROWS) // TOGETHER, strip % PIECES * TOGETHER + tl.arange(0, ROWS) % TOGETHER
    row, head = (first_row + token).to(tl.int64), strip // PIECES * GROUP + member
    real = (token < length) & (member < GROUP)
    column, rest = tl.arange(0, PADDED_DIM)[None, :], VALUE_DIM + tl.arange(0, PADDED_REST)[None, :]
    query_at = (q + row * q_stride + head * DIM)[:, None]
    query = tl.load(query_at + column, real[:, None] & (column < VALUE_DIM), 0.0)
    if LATENT:
        query_rest = tl.load(query_at + rest, real[:, None] & (rest < DIM), 0.0)

    share = tl.cdiv(tl.cdiv(start + length, tl.num_programs(1)), KEYS) * KEYS
    begin = tl.program_id(1) * share
    end = tl.minimum(begin + share, start + length)
    key_rows = (strip // PIECES).to(tl.int64) * cache_slots
    value_rows = (strip // PIECES + KV_HEADS).to(tl.int64) * cache_slots
    top, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for at in range(begin, end, KEYS):
        position = at + tl.arange(0, KEYS)
        there = position < end
        slot = tl.load(blocks + position // BLOCK_SIZE, there, 0) * BLOCK_SIZE + position % BLOCK_SIZE
        inside = there[:, None] & (column < VALUE_DIM)
        key_at = (cache + (key_rows + slot) * DIM)[:, None]
        keys = tl.load(key_at + column, inside, 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if LATENT:
            keys_rest = tl.load(key_at + rest, there[:, None] & (rest < DIM), 0.0).to(query.dtype)
            scores = tl.dot(query_rest, tl.trans(keys_rest), scores, input_precision="ieee")
            values = keys
        else:
            values = tl.load((cache + (value_rows + slot) * DIM)[:, None] + column, inside, 0.0).to(query.dtype)
        if scales is not None:
            scores *= tl.load(scales + key_rows + slot, there, 0.0)[None, :]
        scores = tl.where(position[None, :] <= (start + token)[:, None], scores * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        if scales is not None:
            weights *= tl.load(scales + (key_rows if LATENT else value_rows) + slot, there, 0.0)[None, :]
        mixed = tl.dot(weights.to(query.dtype), values, mixed * fade[:, None], input_precision="ieee")

    wanted = real[:, None] & (column < VALUE_DIM)
    if partial is None:
        tl.store((out + (row * HEADS + head) * VALUE_DIM)[:, None] + column, mixed / total[:, None], wanted)
    else:
        mine = partial + ((row * HEADS + head) * tl.num_programs(1) + tl.program_id(1)) * (VALUE_DIM + 4)
        tl.store(mine[:, None] + column, mixed, wanted)
        tl.store(mine + VALUE_DIM, top, real)
        tl.store(mine + VALUE_DIM + 1, total, real)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partial: tl.tensor, out: tl.tensor, splits: tl.tensor,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PADDED_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    take_turn()
    head, split, column = tl.program_id(0), tl.arange(0, PADDED_SPLITS), tl.arange(0, PADDED_DIM)
    at = partial + (head * splits + split) * (DIM + 4)
    mixed = tl.load(at[:, None] + column[None, :], (split < splits)[:, None] & (column < DIM)[None, :], 0.0)
    top, total = tl.load(at + DIM, split < splits, -1e30), tl.load(at + DIM + 1, split < splits, 0.0)
    weights = tl.exp2(top - tl.max(top))
    tl.store(out + head * DIM + column, tl.sum(mixed * weights[:, None], 0) / tl.sum(total * weights), column < DIM)
