"""Computes one GEMM tile for any weight format. Shared by linear layers and experts.

The output tile is transposed, [weight rows, tokens]. Tensor cores need a large M on their first operand, and only that
operand can come from registers, which is where quantized weights are dequantized.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from disagg.kernels.gpu.activation import activate_tile
from disagg.kernels.gpu.device import prefetch
from disagg.kernels.gpu.packed import (
    center_values,
    column_offsets,
    deferred_scale,
    load_scales,
    load_values,
    locate_rows,
    scale_values,
)


class TileShape(NamedTuple):
    tokens: int
    rows: int  # weight rows; in a gated GEMM, half are gate and half are up
    depth: int
    warps: int
    stages: int


@triton.jit
def weight_rows(
    tile: tl.tensor, N: tl.constexpr, GATED: tl.constexpr, BLOCK_N: tl.constexpr, REPEATS: tl.constexpr = 1
) -> tl.tensor:
    """The weight rows of a tile, for N outputs. Gate and up rows alternate in 8s, so one thread holds both."""
    index = tl.arange(0, REPEATS * BLOCK_N) % BLOCK_N
    if GATED:
        row = tl.minimum(tile * (BLOCK_N // 2) + index // 16 * 8 + index % 8, N - 1) + index // 8 % 2 * N
    else:
        row = tl.minimum(tile * BLOCK_N + index, N - 1)
    return row


@triton.jit
def activate_rows(tile: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """Applies the gated activation to a tile in the row order of `weight_rows`: [n, m] -> [n / 2, m]"""
    N: tl.constexpr = tile.shape[0]
    M: tl.constexpr = tile.shape[1]
    gate, up = tl.split(tl.permute(tl.reshape(tile, (N // 16, 2, 8, M)), (0, 2, 3, 1)))
    return tl.reshape(activate_tile(gate, up, ACTIVATION, LIMIT), (N // 2, M))


@triton.jit
def prefetch_tile(
    values: tl.tensor, scales: tl.tensor, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr, matrix: tl.tensor, row: tl.tensor, begin: tl.tensor, end: tl.tensor, ROWS: tl.constexpr,
    K: tl.constexpr, NUM_STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """Prefetches a tile's scales into L2, and its first NUM_STEPS steps of values, each 128 columns or 128 bytes."""
    if scales is not None:
        scale_row = matrix * ((ROWS + BLOCK_ROWS - 1) // BLOCK_ROWS) + row // BLOCK_ROWS
        group = tl.minimum(begin + tl.arange(0, 4) * (end - begin) // 3, end - 1) // GROUP_SIZE
        prefetch(scales + scale_row.to(tl.int64)[:, None] * GROUPS + tl.minimum(group, GROUPS - 1)[None, :])
    if NUM_STEPS:
        column = tl.minimum(begin + tl.arange(0, NUM_STEPS) * (64 if KIND == "dense" else 128), end - 1)[None, :]
        prefetch(locate_rows(values, KIND, matrix, row, ROWS, K) + column_offsets(column, KIND))


@triton.jit
def multiply_tile(
    x: tl.tensor, x_scales: tl.tensor, token: tl.tensor, token_mask: tl.tensor, values: tl.tensor, scales: tl.tensor,
    zeros: tl.tensor, group_index: tl.tensor, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr, RUN: tl.constexpr, matrix: tl.tensor, row: tl.tensor, begin: tl.tensor, end: tl.tensor,
    ROWS: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr, FOLDS: tl.constexpr = 1,
) -> tl.tensor:  # fmt: skip
    """Multiplies rows [n] of a matrix [ROWS, K] by tokens [m] of x, over columns `begin` to `end`: float32 [n, m].

    If x is in fp8, x_scales has one scale per token.

    FOLDS is split-K within one program, for batches too small to fill the tensor cores' token dimension. `row` and
    `token` are then each repeated FOLDS times, and the repeats take turns at the steps of K. The result is
    [n / FOLDS, m / FOLDS]. `end` must be K.
    """
    # If a K-step's columns share one scale, apply it to the dot's output, which for few tokens is the smaller tile.
    SCALES_OUTPUT: tl.constexpr = RUN == BLOCK_K and (KIND == "fp8" or token.shape[0] <= 16)
    SCALES_ONCE: tl.constexpr = SCALES_OUTPUT and KIND == "fp8" and GROUPS == 1
    rows = locate_rows(values, KIND, matrix, row, ROWS, K)
    scale_row = matrix * ((ROWS + BLOCK_ROWS - 1) // BLOCK_ROWS) + row // BLOCK_ROWS
    inner = tl.arange(0, BLOCK_K)[:, None]
    STEP: tl.constexpr = FOLDS * BLOCK_K
    if FOLDS > 1:
        row_fold = (tl.arange(0, row.shape[0]) // (row.shape[0] // FOLDS))[:, None]
        token_fold = (tl.arange(0, token.shape[0]) // (token.shape[0] // FOLDS))[None, :]
        inner += token_fold * BLOCK_K
    x_ptrs = x + token.to(tl.int64)[None, :] * K + inner
    acc = tl.zeros([row.shape[0], token.shape[0]], tl.float32)
    for first in range(begin, end, STEP):
        offset = tl.multiple_of(first, BLOCK_K)
        mask = token_mask[None, :] if K % STEP == 0 else token_mask[None, :] & (offset + inner < K)
        inputs = tl.load(x_ptrs + offset, mask, 0.0)
        if FOLDS > 1:
            offset += row_fold * BLOCK_K
            if K % STEP != 0:  # a step past the end has inputs of zero, so any weights will do
                offset = tl.minimum(offset, (K - 1) // BLOCK_K * BLOCK_K)
        if KIND == "dense" or SCALES_ONCE:
            acc = tl.dot(load_values(rows, KIND, offset, K, BLOCK_K, inputs.dtype), inputs, acc, input_precision="ieee")
        else:
            scale, zero = load_scales(
                scales, zeros, group_index, GROUP_SIZE, GROUPS, RUN, matrix, scale_row, offset, K, BLOCK_K
            )
            tile = load_values(rows, KIND, offset, K, BLOCK_K, inputs.dtype)
            if SCALES_OUTPUT:
                acc += tl.dot(center_values(tile, zero, KIND), inputs, input_precision="ieee") * scale.to(tl.float32)
            else:
                acc = tl.dot(scale_values(tile, scale, zero, KIND), inputs, acc, input_precision="ieee")
    if SCALES_ONCE:
        acc *= tl.load(scales + scale_row)[:, None]
    if x_scales is not None:
        acc *= tl.load(x_scales + token, token_mask, 0.0)[None, :]
    if FOLDS > 1:
        by_fold = tl.reshape(tl.where(row_fold == token_fold, acc, 0.0), (row.shape[0], FOLDS, token.shape[0] // FOLDS))
        acc = tl.sum(tl.reshape(tl.sum(by_fold, 1), (FOLDS, row.shape[0] // FOLDS, token.shape[0] // FOLDS)), 0)
    return acc * deferred_scale(KIND, x.dtype.element_ty)
