"""Fused kernels for hyper-connections (mHC). In torch, the Sinkhorn iterations alone would take over 100 launches."""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu.device import PDL, wait_for_previous_kernel
from disagg.kernels.specs import StreamMixing

EXPAND_COLUMNS = 1024


def collapse_streams(
    streams: Tensor, logits: Tensor, scale: Tensor, base: Tensor, mixing: StreamMixing, norm: tuple[Tensor, float]
) -> tuple[Tensor, Tensor, Tensor]:
    num_tokens, n, size = streams.shape
    collapsed = streams.new_empty(num_tokens, size)
    gates, transfer = logits.new_empty(num_tokens, n), logits.new_empty(num_tokens, n, n)
    _collapse_kernel[(2 * num_tokens,)](
        streams.contiguous(), logits.contiguous(), scale, base, collapsed, gates, transfer, *norm, *mixing, len(logits),
        next_power_of_2(len(logits)), n, next_power_of_2(n), size, next_power_of_2(size),
        num_warps=8 if size <= 4096 else 16, **PDL,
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
    transfer: tl.tensor, gain: tl.tensor, gain_eps: tl.tensor, norm_eps: tl.tensor, eps: tl.tensor,
    ITERATIONS: tl.constexpr, PARTS: tl.constexpr, PADDED_PARTS: tl.constexpr, N: tl.constexpr, PADDED_N: tl.constexpr,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """A token has two programs: one makes the block's input, while the other runs the Sinkhorn iterations."""
    token = (tl.program_id(0) // 2).to(tl.int64)
    stream = tl.arange(0, PADDED_N)
    is_stream = stream < N
    column = tl.arange(0, PADDED_SIZE)
    gains = tl.load(gain + column, column < SIZE, 0.0)
    wait_for_previous_kernel()
    own_streams = streams + (token * N + stream)[:, None] * SIZE + column[None, :]
    values = tl.load(own_streams, is_stream[:, None] & (column < SIZE)[None, :], 0.0).to(tl.float32)
    part = tl.arange(0, PADDED_PARTS)[:, None]
    own_logits = logits + (part * (tl.num_programs(0) // 2) + token) * (2 + N) * N
    inverse_rms = tl.rsqrt(tl.sum(tl.sum(values * values, 0)) / (N * SIZE) + norm_eps)

    if tl.program_id(0) % 2 == 0:
        before = _affine(own_logits, part < PARTS, base, stream, is_stream, inverse_rms * tl.load(scale))
        mixed = tl.sum((tl.sigmoid(before) + eps)[:, None] * values, 0)
        normed = mixed * tl.rsqrt(tl.sum(mixed * mixed) / SIZE + gain_eps) * gains.to(tl.float32)
        tl.store(collapsed + token * SIZE + column, normed, column < SIZE)
    else:
        after = _affine(own_logits, part < PARTS, base, N + stream, is_stream, inverse_rms * tl.load(scale + 1))
        tl.store(gates + token * N + stream, 2 * tl.sigmoid(after), is_stream)

        index = tl.arange(0, PADDED_N * PADDED_N)
        is_used = (index // PADDED_N < N) & (index % PADDED_N < N)
        logit = 2 * N + index // PADDED_N * N + index % PADDED_N
        cells = _affine(own_logits, part < PARTS, base, logit, is_used, inverse_rms * tl.load(scale + 2))
        is_cell = is_stream[:, None] & is_stream[None, :]
        matrix = tl.where(is_stream[None, :], tl.reshape(cells, (PADDED_N, PADDED_N)), float("-inf"))
        matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
        matrix = tl.where(is_cell, matrix / tl.sum(matrix, 1)[:, None] + eps, 0.0)
        matrix /= tl.sum(matrix, 0)[None, :] + eps
        for _ in range(ITERATIONS - 1):
            matrix /= tl.sum(matrix, 1)[:, None] + eps
            matrix /= tl.sum(matrix, 0)[None, :] + eps
        tl.store(transfer + (token * N + stream[:, None]) * N + stream[None, :], matrix, is_cell)


@triton.jit
def _affine(
    parts: tl.tensor, is_part: tl.tensor, base: tl.tensor, index: tl.tensor, mask: tl.tensor, factor: tl.tensor
) -> tl.tensor:
    """Sums the logits `index` [n] over their split-K parts [parts, 1], scales them, and adds their biases."""
    logits = tl.sum(tl.load(parts + index[None, :], is_part & mask[None, :], 0.0), 0)
    return logits * factor + tl.load(base + index, mask, 0.0)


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
