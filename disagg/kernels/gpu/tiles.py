"""One tile of a matrix product, in any weight format. Linear layers and experts both compute theirs with it.

A tile is transposed, [weight rows, tokens]. Tensor cores want their first operand tall, and only that one may come
from registers, where quantized weights are expanded.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from disagg.kernels.gpu.activation import activate_tile
from disagg.kernels.gpu.device import prefetch
from disagg.kernels.gpu.packed import (
    center_values,
    column_offsets,
    load_scales,
    load_values,
    locate_rows,
    scale_values,
    shortfall,
)


class TileShape(NamedTuple):
    tokens: int
    rows: int  # of the weight; in a gated product, half are the gate's
    depth: int
    warps: int
    stages: int


@triton.jit
def weight_rows(tile: tl.tensor, N: tl.constexpr, GATED: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Which rows make a tile, for N outputs. Gate and up alternate by 8, so that one thread gets both for an output."""
    index = tl.arange(0, BLOCK_N)
    if GATED:
        row = tl.minimum(tile * (BLOCK_N // 2) + index // 16 * 8 + index % 8, N - 1) + index // 8 % 2 * N
    else:
        row = tl.minimum(tile * BLOCK_N + index, N - 1)
    return row


@triton.jit
def activate_rows(product: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """A gated tile [n, m] -> [n / 2, m]"""
    N: tl.constexpr = product.shape[0]
    M: tl.constexpr = product.shape[1]
    gate, up = tl.split(tl.permute(tl.reshape(product, (N // 16, 2, 8, M)), (0, 2, 3, 1)))
    return tl.reshape(activate_tile(gate, up, ACTIVATION, LIMIT), (N // 2, M))


@triton.jit
def prefetch_tile(
    values: tl.tensor, scales: tl.tensor, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr, matrix: tl.tensor, row: tl.tensor, begin: tl.tensor, end: tl.tensor, ROWS: tl.constexpr,
    K: tl.constexpr, NUM_STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """Brings a packed tile's scales into the L2 cache, and its values for the first steps of 128 columns."""
    scale_row = matrix * ((ROWS + BLOCK_ROWS - 1) // BLOCK_ROWS) + row // BLOCK_ROWS
    group = tl.minimum(begin + tl.arange(0, 4) * (end - begin) // 3, end - 1) // GROUP_SIZE
    prefetch(scales + scale_row.to(tl.int64)[:, None] * GROUPS + tl.minimum(group, GROUPS - 1)[None, :])
    if NUM_STEPS:
        column = tl.minimum(begin + tl.arange(0, NUM_STEPS) * 128, end - 1)[None, :]
        prefetch(locate_rows(values, KIND, matrix, row, ROWS, K) + column_offsets(column, KIND))


@triton.jit
def multiply_tile(
    x: tl.tensor, x_scales: tl.tensor, token: tl.tensor, token_mask: tl.tensor, values: tl.tensor, scales: tl.tensor,
    zeros: tl.tensor, group_index: tl.tensor, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr, RUN: tl.constexpr, matrix: tl.tensor, row: tl.tensor, begin: tl.tensor, end: tl.tensor,
    ROWS: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [n, m]: some rows [n] of a matrix [ROWS, K] times some tokens [m], over the columns from begin to end.

    If x is in fp8, x_scales has a scale for each token.
    """
    # If a step's columns share a scale, it can go on their product, which for few tokens is smaller than the weights.
    SCALES_PRODUCT: tl.constexpr = RUN == BLOCK_K and (KIND == "fp8" or token.shape[0] <= 16)
    SCALES_ONCE: tl.constexpr = SCALES_PRODUCT and KIND == "fp8" and GROUPS == 1
    rows = locate_rows(values, KIND, matrix, row, ROWS, K)
    scale_row = matrix * ((ROWS + BLOCK_ROWS - 1) // BLOCK_ROWS) + row // BLOCK_ROWS
    inner = tl.arange(0, BLOCK_K)[:, None]
    x_ptrs = x + token.to(tl.int64)[None, :] * K + inner
    acc = tl.zeros([row.shape[0], token.shape[0]], tl.float32)
    for first in range(begin, end, BLOCK_K):
        offset = tl.multiple_of(first, BLOCK_K)
        mask = token_mask[None, :] if K % BLOCK_K == 0 else token_mask[None, :] & (offset + inner < K)
        inputs = tl.load(x_ptrs + offset, mask, 0.0)
        if KIND == "dense" or SCALES_ONCE:
            acc = tl.dot(load_values(rows, KIND, offset, K, BLOCK_K, inputs.dtype), inputs, acc, input_precision="ieee")
        else:
            scale, zero = load_scales(
                scales, zeros, group_index, GROUP_SIZE, GROUPS, RUN, matrix, scale_row, offset, K, BLOCK_K
            )
            tile = load_values(rows, KIND, offset, K, BLOCK_K, inputs.dtype)
            if SCALES_PRODUCT:
                acc += tl.dot(center_values(tile, zero, KIND), inputs, input_precision="ieee") * scale.to(tl.float32)
            else:
                acc = tl.dot(scale_values(tile, scale, zero, KIND), inputs, acc, input_precision="ieee")
    if SCALES_ONCE:
        acc *= tl.load(scales + scale_row)[:, None]
    if x_scales is not None:
        acc *= tl.load(x_scales + token, token_mask, 0.0)[None, :]
    return acc * shortfall(KIND, x.dtype.element_ty)
