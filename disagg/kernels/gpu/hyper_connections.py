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
    index = tl.arange(0, PADDED_N * PADDED_N)
    is_used = (index // PADDED_N < N) & (index % PADDED_N < N)
    cell = 2 * N + index // PADDED_N * N + index % PADDED_N
    is_first = tl.program_id(0) % 2 == 0
    gate = tl.where(is_first, stream, N + stream)  # the first program gates the block's input, the second its output
    gains = tl.load(gain + column, is_first & (column < SIZE), 0.0)
    gate_scale, gate_base = tl.load(scale + tl.program_id(0) % 2), tl.load(base + gate, is_stream, 0.0)
    cell_scale, cell_base = tl.load(scale + 2), tl.load(base + cell, is_used, 0.0)
    wait_for_previous_kernel()

    # All loads come before the first reduction, so that their latencies overlap.
    own_streams = streams + (token * N + stream)[:, None] * SIZE + column[None, :]
    values = tl.load(own_streams, is_stream[:, None] & (column < SIZE)[None, :], 0.0).to(tl.float32)
    part = tl.arange(0, PADDED_PARTS)[:, None]
    own_logits = logits + (part * (tl.num_programs(0) // 2) + token) * (2 + N) * N
    gate_parts = tl.load(own_logits + gate[None, :], (part < PARTS) & is_stream[None, :], 0.0)
    cell_parts = tl.load(own_logits + cell[None, :], (part < PARTS) & is_used[None, :], 0.0)
    inverse_rms = tl.rsqrt(tl.sum(tl.sum(values * values, 0)) / (N * SIZE) + norm_eps)
    openings = tl.sigmoid(tl.sum(gate_parts, 0) * (inverse_rms * gate_scale) + gate_base)

    if is_first:
        mixed = tl.sum((openings + eps)[:, None] * values, 0)
        normed = mixed * tl.rsqrt(tl.sum(mixed * mixed) / SIZE + gain_eps) * gains.to(tl.float32)
        tl.store(collapsed + token * SIZE + column, normed, column < SIZE)
    else:
        tl.store(gates + token * N + stream, 2 * openings, is_stream)
        cells = tl.sum(cell_parts, 0) * (inverse_rms * cell_scale) + cell_base
        is_cell = is_stream[:, None] & is_stream[None, :]
        matrix = tl.where(is_stream[None, :], tl.reshape(cells, (PADDED_N, PADDED_N)), float("-inf"))
        matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
        matrix = tl.where(is_cell, matrix / tl.sum(matrix, 1)[:, None] + eps, 0.0)
        matrix = _normalize(matrix, 0, eps)
        for _ in range(ITERATIONS - 1):
            matrix = _normalize(_normalize(matrix, 1, eps), 0, eps)
        tl.store(transfer + (token * N + stream[:, None]) * N + stream[None, :], matrix, is_cell)


@triton.jit
def _normalize(matrix: tl.tensor, AXIS: tl.constexpr, eps: tl.tensor) -> tl.tensor:
    """Divides by the sums along an axis. rsqrt is one instruction, where a division is several dependent ones."""
    root = tl.rsqrt(tl.sum(matrix, AXIS, keep_dims=True) + eps)
    return matrix * (root * root)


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
