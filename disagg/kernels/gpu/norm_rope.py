"""QK norm, RoPE and KV cache writes, both fused in one kernel and as separate kernels."""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu.device import PDL, wait_for_previous_kernel
from disagg.kernels.interface import QKNorms, Rope
from disagg.kernels.specs import QKV, PagedCache
from kv_transfer.tensor import KVTensor
from kv_transfer.triton_codec import store_vectors

MAX_TILE_HEADS = 4
MAX_ROTATED_HEADS = 16


def rope_and_cache(qkv: QKV, norms: QKNorms | None, rope: Rope | None, cache: KVTensor, slots: Tensor) -> None:
    q, k, v = qkv
    positions, cos_sin = rope or (None, None)
    num_tokens, num_heads, dim = q.shape
    parts, num_kv_heads, num_slots, _ = cache.values.shape
    half = 0 if cos_sin is None else cos_sin.shape[1] // 2
    first_rotated = dim - 2 * half if parts == 1 else 0
    q_norm, k_norm, eps = norms or (None, None, 0.0)
    _rope_and_cache_kernel[(num_tokens, 1 if k is None else 1 + parts)](
        q, k, v, q_norm, k_norm, eps, positions, cos_sin, slots, cache.values, cache.scales, cache.rotated,
        q.stride(0), 0 if k is None else k.stride(0), num_slots,
        num_heads, next_power_of_2(num_heads), num_kv_heads, next_power_of_2(num_kv_heads),
        dim, next_power_of_2(dim), cache.rotated_dim, first_rotated, half, next_power_of_2(half or 1), **PDL,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_slots"])
def _rope_and_cache_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, eps: tl.tensor,
    positions: tl.tensor, cos_sin: tl.tensor, slots: tl.tensor, cache: tl.tensor, scales: tl.tensor,
    rotated: tl.tensor, q_stride: tl.tensor, kv_stride: tl.tensor, num_slots: tl.tensor,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PADDED_KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, ROTATED: tl.constexpr, FIRST: tl.constexpr, HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one token's q, k or v."""
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    which = tl.program_id(1)
    angles = None if cos_sin is None else cos_sin + tl.load(positions + token) * 2 * HALF
    cache_head = (which - 1) * KV_HEADS + tl.arange(0, PADDED_KV_HEADS)  # V's heads follow K's
    cache_rows = cache_head.to(tl.int64) * num_slots + tl.load(slots + token)
    if which == 0:
        queries = q + token * q_stride
        _transform(queries, q_norm, eps, angles, HEADS, PADDED_HEADS, DIM, PADDED_DIM, FIRST, HALF, PADDED_HALF)
    elif which == 1:
        if k is not None:
            keys = k + token * kv_stride
            _transform(keys, k_norm, eps, angles, KV_HEADS, PADDED_KV_HEADS, DIM, PADDED_DIM, FIRST, HALF, PADDED_HALF)
            tl.debug_barrier()  # other threads wrote parts of what is read next
            _write_cache(keys, cache, scales, rotated, cache_rows, KV_HEADS, PADDED_KV_HEADS, DIM, PADDED_DIM, ROTATED)
    elif v is not None:
        values = v + token * kv_stride
        _write_cache(values, cache, scales, rotated, cache_rows, KV_HEADS, PADDED_KV_HEADS, DIM, PADDED_DIM, ROTATED)


def rotate(heads: Tensor, rope: Rope, interleaved: bool, inverse: bool = False) -> None:
    num_tokens, num_heads, size = heads.shape
    tile_heads = min(MAX_ROTATED_HEADS, next_power_of_2(num_heads))
    _rotate_kernel[(num_tokens, cdiv(num_heads, tile_heads))](
        heads, *rope, heads.stride(0), heads.stride(1), num_heads, tile_heads, size // 2,
        next_power_of_2(size // 2), interleaved, inverse, **PDL,
    )  # fmt: skip


@triton.jit
def _rotate_kernel(
    heads: tl.tensor, positions: tl.tensor, cos_sin: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor,
    HEADS: tl.constexpr, TILE_HEADS: tl.constexpr, HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr, INVERSE: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    pair = tl.arange(0, PADDED_HALF)[None, :]
    angles = cos_sin + tl.load(positions + token) * 2 * HALF + pair
    cos = tl.load(angles, pair < HALF)
    sin = tl.load(angles + HALF, pair < HALF) * (-1 if INVERSE else 1)
    column = tl.arange(0, 2 * PADDED_HALF)[None, :] if INTERLEAVED else pair
    pointers = heads + token * token_stride + head * head_stride + column
    mask = (head < HEADS) & (column < (2 * HALF if INTERLEAVED else HALF))
    if INTERLEAVED:  # pairs are split in registers, as strided loads and stores are several times slower
        first, second = tl.split(tl.reshape(tl.load(pointers, mask).to(tl.float32), (TILE_HEADS, PADDED_HALF, 2)))
    else:
        first, second = tl.load(pointers, mask).to(tl.float32), tl.load(pointers + HALF, mask).to(tl.float32)
    first, second = first * cos - second * sin, second * cos + first * sin
    tl.debug_barrier()  # a small tile is replicated across threads, so all must read before any writes
    if INTERLEAVED:
        tl.store(pointers, tl.interleave(first, second), mask)
    else:
        tl.store(pointers, first, mask)
        tl.store(pointers + HALF, second, mask)


def norm_and_rotate(heads: Tensor, weight: Tensor | None, eps: float, rope: Rope, cache: PagedCache | None) -> None:
    num_tokens, num_heads, dim = heads.shape
    target = (cache.kv.values, cache.kv.scales, cache.kv.rotated, cache.slot_mapping) if cache else (None,) * 4
    tile_heads = min(MAX_TILE_HEADS, next_power_of_2(num_heads))
    _norm_and_rotate_kernel[(num_tokens, cdiv(num_heads, tile_heads))](
        heads, weight, eps, *rope, *target, heads.stride(0), num_heads, tile_heads, dim, next_power_of_2(dim),
        rope[1].shape[1] // 2, cache.kv.rotated_dim if cache else 0, **PDL,
    )  # fmt: skip


@triton.jit
def _norm_and_rotate_kernel(
    heads: tl.tensor, weight: tl.tensor, eps: tl.tensor, positions: tl.tensor, cos_sin: tl.tensor, cache: tl.tensor,
    scales: tl.tensor, rotated: tl.tensor, slots: tl.tensor, stride: tl.tensor, HEADS: tl.constexpr,
    TILE_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, HALF: tl.constexpr, ROTATED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    column = tl.arange(0, PADDED_DIM)[None, :]
    gain = 1.0 if weight is None else tl.load(weight + column, column < DIM, 0.0).to(tl.float32)
    wait_for_previous_kernel()
    mask = (head < HEADS)[:, None] & (column < DIM)
    pointers = heads + token * stride + head[:, None] * DIM + column
    values = tl.load(pointers, mask, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None] * gain
    values = rotate_ends(values, cos_sin + tl.load(positions + token) * 2 * HALF, DIM, HALF)
    if cache is None:
        tl.debug_barrier()  # a small tile is replicated across threads, so all must read before any writes
        tl.store(pointers, values, mask)
    else:
        slot = tl.zeros([TILE_HEADS], tl.int64) + tl.load(slots + token)
        store_vectors(values, cache, scales, rotated, slot, head < HEADS, DIM, ROTATED)


@triton.jit
def rotate_ends(vectors: tl.tensor, angles: tl.tensor, DIM: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Interleaved RoPE on the last 2 * HALF dimensions of [n, DIM padded], by one position's cosines and sines."""
    pair = (tl.arange(0, vectors.shape[1] // 2) - (DIM // 2 - HALF))[None, :]
    is_rotated = (pair >= 0) & (pair < HALF)
    cos = tl.load(angles + pair, is_rotated, 1.0)
    sin = tl.load(angles + HALF + pair, is_rotated, 0.0)
    even, odd = tl.split(tl.reshape(vectors, (vectors.shape[0], vectors.shape[1] // 2, 2)))
    return tl.interleave(even * cos - odd * sin, odd * cos + even * sin)


def store(x: Tensor, cache: PagedCache) -> None:
    kv = cache.kv
    parts, _, num_slots, _ = kv.values.shape
    _store_kernel[(len(x),)](
        x, kv.values, kv.scales, kv.rotated, cache.slot_mapping, x.stride(0), num_slots, parts, next_power_of_2(parts),
        kv.dim, next_power_of_2(kv.dim), kv.rotated_dim, **PDL,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_slots"])
def _store_kernel(
    x: tl.tensor, cache: tl.tensor, scales: tl.tensor, rotated: tl.tensor, slots: tl.tensor, stride: tl.tensor,
    num_slots: tl.tensor, PARTS: tl.constexpr, PADDED_PARTS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    cache_rows = tl.arange(0, PADDED_PARTS).to(tl.int64) * num_slots + tl.load(slots + token)
    _write_cache(x + token * stride, cache, scales, rotated, cache_rows, PARTS, PADDED_PARTS, DIM, PADDED_DIM, ROTATED)


@triton.jit
def _transform(
    heads: tl.tensor, norm: tl.tensor, eps: tl.tensor, angles: tl.tensor, HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, FIRST: tl.constexpr, HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:  # fmt: skip
    """In-place RMSNorm of each head, then RoPE on 2 * HALF dimensions from FIRST. With a norm, FIRST must be 0."""
    head = tl.arange(0, PADDED_HEADS)[:, None]
    column = tl.arange(0, PADDED_HALF)[None, :]
    mask = (head < HEADS) & (column < HALF)
    ptrs = heads + head * DIM + FIRST + column
    first = tl.load(ptrs, mask, 0.0).to(tl.float32)
    second = tl.load(ptrs + HALF, mask, 0.0).to(tl.float32)
    if norm is not None:
        squares = tl.sum(first * first + second * second, 1)
        if 2 * HALF < DIM:  # the rest of the head is only normalized
            rest_column = 2 * HALF + tl.arange(0, PADDED_DIM)[None, :]
            rest_mask = (head < HEADS) & (rest_column < DIM)
            rest = tl.load(heads + head * DIM + rest_column, rest_mask, 0.0).to(tl.float32)
            squares += tl.sum(rest * rest, 1)
        inverse_rms = tl.rsqrt(squares / DIM + eps)[:, None]
        first *= inverse_rms * tl.load(norm + column, column < HALF).to(tl.float32)
        second *= inverse_rms * tl.load(norm + HALF + column, column < HALF).to(tl.float32)
        if 2 * HALF < DIM:
            rest *= inverse_rms * tl.load(norm + rest_column, rest_column < DIM).to(tl.float32)
            tl.store(heads + head * DIM + rest_column, rest, rest_mask)
    if angles is not None:
        cos = tl.load(angles + column, column < HALF)
        sin = tl.load(angles + HALF + column, column < HALF)
        tl.store(ptrs, first * cos - second * sin, mask)
        tl.store(ptrs + HALF, second * cos + first * sin, mask)


@triton.jit
def _write_cache(
    heads: tl.tensor, cache: tl.tensor, scales: tl.tensor, rotated: tl.tensor, cache_rows: tl.tensor,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, ROTATED: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.arange(0, PADDED_HEADS)
    column = tl.arange(0, PADDED_DIM)[None, :]
    mask = (head < HEADS)[:, None] & (column < DIM)
    ptrs = heads + head[:, None] * DIM + column
    values = tl.load(ptrs, mask, 0.0).to(tl.float32)
    stored = store_vectors(values, cache, scales, rotated, cache_rows, head < HEADS, DIM, ROTATED)
    if scales is not None:
        tl.store(ptrs, stored, mask)  # write back the fp8-rounded values, so that dense attention matches the cache
