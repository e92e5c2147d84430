"""The GEMM for small batches, and for quantized weights, which are dequantized in registers.

Small batches have too few tiles to saturate memory bandwidth, so they use split-K: several programs share a tile's
input columns, and `finish_rows` sums the partial results in a deterministic order.
"""

from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from disagg.kernels.gpu.device import IS_HOPPER, LARGE_SHARED_MEMORY, PDL, num_processors, wait_for_previous_kernel
from disagg.kernels.gpu.packed import weight_arguments
from disagg.kernels.gpu.rows import GemmEpilogue, RawOutput
from disagg.kernels.gpu.tiles import TileShape, activate_rows, multiply_tile, prefetch_tile, weight_rows
from disagg.kernels.interface import AnyWeight
from disagg.kernels.specs import Fp8Tokens

MIN_PART_COLUMNS = 1024
MANY_WEIGHTS = 16 << 20  # such a matrix has so many programs that they need fewer stages to all run at once
DOUBLE_TILE_COST = 1.65  # the time of a 256-token tile relative to a 128-token tile
_PREFETCHED_STEPS = tl.constexpr(4)
_TOKEN_TILES_AT_ONCE = tl.constexpr(16)  # swizzle group: these activations stay in L2 while the weight streams by


def packed_matmul(x: Tensor | Fp8Tokens, weight: AnyWeight, epilogue: GemmEpilogue) -> RawOutput | None:
    """Returns None if it has applied the epilogue, and otherwise the parts of split-K."""
    m = len(epilogue.out)
    num_rows, k = weight.shape
    processors = num_processors(epilogue.out.device)
    tile, per_processor = _choose_tile(m, weight, isinstance(x, Fp8Tokens), processors)
    num_tiles = cdiv(m, tile.tokens) * cdiv(num_rows, tile.rows)
    wanted_parts = max(1, min(per_processor * processors // num_tiles, k // MIN_PART_COLUMNS))
    part_columns = cdiv(k, wanted_parts * tile.depth) * tile.depth
    num_parts = cdiv(k, part_columns)

    if num_parts > 1:
        epilogue = GemmEpilogue(epilogue.out.new_empty(num_parts, m, num_rows, dtype=torch.float32))
    inputs = x if isinstance(x, Fp8Tokens) else (x.contiguous(), None)
    _packed_matmul_kernel[(num_tiles, num_parts)](
        *inputs, *weight_arguments(weight, tile.depth), epilogue.out, *epilogue.arguments, m, part_columns, num_rows, k,
        *tile[:3], num_warps=tile.warps, num_stages=tile.stages, **PDL,
    )  # fmt: skip
    return RawOutput(epilogue.out) if num_parts > 1 else None


def _choose_tile(num_tokens: int, weight: AnyWeight, has_fp8_inputs: bool, processors: int) -> tuple[TileShape, int]:
    """Returns the tile shape, and the programs needed to fill an SM. Tuned on an H100 with benchmarks/products.py."""
    if isinstance(weight, Tensor):
        return _dense_tile(num_tokens, *weight.shape), 1
    is_fp8 = weight.kind == "fp8"
    stages = 4 if LARGE_SHARED_MEMORY else 2
    if num_tokens <= 16:
        if is_fp8 and weight.group_size and prod(weight.shape) >= MANY_WEIGHTS:
            return TileShape(16, 32, 128, 2, 3), 8
        if is_fp8:
            return TileShape(16, 32, 128, 2, 6) if weight.group_size else TileShape(16, 32, 256, 2, 4), 4
        return TileShape(16, 64, 128, 4, 4), 4
    if IS_HOPPER and has_fp8_inputs and not weight.group_size and num_tokens <= 128:
        return TileShape(64 if num_tokens <= 64 else 128, 64, 256, 4, 4), 1
    if IS_HOPPER and has_fp8_inputs and num_tokens <= 64:
        return TileShape(64, 64, 128, 4, 6), 2
    if num_tokens <= 64:
        return TileShape(64, 64, 128, 4, stages), 1 if is_fp8 else 2

    def waves(tile_tokens: int) -> int:
        return cdiv(cdiv(num_tokens, tile_tokens) * cdiv(len(weight), 128), processors)

    has_registers = not (is_fp8 and weight.group_size) and weight.group_index is None
    if IS_HOPPER and has_registers and DOUBLE_TILE_COST * waves(256) < waves(128):
        return TileShape(256, 128, 128, 8, 3), 1
    return TileShape(128, 128, 128, 8, stages), 1


def _dense_tile(num_tokens: int, num_rows: int, num_columns: int) -> TileShape:
    if num_tokens > 16:
        return TileShape(64, 64, 128, 4, 6)
    # It takes about 64 programs to saturate memory bandwidth, so a small matrix gets smaller tiles.
    split_rows = num_rows * max(1, num_columns // MIN_PART_COLUMNS)
    if split_rows >= 64 * 64:
        return TileShape(16, 64, 256, 4, 4 if LARGE_SHARED_MEMORY else 3)
    return TileShape(16, 32 if split_rows >= 64 * 32 else 16, 256, 2, 5 if LARGE_SHARED_MEMORY else 3)


@triton.jit(do_not_specialize=["m"])
def _packed_matmul_kernel(
    x: tl.tensor, x_scales: tl.tensor, values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, group_index: tl.tensor,
    KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr, RUN: tl.constexpr,
    out: tl.tensor, addend: tl.tensor, addend_stride: tl.tensor, scale: tl.tensor, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, m: tl.tensor, part_columns: tl.tensor, ROWS: tl.constexpr,
    K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    N: tl.constexpr = ROWS // 2 if GATED else ROWS
    ROW_TILES: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0)
    token_tile, row_tile = tl.swizzle2d(
        tile // ROW_TILES, tile % ROW_TILES, tl.cdiv(m, BLOCK_M), ROW_TILES, _TOKEN_TILES_AT_ONCE
    )
    token = token_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    row = weight_rows(row_tile, N, GATED, BLOCK_N)
    begin = tl.program_id(1) * part_columns
    end = tl.minimum(begin + part_columns, K)
    prefetch_tile(values, scales, KIND, BLOCK_ROWS, GROUP_SIZE, GROUPS, 0, row, begin, end, ROWS, K, _PREFETCHED_STEPS)
    wait_for_previous_kernel()
    acc = multiply_tile(
        x, x_scales, token, token < m, values, scales, zeros, group_index, KIND, BLOCK_ROWS, GROUP_SIZE, GROUPS, RUN,
        0, row, begin, end, ROWS, K, BLOCK_K,
    )  # fmt: skip
    result = activate_rows(acc, ACTIVATION, LIMIT) if GATED else acc * scale
    column = (row_tile * result.shape[0] + tl.arange(0, result.shape[0]))[:, None]
    token = token.to(tl.int64)[None, :]
    mask = (token < m) & (column < N)
    if addend is not None:
        result += tl.load(addend + token * addend_stride + column, mask).to(tl.float32)
    tl.store(out + (tl.program_id(1) * m + token) * N + column, result, mask)
