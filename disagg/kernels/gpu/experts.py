"""Grouped matrix products for a mixture of experts. The grid depends on the token count alone, never on routing."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv


def experts(x: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    (count, hidden, width), top_k, pairs = down.shape, chosen.shape[1], chosen.numel()
    ranked, order = chosen.flatten().int().sort()
    bounds = torch.searchsorted(ranked, torch.arange(count + 1, dtype=torch.int32, device=x.device), out_int32=True)
    wide = x.dtype != torch.float32
    rows, columns = (64 if pairs > 16 * count and wide else 16), (64 if wide else 32)
    inner, results = x.new_empty(pairs, width), x.new_zeros(pairs, hidden)
    tiles = min(pairs, cdiv(pairs, rows) + count)
    for source, matrix, target, gated in ((x.contiguous(), gate_up, inner, True), (inner, down, results, False)):
        block = columns if gated else 2 * columns
        _grouped[(tiles * cdiv(target.shape[1], block),)](
            source, matrix, target, order, bounds, weights.contiguous(), count, triton.next_power_of_2(count),
            source.shape[1], target.shape[1], top_k, gated, rows, block, columns, num_stages=4 if wide else 2,
        )  # fmt: skip
    return results.view(-1, top_k, hidden).sum(1)


@triton.jit
def _grouped(
    source: tl.tensor, matrices: tl.tensor, target: tl.tensor, order: tl.tensor, bounds: tl.tensor, weights: tl.tensor,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """`order` lists (token, choice) pairs by expert; `bounds` says where each expert's begin."""
    STRIPS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile, every = tl.program_id(0) // STRIPS, tl.arange(0, PADDED_EXPERTS)
    tiles = tl.cdiv(tl.load(bounds + every + 1, every < EXPERTS, 0) - tl.load(bounds + every, every < EXPERTS, 0), ROWS)
    before = tl.cumsum(tiles) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= EXPERTS:
        return
    rank = tl.load(bounds + expert) + (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    real = rank < tl.load(bounds + expert + 1)
    pair = tl.load(order + rank, real, 0)
    column, depth = tl.program_id(0) % STRIPS * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, STEP)
    source_at = source + (pair // TOP_K if GATED else pair)[:, None] * DEPTH + depth[None, :]
    matrix_at = (
        matrices + (expert.to(tl.int64) * WIDTH * (2 if GATED else 1) + column[None, :]) * DEPTH + depth[:, None]
    )
    product, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for at in range(0, DEPTH, STEP):
        x = tl.load(source_at + at, real[:, None] & (depth < DEPTH - at)[None, :], 0.0)
        inside = (depth < DEPTH - at)[:, None] & (column < WIDTH)[None, :]
        product = tl.dot(x, tl.load(matrix_at + at, inside, 0.0), product, input_precision="ieee")
        if GATED:
            up = tl.dot(x, tl.load(matrix_at + WIDTH * DEPTH + at, inside, 0.0), up, input_precision="ieee")
    if GATED:
        product *= tl.sigmoid(product) * up
    else:
        product *= tl.load(weights + pair, real, 0.0).to(tl.float32)[:, None]
    tl.store(target + pair[:, None] * WIDTH + column[None, :], product, real[:, None] & (column < WIDTH)[None, :])
