"""Fused MoE as two grouped GEMMs. Grid sizes depend only on the token count, so it works in CUDA graphs.

A "pair" is a (token, expert) assignment. Pairs are sorted by expert and cut into tiles, which both GEMMs use. A few
tokens make too few tiles to fill the GPU, so their GEMMs use split-K.
"""

from math import ceil, inf

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from disagg.kernels.epilogue import NO_EPILOGUE, Epilogue
from disagg.kernels.gpu import fp8
from disagg.kernels.gpu.device import IS_HOPPER, LARGE_SHARED_MEMORY, PDL, num_processors, wait_for_previous_kernel
from disagg.kernels.gpu.packed import weight_arguments
from disagg.kernels.gpu.rows import GemmEpilogue, RawOutput, finish_rows
from disagg.kernels.gpu.tiles import TileShape, activate_rows, multiply_tile, prefetch_tile, weight_rows
from disagg.kernels.interface import AnyWeight
from disagg.kernels.specs import Activation

SORT_BLOCKS = (1024, 4096)
COMBINE_COLUMNS = 1024
PROGRAMS_PER_PROCESSOR = 5  # as many of the smallest tile as an SM's shared memory holds
MIN_PART_COLUMNS = 512
MAX_PARTS = 4  # of the down GEMM, whose parts the last kernel sums at no further launch
MIN_GATED_PARTS = 3  # the gate/up GEMM's parts need a kernel of their own
# (maximum mean pairs per expert, tile shape). Tuned on an H100 with benchmarks/products.py.
TILE_SHAPES = [
    (12, TileShape(16, 64, 128, 4, 4)),
    (32, TileShape(32, 128, 128, 4, 3)),
    (80, TileShape(64, 128, 128, 4, 3)),
    (inf, TileShape(128, 128, 128, 4, 3)),
]


