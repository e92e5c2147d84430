"""The gate and up projections of a large batch on Hopper, with the activation in the GEMM's epilogue.

cuBLAS would write both projections to memory, for another kernel to read. This kernel matches its rate by loading tiles
with TMA, and by being persistent: each SM loops over tiles, and loads the next tile's inputs during an epilogue.
"""

from math import ceil

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from disagg.kernels.gpu.activation import activate_tile
from disagg.kernels.gpu.device import IS_HOPPER, PDL, num_processors, wait_for_previous_kernel
from disagg.kernels.interface import AnyWeight
from disagg.kernels.specs import Activation, Fp8Tokens, PackedWeight

TILE = 128  # tokens, outputs, and bytes of the input dimension
MIN_TOKENS = 65  # a smaller batch is bound by reading the weights, which smaller tiles do faster
# The share of the SMs that must be busy, over all waves of tiles, or cuBLAS's choice of tile sizes wins. An fp8 GEMM
# takes half the time, so the saved trip through memory counts for more.
MIN_BUSY_SHARE, MIN_FP8_BUSY_SHARE = 0.95, 0.8
TMA_ALIGNMENT = 16  # bytes
_TOKEN_TILES_AT_ONCE = tl.constexpr(16)  # swizzle group: these activations stay in L2 while the weight streams by


def suits_gated_gemm(x: Tensor | Fp8Tokens, gate_up: AnyWeight, out: Tensor) -> bool:
    """It takes 16-bit weights, or fp8 with one scale per token and per output."""
    num_tokens, width = out.shape
    if isinstance(gate_up, PackedWeight):
        has_format = isinstance(x, Fp8Tokens) and (gate_up.block_rows, gate_up.group_size) == (1, 0)
    else:
        has_format = out.dtype != torch.float32
    if not (IS_HOPPER and has_format and num_tokens >= MIN_TOKENS):
        return False
    num_tiles, processors = ceil(num_tokens / TILE) * ceil(width / TILE), num_processors(out.device)
    is_aligned = width % TMA_ALIGNMENT == gate_up.shape[1] % TMA_ALIGNMENT == 0
    min_share = MIN_FP8_BUSY_SHARE if isinstance(x, Fp8Tokens) else MIN_BUSY_SHARE
    return is_aligned and num_tiles >= min_share * ceil(num_tiles / processors) * processors


def gated_gemm(x: Tensor | Fp8Tokens, gate_up: AnyWeight, activation: Activation, out: Tensor) -> None:
    """out [tokens, width] = activation(gate, up). gate_up is [2 * width, in], with the gate's rows first."""
    num_tokens, width = out.shape
    inputs, token_scales = x if isinstance(x, Fp8Tokens) else (x.contiguous(), None)
    matrix, row_scales = (gate_up, None) if isinstance(gate_up, Tensor) else (gate_up.values, gate_up.scales)
    depth = TILE // inputs.itemsize
    num_tiles = ceil(num_tokens / TILE) * ceil(width / TILE)
    _gated_gemm_kernel[(min(num_tiles, num_processors(out.device)),)](
        TensorDescriptor.from_tensor(inputs, [TILE, depth]),
        TensorDescriptor.from_tensor(matrix.view(inputs.dtype).view(2, width, -1), [2, TILE, depth]),
        TensorDescriptor.from_tensor(out, [TILE, TILE]), token_scales, row_scales, num_tokens, width, inputs.shape[1],
        *activation, TILE, depth, num_warps=8, num_stages=4, **PDL,
    )  # fmt: skip


@triton.jit(do_not_specialize=["m"])
def _gated_gemm_kernel(
    x: tl.tensor, gate_up: tl.tensor, out: tl.tensor, token_scales: tl.tensor, row_scales: tl.tensor, m: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, TILE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """TMA reads zeros past a tensor's end, and writes nothing there."""
    COLUMN_TILES: tl.constexpr = (N + TILE - 1) // TILE
    token_tiles = tl.cdiv(m, TILE)
    wait_for_previous_kernel()
    for tile in tl.range(tl.program_id(0), token_tiles * COLUMN_TILES, tl.num_programs(0), flatten=True):
        token_tile, column_tile = tl.swizzle2d(
            tile // COLUMN_TILES, tile % COLUMN_TILES, token_tiles, COLUMN_TILES, _TOKEN_TILES_AT_ONCE
        )
        first_token, first_column = token_tile * TILE, column_tile * TILE
        acc = tl.zeros([TILE, 2 * TILE], tl.float32)
        for offset in range(0, K, BLOCK_K):
            inputs = x.load([first_token, offset])
            acc = tl.dot(inputs, gate_up.load([0, first_column, offset]).reshape(2 * TILE, BLOCK_K).T, acc)
        gate, up = tl.split(tl.permute(tl.reshape(acc, (TILE, 2, TILE)), (0, 2, 1)))
        if token_scales is not None:
            token_scale = tl.load(token_scales + tl.minimum(first_token + tl.arange(0, TILE), m - 1))[:, None]
            column = first_column + tl.arange(0, TILE)
            gate *= token_scale * tl.load(row_scales + column, column < N, 0.0)[None, :]
            up *= token_scale * tl.load(row_scales + N + column, column < N, 0.0)[None, :]
        out.store([first_token, first_column], activate_tile(gate, up, ACTIVATION, LIMIT).to(out.dtype))
