"""A product with quantized weights, which are expanded in registers.

With few tokens, a matrix has too few tiles to keep the memory bus full. Its columns are then split among several
programs, and a second kernel adds up their parts, always in the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu import fp8
from disagg.kernels.gpu.activation import activate_tile
from disagg.kernels.gpu.device import LARGE_SHARED_MEMORY, PDL, wait_for_previous_kernel
from disagg.kernels.gpu.packed import weight_arguments
from disagg.kernels.gpu.tiles import Tiling, activate_rows, multiply_tile, prefetch_tile, weight_rows
from disagg.kernels.specs import SILU, Activation, PackedWeight

MAX_UNQUANTIZED_TOKENS = 16  # for so few, a kernel that quantizes them would cost more than fp8 saves
MIN_PART_COLUMNS = 512
SUM_COLUMNS = 512


def packed_matmul(
    x: Tensor, weight: PackedWeight, out: Tensor, addend: Tensor | None, scale: float, activation: Activation | None
) -> None:
    """out [m, n] = scale * x @ weight.T + addend, where the addend is a bias [n] or `out` itself."""
    m, n = out.shape
    num_rows, k = weight.shape
    in_fp8 = m > MAX_UNQUANTIZED_TOKENS and fp8.takes_fp8(weight, x.dtype)
    tiling, target_programs = _choose_tiling(m, weight)
    grid = (cdiv(m, tiling.tokens), cdiv(num_rows, tiling.rows))
    wanted_parts = max(1, min(target_programs // (grid[0] * grid[1]), k // MIN_PART_COLUMNS))
    part_columns = cdiv(k, wanted_parts * tiling.depth) * tiling.depth
    num_parts = cdiv(k, part_columns)

    epilogue = (addend, n if addend is out else 0, float(scale), activation is not None, *(activation or SILU))
    target, own_epilogue = out, epilogue
    if num_parts > 1:
        target, own_epilogue = x.new_empty(num_parts, m, num_rows, dtype=torch.float32), (None, 0, 1.0, False, *SILU)
    inputs = fp8.quantize(x) if in_fp8 else (x.contiguous(), None)
    _packed_matmul_kernel[(*grid, num_parts)](
        *inputs, *weight_arguments(weight, tiling.depth), target, *own_epilogue, m, part_columns, num_rows, k,
        *tiling[:3], num_warps=tiling.warps, num_stages=tiling.stages, **PDL,
    )  # fmt: skip
    if num_parts > 1:
        _sum_parts_kernel[(m, cdiv(n, SUM_COLUMNS))](
            target, out, *epilogue, num_parts, next_power_of_2(num_parts), n, SUM_COLUMNS, **PDL
        )


def _choose_tiling(num_tokens: int, weight: PackedWeight) -> tuple[Tiling, int]:
    """Also returns how many programs fill the device."""
    stages = 4 if LARGE_SHARED_MEMORY else 2
    if num_tokens <= 64:
        return Tiling(max(16, next_power_of_2(num_tokens)), 64, 128, 4, stages), 512
    return Tiling(128, 128, 128, 8, stages), 132


@triton.jit(do_not_specialize=["m"])
def _packed_matmul_kernel(
    x: tl.tensor, x_scales: tl.tensor, values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, group_index: tl.tensor,
    KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr, RUN: tl.constexpr,
    out: tl.tensor, addend: tl.tensor, addend_stride: tl.tensor, scale: tl.tensor, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, m: tl.tensor, part_columns: tl.tensor, ROWS: tl.constexpr,
    K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    N: tl.constexpr = ROWS // 2 if GATED else ROWS
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    row = weight_rows(tl.program_id(1), N, GATED, BLOCK_N)
    begin = tl.program_id(2) * part_columns
    end = tl.minimum(begin + part_columns, K)
    prefetch_tile(values, scales, KIND, BLOCK_ROWS, GROUP_SIZE, GROUPS, 0, row, begin, end, ROWS, K, 4)
    wait_for_previous_kernel()
    acc = multiply_tile(
        x, x_scales, token, token < m, values, scales, zeros, group_index, KIND, BLOCK_ROWS, GROUP_SIZE, GROUPS, RUN,
        0, row, begin, end, ROWS, K, BLOCK_K,
    )  # fmt: skip
    result = activate_rows(acc, ACTIVATION, LIMIT) if GATED else acc * scale
    column = (tl.program_id(1) * result.shape[0] + tl.arange(0, result.shape[0]))[:, None]
    token = token.to(tl.int64)[None, :]
    mask = (token < m) & (column < N)
    if addend is not None:
        result += tl.load(addend + token * addend_stride + column, mask).to(tl.float32)
    tl.store(out + (tl.program_id(2) * m + token) * N + column, result, mask)


@triton.jit(do_not_specialize=["num_parts"])
def _sum_parts_kernel(
    parts: tl.tensor, out: tl.tensor, addend: tl.tensor, addend_stride: tl.tensor, scale: tl.tensor,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, num_parts: tl.tensor,
    PADDED_PARTS: tl.constexpr, N: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    part = tl.arange(0, PADDED_PARTS)[:, None]
    pointers = parts + (part * tl.num_programs(0) + token) * (2 * N if GATED else N) + column[None, :]
    mask = (part < num_parts) & (column < N)[None, :]
    wait_for_previous_kernel()
    result = tl.sum(tl.load(pointers, mask, 0.0), 0)
    if GATED:
        result = activate_tile(result, tl.sum(tl.load(pointers + N, mask, 0.0), 0), ACTIVATION, LIMIT)
    else:
        result *= scale
    if addend is not None:
        result += tl.load(addend + token * addend_stride + column, column < N).to(tl.float32)
    tl.store(out + token * N + column, result, column < N)
