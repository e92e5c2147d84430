"""The sparse attention kernels in plain torch. They process one sequence at a time, with dense scores and a mask."""

import math
from collections.abc import Iterator
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.interface import Rope
from disagg.kernels.specs import AttentionOptions, PagedCache, RowPositions
from kv_transfer.tensor import KVTensor

ROWS_AT_ONCE = 128  # limits the size of the score matrix


def rotate(heads: Tensor, rope: Rope, interleaved: bool, inverse: bool = False) -> None:
    positions, cos_sin = rope
    cos, sin = cos_sin[positions, None].chunk(2, -1)
    sin = -sin if inverse else sin
    first, second = (heads[..., ::2], heads[..., 1::2]) if interleaved else heads.chunk(2, -1)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin


def norm_and_rotate(heads: Tensor, weight: Tensor | None, eps: float, rope: Rope, cache: PagedCache | None) -> None:
    heads.copy_(F.rms_norm(heads, heads.shape[-1:], weight, eps))
    rotate(heads[..., -rope[1].shape[1] :], rope, interleaved=True)
    if cache:
        store(heads[:, 0], cache)


def store(x: Tensor, cache: PagedCache) -> None:
    parts = x.unflatten(1, (len(cache.kv.values), 1, -1)).permute(1, 2, 0, 3)
    cache.kv.write(cache.slot_mapping, KVTensor(parts, None))


def compress(
    tail: PagedCache,
    entries: PagedCache,
    rows: RowPositions,
    position_bias: Tensor,
    norm: tuple[Tensor, float],
    cos_sin: Tensor,
) -> None:
    ratio = entries.ratio
    (ending,) = torch.where((rows.positions + 1) % ratio == 0)
    if not len(ending):
        return
    ends, table_offsets = rows.positions[ending] + 1, rows.table_offsets[ending, None]
    num_groups = tail.window // ratio
    values, gates = [], []
    for group, bias in enumerate(position_bias.chunk(num_groups, 1)):
        positions = ends[:, None] + torch.arange(ratio, device=ends.device) - (num_groups - group) * ratio
        parts = _read(tail, table_offsets, positions.clamp(min=0))
        values.append(parts[group])
        gates.append((parts[num_groups + group] + bias).masked_fill(positions[..., None] < 0, -math.inf))
    pooled = (torch.cat(values, 1) * torch.cat(gates, 1).softmax(1)).sum(1)
    weight, eps = norm
    pooled = F.rms_norm(pooled, weight.shape, weight.float(), eps)
    rotate(pooled[:, None, -cos_sin.shape[1] :], (ends - ratio, cos_sin), interleaved=True)
    entries.kv.write(entries.slot_mapping[ending] // entries.tokens_per_slot, KVTensor(pooled[None, None], None))


def pick_entries(
    q: Tensor, weights: Tensor, keys: PagedCache, rows: RowPositions, top_k: int, max_entries: int
) -> Tensor:
    picks = q.new_zeros(len(q), top_k, dtype=torch.int32)
    for own, table_offset in _sequences(rows):
        vectors, is_visible = _visible_entries(keys, table_offset, rows.positions[own])
        scores = (weights[own, None].float() @ (q[own].float() @ vectors.T).relu_())[:, 0]
        best = scores.masked_fill_(~is_visible, -math.inf).topk(min(top_k, len(vectors))).indices
        picks[own, : best.shape[1]] = best
    return picks


def sparse_attention(
    q: Tensor,
    rows: RowPositions,
    window: PagedCache | None,
    entries: PagedCache | None,
    picks: Tensor | None,
    options: AttentionOptions,
    sinks: Tensor | None = None,
) -> Tensor:
    out = q.new_empty(*q.shape[:2], options.value_dim)
    for own, table_offset in _sequences(rows):
        found = [_visible_entries(cache, table_offset, rows.positions[own]) for cache in (window, entries) if cache]
        if picks is not None:
            _, is_visible = found[-1]
            is_real = torch.arange(picks.shape[1], device=q.device) < is_visible.sum(1, keepdim=True)
            row, place = torch.where(is_real)
            is_visible.zero_()[row, picks[own][row, place]] = True
        for cache, (_, is_visible) in zip(filter(None, (window, entries)), found, strict=True):
            first_found = max(0, int(rows.positions[own].min()) + 1 - cache.window) if cache.window else 0
            is_visible[:, : max(0, cache.first_entry - first_found)] = False
        keys = torch.cat([vectors for vectors, _ in found])
        is_visible = torch.cat([mask for _, mask in found], 1)
        scores = (q[own].float() @ keys.T * options.scale).masked_fill_(~is_visible[:, None], -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], 2)
        out[own] = scores.softmax(2)[..., : len(keys)] @ keys[:, : options.value_dim]
    return out


def _sequences(rows: RowPositions) -> Iterator[tuple[slice, int]]:
    """Runs of rows that belong to one sequence, each with its table offset."""
    end = 0
    for table_offset, run in groupby(rows.table_offsets.tolist()):
        start, end = end, end + len(list(run))
        for first in range(start, end, ROWS_AT_ONCE):
            yield slice(first, min(first + ROWS_AT_ONCE, end)), table_offset


def _visible_entries(cache: PagedCache, table_offset: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """For one sequence: the entries that any row can see, float32 [n, dim], and the visibility mask [rows, n]."""
    ends = (positions[:, None] + 1) // cache.ratio
    starts = (ends - cache.window).clamp(min=0) if cache.window else torch.zeros_like(ends)
    indices = torch.arange(int(starts.min()), int(ends.max()), device=positions.device)
    return _read(cache, table_offset, indices)[0], (starts <= indices) & (indices < ends)


def _read(cache: PagedCache, table_offsets: Tensor | int, indices: Tensor) -> Tensor:
    """Entries [...] -> float32 [parts, ..., dim]"""
    last_tokens = (indices + 1) * cache.ratio - 1
    blocks = cache.block_tables[table_offsets + last_tokens // cache.block_size]
    slots = (blocks * cache.block_size + last_tokens % cache.block_size) // cache.tokens_per_slot
    vectors = cache.kv.read(slots.flatten()).dequantize(torch.float32)
    return vectors.view(len(vectors), *indices.shape, vectors.shape[-1])
