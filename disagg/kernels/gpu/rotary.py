"""Head norms, rotary embedding and the cache write, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from disagg.kernels.gpu.device import EARLY_LAUNCH, take_turn
from disagg.kernels.interface import HeadNorms, Rotary
from kv_transfer.cache import KVTensor


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor | None, rotary: Rotary, norms: HeadNorms | None, cache: KVTensor, slots: Tensor
) -> None:
    (tokens, heads, dim), kv_heads, half = q.shape, k.shape[1], rotary.cos_sin.shape[1] // 2
    _rotate_and_store[(tokens, 3 if v is not None else 2)](
        q, k, v, *(norms or (None, None, 0.0)), rotary.positions, rotary.cos_sin, slots, cache.values, cache.scales,
        q.stride(0), k.stride(0), cache.values.shape[2],
        heads, next_power_of_2(heads), kv_heads, next_power_of_2(kv_heads),
        dim, next_power_of_2(dim), half, next_power_of_2(half), **EARLY_LAUNCH,
    )  # fmt: skip


@triton.jit(do_not_specialize=["cache_slots"])
def _rotate_and_store(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, eps: tl.tensor,
    positions: tl.tensor, cos_sin: tl.tensor, slots: tl.tensor, cache: tl.tensor, scales: tl.tensor,
    q_stride: tl.tensor, kv_stride: tl.tensor, cache_slots: tl.tensor,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PADDED_KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
) -> None:  # fmt: skip
    take_turn()
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    angles = cos_sin + tl.load(positions + token) * 2 * HALF
    rows = ((part - 1) * KV_HEADS + tl.arange(0, PADDED_KV_HEADS)).to(tl.int64) * cache_slots + tl.load(slots + token)
    if part == 0:
        _rotate(q + token * q_stride, q_norm, eps, angles, HEADS, PADDED_HEADS, DIM, HALF, PADDED_HALF)
    elif part == 1:
        _rotate(k + token * kv_stride, k_norm, eps, angles, KV_HEADS, PADDED_KV_HEADS, DIM, HALF, PADDED_HALF)
        tl.debug_barrier()  # other threads wrote parts of what is read next
        _store(k + token * kv_stride, cache, scales, rows, KV_HEADS, PADDED_KV_HEADS, DIM, PADDED_DIM)
    elif v is not None:
        _store(v + token * kv_stride, cache, scales, rows, KV_HEADS, PADDED_KV_HEADS, DIM, PADDED_DIM)


@triton.jit
def _rotate(
    heads: tl.tensor, norm: tl.tensor, eps: tl.tensor, angles: tl.tensor,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
) -> None:  # fmt: skip
    head, column = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    inside = (head < HEADS) & (column < HALF)
    at = heads + head * DIM + (DIM - 2 * HALF) + column
    first, second = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + HALF, inside, 0.0).to(tl.float32)
    if norm is not None:
        shrink = tl.rsqrt(tl.sum(first * first + second * second, 1) / DIM + eps)[:, None]
        first *= shrink * tl.load(norm + column, column < HALF).to(tl.float32)
        second *= shrink * tl.load(norm + HALF + column, column < HALF).to(tl.float32)
    cos, sin = tl.load(angles + column, column < HALF), tl.load(angles + HALF + column, column < HALF)
    tl.store(at, first * cos - second * sin, inside)
    tl.store(at + HALF, second * cos + first * sin, inside)


@triton.jit
def _store(
    heads: tl.tensor, cache: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    head, column = tl.arange(0, PADDED_HEADS), tl.arange(0, PADDED_DIM)[None, :]
    inside = (head < HEADS)[:, None] & (column < DIM)
    at = heads + head[:, None] * DIM + column
    numbers = tl.load(at, inside, 0.0).to(tl.float32)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(numbers), 1), 1e-12) / 448.0
        stored = (numbers / scale[:, None]).to(cache.dtype.element_ty)
        tl.store(scales + rows, scale, head < HEADS)
        tl.store(at, stored.to(tl.float32) * scale[:, None], inside)  # dense attention sees what the cache holds
    else:
        stored = numbers.to(cache.dtype.element_ty)
    tl.store(cache + rows[:, None] * DIM + column, stored, inside)
