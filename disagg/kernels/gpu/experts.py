"""Fused MoE as two grouped GEMMs. Grid sizes depend only on the token count, so it works in CUDA graphs.

A "pair" is a (token, expert) assignment. Pairs are sorted by expert and cut into tiles, which both GEMMs use. A few
tokens make too few tiles to fill the GPU, so their tiles are "folded": they cover fewer rows, and split K among warps.
"""

from math import exp, inf

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from disagg.kernels.epilogue import NO_EPILOGUE, Epilogue
from disagg.kernels.gpu import fp8
from disagg.kernels.gpu.device import (
    IS_HOPPER,
    LARGE_SHARED_MEMORY,
    PDL,
    load_early,
    num_processors,
    wait_for_previous_kernel,
)
from disagg.kernels.gpu.packed import weight_arguments
from disagg.kernels.gpu.tiles import TileShape, activate_rows, multiply_tile, prefetch_tile, weight_rows
from disagg.kernels.interface import AnyWeight
from disagg.kernels.specs import Activation

SORT_BLOCKS = (1024, 4096)
COMBINE_COLUMNS = 1024
MAX_FOLDS = 4
MIN_FOLD_STEPS = 4  # the steps of K that each fold needs, to repay summing the folds
# Programs per SM. A GEMM with fewer than the first is folded. If that leaves fewer than the second, tiles are halved.
FOLDED_BELOW, HALVED_BELOW = 8, 4
# (maximum mean pairs per expert, tile shape). Tuned on an H100 with benchmarks/products.py.
TILE_SHAPES = [
    (12, TileShape(16, 128, 128, 4, 3)),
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
    whole_tile = _choose_tile(pairs_per_expert, down, x.dtype)
    # Folds use a tile's spare token columns, which there are if most experts have no pair at all.
    max_folds = MAX_FOLDS if pairs_per_expert <= 0.5 else 1
    tile_pairs = whole_tile.tokens // max_folds
    busy_experts = num_experts * (1 - exp(-pairs_per_expert))  # on average, if routing is random
    num_tiles = min(num_pairs, num_pairs // tile_pairs + num_experts)  # each expert may end in a partial tile
    sorted_pairs = tiles = None  # a single token needs no sort: each pair is its own tile
    if num_tokens > 1:
        sorted_pairs, tiles = x.new_empty(num_pairs, dtype=torch.int32), x.new_empty(num_tiles, 4, dtype=torch.int32)
        block = SORT_BLOCKS[num_pairs > 2 * SORT_BLOCKS[0]]
        _sort_pairs_kernel[(num_experts,)](
            expert_ids, first_expert, sorted_pairs, tiles, num_pairs, num_tiles, tile_pairs, block,
            num_warps=block // 256, **PDL,
        )  # fmt: skip

    def multiply(source: Tensor, matrices: AnyWeight, bias: Tensor | None, is_gate_up: bool) -> Tensor:
        _, num_rows, depth = matrices.shape
        tile, folds = _fold(whole_tile, max_folds, busy_experts, num_rows, depth, x.device)
        inputs: tuple[Tensor, Tensor | None] = (source, None)
        if tile_pairs > 16 and fp8.takes_fp8(matrices, x.dtype):
            inputs = fp8.quantize(source)
        target = x.new_empty(num_pairs, width if is_gate_up else hidden_size)
        _grouped_matmul_kernel[((num_tiles if num_tokens > 1 else top_k) * cdiv(num_rows, tile.rows // folds),)](
            *inputs, *weight_arguments(matrices, tile.depth), bias, target, expert_ids, first_expert, sorted_pairs,
            tiles, num_experts, num_rows, depth, top_k if is_gate_up else 1, is_gate_up, *activation,
            tile.tokens // folds, tile_pairs, tile.rows // folds, tile.depth, folds,
            num_warps=tile.warps, num_stages=tile.stages, **PDL,
        )  # fmt: skip
        return target

    gate_up_bias, down_bias = biases or (None, None)
    weights = weights.contiguous()
    activations = multiply(x.contiguous(), gate_up, gate_up_bias, is_gate_up=True)
    results = multiply(activations, down, down_bias, is_gate_up=False)

    residual, keep_residual, scale, shared = epilogue
    out = x.new_empty(num_tokens, hidden_size) if residual is None else residual
    _combine_kernel[(num_tokens, cdiv(hidden_size, COMBINE_COLUMNS))](
        results, expert_ids, first_expert, weights, shared() if shared else None, float(scale), out,
        residual is not None and keep_residual, num_experts, top_k, hidden_size, COMBINE_COLUMNS, **PDL,
    )  # fmt: skip
    return out


def _fold(
    tile: TileShape, max_folds: int, busy_experts: float, num_rows: int, depth: int, device: torch.device
) -> tuple[TileShape, int]:
    """The tile shape and number of folds that give one GEMM enough programs to load all SMs evenly."""
    per_processor = busy_experts * cdiv(num_rows, tile.rows) / num_processors(device)
    most, folds = min(max_folds, tile.rows // 16, depth // (MIN_FOLD_STEPS * tile.depth)), 1
    while 2 * folds <= most and folds * per_processor < FOLDED_BELOW:
        folds *= 2
    if tile.tokens == 16 and folds * per_processor < HALVED_BELOW:
        tile = tile._replace(rows=min(tile.rows, 64))
    return tile, folds


def _choose_tile(pairs_per_expert: float, weight: AnyWeight, dtype: torch.dtype) -> TileShape:
    if dtype == torch.float32:
        return TileShape(16, 32, 64 if isinstance(weight, Tensor) else 128, 4, 2)
    tile = next(tile for most, tile in TILE_SHAPES if pairs_per_expert <= most)
    if tile.tokens == 16 and (isinstance(weight, Tensor) or weight.kind == "int4"):
        tile = tile._replace(rows=64, stages=4)
    if isinstance(weight, Tensor):
        needs_registers = False
        tile = tile._replace(depth=64) if tile.tokens > 16 else tile  # so that two programs fit on an SM
    else:  # block-wise fp8 needs a second accumulator, and small or act-order groups need many scales
        max_groups = 1 if weight.kind == "fp8" else cdiv(weight.shape[-1], tile.depth)
        needs_registers = weight.num_groups > max_groups or weight.group_index is not None
        if weight.group_index is not None and tile.tokens <= 64:  # a scale for each weight fills shared memory
            tile = tile._replace(rows=64)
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


@triton.jit(do_not_specialize=["first_expert"])
def _grouped_matmul_kernel(
    source: tl.tensor, source_scales: tl.tensor, values: tl.tensor, scales: tl.tensor,
    zeros: tl.tensor, group_index: tl.tensor, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr, RUN: tl.constexpr, bias: tl.tensor, target: tl.tensor, expert_ids: tl.tensor,
    first_expert: tl.tensor, sorted_pairs: tl.tensor, tiles: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr,
    K: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr, TILE_PAIRS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, FOLDS: tl.constexpr,
) -> None:  # fmt: skip
    """The gate/up GEMM has one input row per token, and the down GEMM one per pair.

    The down GEMM's tiles are known before its input is, so it looks them up while the gate/up GEMM ends.
    """
    N: tl.constexpr = ROWS // 2 if GATED else ROWS
    ROW_TILES: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0) // ROW_TILES
    row_tile = tl.program_id(0) % ROW_TILES
    if GATED or tl.program_id(0) == 0:  # even if every tile is empty, the kernel must not end before the previous one
        wait_for_previous_kernel()
    if tiles is None:
        expert = load_early(expert_ids + tile).to(tl.int32) - first_expert
        start = tile
        end = tl.where((expert >= 0) & (expert < EXPERTS), tile + 1, tile)
    else:
        expert = load_early(tiles + 4 * tile)
        start = load_early(tiles + 4 * tile + 1)
        end = tl.minimum(load_early(tiles + 4 * tile + 2), start + TILE_PAIRS)
    if start >= end:
        return
    row = weight_rows(row_tile, N, GATED, BLOCK_N)
    if KIND != "dense":
        prefetch_tile(values, scales, KIND, BLOCK_ROWS, GROUP_SIZE, GROUPS, expert, row, 0, K, ROWS, K, 0)
    source_pair, is_source = _tile_pairs(sorted_pairs, start, end, BLOCK_M, FOLDS)
    pair, is_pair = _tile_pairs(sorted_pairs, start, end, BLOCK_M, 1)
    if not GATED:
        wait_for_previous_kernel()

    acc = multiply_tile(
        source, source_scales, source_pair // PAIRS_PER_INPUT, is_source, values, scales, zeros, group_index, KIND,
        BLOCK_ROWS, GROUP_SIZE, GROUPS, RUN, expert, weight_rows(row_tile, N, GATED, BLOCK_N, FOLDS), 0, K, ROWS, K,
        BLOCK_K, FOLDS,
    )  # fmt: skip
    if bias is not None:
        acc += tl.load(bias + expert * ROWS + row).to(tl.float32)[:, None]
    result = activate_rows(acc, ACTIVATION, LIMIT) if GATED else acc
    column = (row_tile * result.shape[0] + tl.arange(0, result.shape[0]))[:, None]
    tl.store(target + pair.to(tl.int64)[None, :] * N + column, result, is_pair[None, :] & (column < N))


@triton.jit
def _tile_pairs(
    sorted_pairs: tl.tensor, start: tl.tensor, end: tl.tensor, BLOCK_M: tl.constexpr, REPEATS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's pairs and their mask, both [REPEATS * BLOCK_M]."""
    cursor = start + tl.arange(0, REPEATS * BLOCK_M) % BLOCK_M
    return cursor if sorted_pairs is None else load_early(sorted_pairs + cursor, cursor < end, 0), cursor < end


@triton.jit(do_not_specialize=["first_expert"])
def _combine_kernel(
    results: tl.tensor, expert_ids: tl.tensor, first_expert: tl.tensor, weights: tl.tensor, shared: tl.tensor,
    scale: tl.tensor, out: tl.tensor, ADDS_TO_OUT: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    SIZE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums each token's expert outputs by weight, skipping other ranks' experts, whose rows were never written."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    choices: tl.tuple = ()
    for choice in tl.static_range(TOP_K):
        expert = load_early(expert_ids + token * TOP_K + choice) - first_expert
        choices += (((expert >= 0) & (expert < EXPERTS), load_early(weights + token * TOP_K + choice)),)
    wait_for_previous_kernel()
    total = tl.zeros([COLUMNS], tl.float32)
    for choice in tl.static_range(TOP_K):
        is_local, weight = choices[choice]
        result = tl.load(results + (token * TOP_K + choice) * SIZE + column, is_local & (column < SIZE), 0.0)
        total += result.to(tl.float32) * weight
    if shared is not None:
        total += tl.load(shared + token * SIZE + column, column < SIZE).to(tl.float32)
    total *= scale
    if ADDS_TO_OUT:
        total += tl.load(out + token * SIZE + column, column < SIZE).to(tl.float32)
    tl.store(out + token * SIZE + column, total, column < SIZE)
