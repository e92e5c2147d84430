"""Fused kernels for hyper-connections (mHC). In torch, the Sinkhorn iterations alone would take over 100 launches."""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu.device import PDL, wait_for_previous_kernel
from disagg.kernels.specs import StreamMixing

COLLAPSE_COLUMNS = 4096
EXPAND_COLUMNS = 1024


def collapse_streams(
    streams: Tensor, logits: Tensor, scale: Tensor, base: Tensor, mixing: StreamMixing
) -> tuple[Tensor, Tensor, Tensor]:
    num_tokens, n, size = streams.shape
    collapsed = streams.new_empty(num_tokens, size)
    gates, transfer = logits.new_empty(num_tokens, n), logits.new_empty(num_tokens, n, n)
    _collapse_kernel[(num_tokens,)](
        streams.contiguous(), logits.contiguous(), scale, base, collapsed, gates, transfer, *mixing, n,
        next_power_of_2(n), size, min(COLLAPSE_COLUMNS, next_power_of_2(size)), num_warps=8, **PDL,
    )  # fmt: skip
    return collapsed, gates, transfer


def expand_streams(streams: Tensor, output: Tensor, gates: Tensor, transfer: Tensor) -> Tensor:
    num_tokens, n, size = streams.shape
    expanded = streams.new_empty(streams.shape)
    columns = min(EXPAND_COLUMNS, next_power_of_2(size))
    _expand_kernel[(num_tokens, cdiv(size, columns))](
        streams.contiguous(), output.contiguous(), gates, transfer, expanded, n, next_power_of_2(n), size, columns,
        **PDL,
    )  # fmt: skip
    return expanded


@triton.jit
def _collapse_kernel(
    streams: tl.tensor, logits: tl.tensor, scale: tl.tensor, base: tl.tensor, collapsed: tl.tensor, gates: tl.tensor,
    transfer: tl.tensor, norm_eps: tl.tensor, eps: tl.tensor, ITERATIONS: tl.constexpr, N: tl.constexpr,
    PADDED_N: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    stream = tl.arange(0, PADDED_N)
    is_stream = stream < N
    own_streams = (streams + (token * N + stream) * SIZE)[:, None]
    squares = tl.zeros([PADDED_N, COLUMNS], tl.float32)
    for first in range(0, SIZE, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        values = tl.load(own_streams + column[None, :], is_stream[:, None] & (column < SIZE)[None, :], 0.0)
        squares += values.to(tl.float32) * values.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(squares) / (N * SIZE) + norm_eps)

    own_logits = logits + token * (2 + N) * N
    before = tl.sigmoid(_affine(own_logits, base, stream, is_stream, inverse_rms * tl.load(scale))) + eps
    after = 2 * tl.sigmoid(_affine(own_logits, base, N + stream, is_stream, inverse_rms * tl.load(scale + 1)))
    tl.store(gates + token * N + stream, after, is_stream)

    cell = stream[:, None] * N + stream[None, :]
    is_cell = is_stream[:, None] & is_stream[None, :]
    matrix = _affine(own_logits, base, 2 * N + cell, is_cell, inverse_rms * tl.load(scale + 2))
    matrix = tl.where(is_stream[None, :], matrix, float("-inf"))
    matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
    matrix = tl.where(is_cell, matrix / tl.sum(matrix, 1)[:, None] + eps, 0.0)
    matrix /= tl.sum(matrix, 0)[None, :] + eps
    for _ in range(ITERATIONS - 1):
        matrix /= tl.sum(matrix, 1)[:, None] + eps
        matrix /= tl.sum(matrix, 0)[None, :] + eps
    tl.store(transfer + token * N * N + cell, matrix, is_cell)

    for first in range(0, SIZE, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        values = tl.load(own_streams + column[None, :], is_stream[:, None] & (column < SIZE)[None, :], 0.0)
        tl.store(collapsed + token * SIZE + column, tl.sum(before[:, None] * values.to(tl.float32), 0), column < SIZE)


@triton.jit
def _affine(logits: tl.tensor, base: tl.tensor, index: tl.tensor, mask: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return tl.load(logits + index, mask, 0.0) * factor + tl.load(base + index, mask, 0.0)


@triton.jit
def _expand_kernel(
    streams: tl.tensor, output: tl.tensor, gates: tl.tensor, transfer: tl.tensor, expanded: tl.tensor,
    N: tl.constexpr, PADDED_N: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    target = tl.arange(0, PADDED_N)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    block_output = tl.load(output + token * SIZE + column, column < SIZE).to(tl.float32)
    acc = tl.load(gates + token * N + target, target < N) * block_output
    for source in tl.static_range(N):
        stream = tl.load(streams + (token * N + source) * SIZE + column, column < SIZE).to(tl.float32)
        acc += tl.load(transfer + (token * N + source) * N + target, target < N) * stream
    tl.store(expanded + (token * N + target) * SIZE + column, acc, (target < N) & (column < SIZE))