def experts(
    x: Tensor,
    gate_up: AnyWeight,
    down: AnyWeight,
    expert_ids: Tensor,
    weights: Tensor,
    activation: Activation,
    biases: tuple[Tensor, Tensor] | None = None,
    shard: tuple[int, int] | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    num_experts, hidden_size, width = down.shape
    first_expert, num_all_experts = shard or (0, num_experts)
    num_tokens, top_k = expert_ids.shape
    num_pairs = num_tokens * top_k
    expert_ids = expert_ids.contiguous()
    pairs_per_expert = num_pairs / num_all_experts
    tile = _choose_tile(pairs_per_expert, down, x.dtype)
    tile_pairs = tile.tokens
    num_tiles = min(num_pairs, num_pairs // tile_pairs + num_experts)  # each expert may end in a partial tile
    sorted_pairs = tiles = None  # a single token needs no sort: each pair is its own tile
    if num_tokens > 1:
        sorted_pairs, tiles = x.new_empty(num_pairs, dtype=torch.int32), x.new_empty(num_tiles, 4, dtype=torch.int32)
        block = SORT_BLOCKS[num_pairs > 2 * SORT_BLOCKS[0]]
        _sort_pairs_kernel[(num_experts,)](
            expert_ids, first_expert, sorted_pairs, tiles, num_pairs, num_tiles, tile_pairs, block,
            num_warps=block // 256, **PDL,
        )  # fmt: skip

    def count_parts(matrices: AnyWeight) -> int:
        if pairs_per_expert > 1:
            return 1
        _, num_rows, depth = matrices.shape
        num_busy_programs = ceil(pairs_per_expert * num_experts) * cdiv(num_rows, tile.rows)
        wanted = PROGRAMS_PER_PROCESSOR * num_processors(x.device) // num_busy_programs
        return max(1, min(wanted, depth // MIN_PART_COLUMNS))

    def multiply(source: Tensor, matrices: AnyWeight, bias: Tensor | None, num_parts: int, is_gate_up: bool) -> Tensor:
        """[parts, pairs, outputs]. Several parts are float32, and come before the activation."""
        _, num_rows, depth = matrices.shape
        inputs: tuple[Tensor, Tensor | None] = (source, None)
        if tile_pairs > 16 and fp8.takes_fp8(matrices, x.dtype):
            inputs = fp8.quantize(source)
        gated = is_gate_up and num_parts == 1
        if num_parts == 1:
            target, part_columns = x.new_empty(1, num_pairs, width if gated else num_rows), None
        else:
            part_columns = cdiv(depth, num_parts * tile.depth) * tile.depth
            target = x.new_empty(cdiv(depth, part_columns), num_pairs, num_rows, dtype=torch.float32)
        _grouped_matmul_kernel[((num_tiles if num_tokens > 1 else top_k) * cdiv(num_rows, tile.rows), len(target))](
            *inputs, *weight_arguments(matrices, tile.depth), bias, target, expert_ids, first_expert, sorted_pairs,
            tiles, num_pairs, part_columns, num_experts, num_rows, depth, top_k if is_gate_up else 1, gated,
            *activation, *tile[:3], num_warps=tile.warps, num_stages=tile.stages, **PDL,
        )  # fmt: skip
        return target

    gate_up_bias, down_bias = biases or (None, None)
    if (num_parts := count_parts(gate_up)) >= MIN_GATED_PARTS:
        activations = x.new_empty(num_pairs, width)
        parts = multiply(x.contiguous(), gate_up, gate_up_bias, num_parts, is_gate_up=True)
        finish_rows(RawOutput(parts), GemmEpilogue(activations, activation=activation))
    else:
        (activations,) = multiply(x.contiguous(), gate_up, gate_up_bias, 1, is_gate_up=True)
    results = multiply(activations, down, down_bias, min(count_parts(down), MAX_PARTS), is_gate_up=False)

    residual, keep_residual, scale, shared = epilogue
    out = x.new_empty(num_tokens, hidden_size) if residual is None else residual
    padded_parts = MAX_PARTS if len(results) > 1 else 1
    columns = COMBINE_COLUMNS // min(padded_parts, 2)
    _combine_kernel[(num_tokens, cdiv(hidden_size, columns))](
        results, expert_ids, first_expert, weights.contiguous(), shared() if shared else None, float(scale), out,
        len(results), residual is not None and keep_residual, padded_parts, num_experts, top_k, hidden_size, columns,
        **PDL,
    )  # fmt: skip
    return out


def _choose_tile(pairs_per_expert: float, weight: AnyWeight, dtype: torch.dtype) -> TileShape:
    if dtype == torch.float32:
        return TileShape(16, 32, 64 if isinstance(weight, Tensor) else 128, 4, 2)
    tile = next(tile for most, tile in TILE_SHAPES if pairs_per_expert <= most)
    if isinstance(weight, Tensor):
        needs_registers = False
        tile = tile._replace(depth=64) if tile.tokens > 16 else tile  # so that two programs fit on an SM
    else:  # block-wise fp8 needs a second accumulator, and small or act-order groups need many scales
        max_groups = 1 if weight.kind == "fp8" else cdiv(weight.shape[-1], tile.depth)
        needs_registers = weight.num_groups > max_groups or weight.group_index is not None
    if tile.tokens > 64 and (needs_registers or not IS_HOPPER):
        tile = tile._replace(warps=8)
    return tile if LARGE_SHARED_MEMORY else tile._replace(stages=2)


@triton.jit(do_not_specialize=["first_expert", "num_pairs", "num_tiles", "tile_pairs"])
def _sort_pairs_kernel(
    expert_ids: tl.tensor, first_expert: tl.tensor, sorted_pairs: tl.tensor, tiles: tl.tensor, num_pairs: tl.tensor,
    num_tiles: tl.tensor, tile_pairs: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A counting sort, with one program per expert. It writes the expert's pairs, and tiles as (expert, start, end)."""
    expert = tl.program_id(0)
    index = tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    own = tl.zeros([BLOCK], tl.int32)
    wait_for_previous_kernel()
    for first in range(0, num_pairs, BLOCK):
        ids = tl.load(expert_ids + first + index, first + index < num_pairs, -1) - first_expert
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
        own += (ids == expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start + tl.sum(own)
    cursor = start + tl.cumsum(own) - own  # each lane's first output position
    for first in range(0, num_pairs, BLOCK):
        is_own = tl.load(expert_ids + first + index, first + index < num_pairs, -1) == first_expert + expert
        tl.store(sorted_pairs + cursor, first + index, is_own)
        cursor += is_own.to(tl.int32)

    # Start after an upper bound on the earlier experts' tiles. Unused tiles end up empty (start >= end).
    first_tile = tl.minimum(start, start // tile_pairs + expert)
    end_tile = tl.where(expert == tl.num_programs(0) - 1, num_tiles, tl.minimum(end, end // tile_pairs + expert + 1))
    for first in range(first_tile, end_tile, 128):
        tile = first + tl.arange(0, 128)
        tl.store(tiles + 4 * tile, expert, tile < end_tile)
        tl.store(tiles + 4 * tile + 1, start + (tile - first_tile) * tile_pairs, tile < end_tile)
        tl.store(tiles + 4 * tile + 2, end, tile < end_tile)


@triton.jit(do_not_specialize=["first_expert", "num_pairs"])
def _grouped_matmul_kernel(
    source: tl.tensor, source_scales: tl.tensor, values: tl.tensor, scales: tl.tensor,
    zeros: tl.tensor, group_index: tl.tensor, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr, RUN: tl.constexpr, bias: tl.tensor, target: tl.tensor, expert_ids: tl.tensor,
    first_expert: tl.tensor, sorted_pairs: tl.tensor, tiles: tl.tensor, num_pairs: tl.tensor, part_columns: tl.tensor,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, K: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """The gate/up GEMM has one input row per token, and the down GEMM one per pair."""
    N: tl.constexpr = ROWS // 2 if GATED else ROWS
    ROW_TILES: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0) // ROW_TILES
    row_tile = tl.program_id(0) % ROW_TILES
    if part_columns is None:
        part, first_column, end_column = 0, 0, K
    else:
        part = tl.program_id(1)
        first_column = part * part_columns
        end_column = tl.minimum(first_column + part_columns, K)
    wait_for_previous_kernel()
    if tiles is None:
        expert = tl.load(expert_ids + tile).to(tl.int32) - first_expert
        start = tile
        end = tl.where((expert >= 0) & (expert < EXPERTS), tile + 1, tile)
    else:
        expert = tl.load(tiles + 4 * tile)
        start = tl.load(tiles + 4 * tile + 1)
        end = tl.load(tiles + 4 * tile + 2)
    if start >= end:
        return
    row = weight_rows(row_tile, N, GATED, BLOCK_N)
    if KIND != "dense":
        prefetch_tile(
            values, scales, KIND, BLOCK_ROWS, GROUP_SIZE, GROUPS, expert, row, first_column, end_column, ROWS, K, 0
        )
    cursor = start + tl.arange(0, BLOCK_M)
    is_pair = cursor < end
    pair = cursor if tiles is None else tl.load(sorted_pairs + cursor, is_pair, 0)

    acc = multiply_tile(
        source, source_scales, pair // PAIRS_PER_INPUT, is_pair, values, scales, zeros, group_index, KIND, BLOCK_ROWS,
        GROUP_SIZE, GROUPS, RUN, expert, row, first_column, end_column, ROWS, K, BLOCK_K,
    )  # fmt: skip
    if bias is not None:
        acc += tl.where(part == 0, tl.load(bias + expert * ROWS + row).to(tl.float32), 0.0)[:, None]
    result = activate_rows(acc, ACTIVATION, LIMIT) if GATED else acc
    column = (row_tile * result.shape[0] + tl.arange(0, result.shape[0]))[:, None]
    target_row = (part * num_pairs + pair).to(tl.int64)
    tl.store(target + target_row[None, :] * N + column, result, is_pair[None, :] & (column < N))


@triton.jit(do_not_specialize=["first_expert", "num_parts"])
def _combine_kernel(
    results: tl.tensor, expert_ids: tl.tensor, first_expert: tl.tensor, weights: tl.tensor, shared: tl.tensor,
    scale: tl.tensor, out: tl.tensor, num_parts: tl.tensor, ADDS_TO_OUT: tl.constexpr, PADDED_PARTS: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums each token's expert outputs by weight, skipping other ranks' experts, whose rows were never written."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    wait_for_previous_kernel()
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(expert_ids + pair) - first_expert
        mask = (column < SIZE) & (expert >= 0) & (expert < EXPERTS)
        weight = tl.load(weights + pair)
        for part in tl.static_range(PADDED_PARTS):
            row = part * tl.num_programs(0) * TOP_K + pair
            total += tl.load(results + row * SIZE + column, mask & (part < num_parts), 0.0).to(tl.float32) * weight
    if shared is not None:
        total += tl.load(shared + token * SIZE + column, column < SIZE).to(tl.float32)
    total *= scale
    if ADDS_TO_OUT:
        total += tl.load(out + token * SIZE + column, column < SIZE).to(tl.float32)
    tl.store(out + token * SIZE + column, total, column < SIZE)
