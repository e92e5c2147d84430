"""Chooses the GEMM for a linear layer, and fuses the residual add or gated activation into it where possible.

Small batches are bound by reading the weights, and use a skinny Triton GEMM. Larger ones use cuBLAS. Quantized weights
have their own Triton kernel (packed_linear.py), but the largest batches use cuBLAS too: directly for block-wise fp8,
and through a temporary dequantized copy for formats that take 16-bit activations.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels import reference
from disagg.kernels.gpu import fp8
from disagg.kernels.gpu.activation import activate, activate_tile
from disagg.kernels.gpu.device import LARGE_SHARED_MEMORY, PDL, prefetch, wait_for_previous_kernel
from disagg.kernels.gpu.packed import expand
from disagg.kernels.gpu.packed_linear import MIN_PART_COLUMNS, packed_matmul, sum_parts
from disagg.kernels.interface import AnyWeight
from disagg.kernels.specs import SILU, Activation, PackedWeight

MAX_SKINNY_ROWS = 16
MAX_PACKED_ROWS = 2048
MIN_SCALED_MM_ROWS = 512
# A matrix with so few rows has too few programs to read it quickly, so split-K repays the kernel that sums its parts.
MAX_SPLIT_WEIGHT_ROWS, SKINNY_PARTS = 1536, 4


def linear(x: Tensor, weight: AnyWeight, bias: Tensor | None = None, spare_rows: int = 0) -> Tensor:
    if _is_fused(x, weight):
        return _fused_matmul(x, weight, _new_rows(x, len(weight), spare_rows), addend=bias)
    if isinstance(weight, PackedWeight) and fp8.suits_scaled_mm(weight, x.dtype):
        out = fp8.scaled_mm(x, weight, spare_rows)
        return out if bias is None else out.add_(bias)
    matrix = _plain(weight, x)
    if not spare_rows:
        return reference.linear(x, matrix, bias)
    out = _new_rows(x, len(weight), spare_rows)
    if bias is None:
        return torch.mm(x, matrix.T, out=out)
    return torch.addmm(bias, x, matrix.T, out=out)


def add_linear(residual: Tensor, x: Tensor, weight: AnyWeight, scale: float, keep_residual: bool) -> None:
    if _is_fused(x, weight):
        _fused_matmul(x, weight, residual, addend=residual if keep_residual else None, scale=scale)
    elif isinstance(weight, Tensor) or not fp8.suits_scaled_mm(weight, x.dtype):
        reference.add_linear(residual, x, _plain(weight, x), scale, keep_residual)
    elif keep_residual:
        residual.add_(fp8.scaled_mm(x, weight), alpha=scale)
    else:
        torch.mul(fp8.scaled_mm(x, weight), scale, out=residual)


def gated_linear(x: Tensor, gate_up: AnyWeight, activation: Activation) -> Tensor:
    if _is_fused(x, gate_up):
        return _fused_matmul(x, gate_up, x.new_empty(len(x), len(gate_up) // 2), activation=activation)
    return activate(linear(x, gate_up), activation)


def _is_fused(x: Tensor, weight: AnyWeight) -> bool:
    if isinstance(weight, Tensor):
        return len(x) <= MAX_SKINNY_ROWS and x.dtype != torch.float32
    if fp8.takes_fp8(weight, x.dtype):
        return len(x) < MIN_SCALED_MM_ROWS or not fp8.suits_scaled_mm(weight, x.dtype)
    return len(x) <= MAX_PACKED_ROWS and x.dtype != torch.float32


def _plain(weight: AnyWeight, x: Tensor) -> Tensor:
    return weight if isinstance(weight, Tensor) else expand(weight, x.dtype)


def _new_rows(x: Tensor, width: int, spare_rows: int) -> Tensor:
    """[tokens, width], followed in memory by rows of zeros."""
    if not spare_rows:
        return x.new_empty(len(x), width)
    out = x.new_empty(len(x) + spare_rows, width)
    out[len(x) :].zero_()
    return out[: len(x)]


def _fused_matmul(
    x: Tensor,
    weight: AnyWeight,
    out: Tensor,
    addend: Tensor | None = None,
    scale: float = 1.0,
    activation: Activation | None = None,
) -> Tensor:
    """out [m, n] = scale * x @ weight.T + addend, where the addend is a bias [n] or `out` itself."""
    if isinstance(weight, PackedWeight):
        packed_matmul(x, weight, out, addend, scale, activation)
        return out
    if len(weight) <= MAX_SPLIT_WEIGHT_ROWS and weight.shape[1] >= SKINNY_PARTS * MIN_PART_COLUMNS:
        parts = x.new_empty(SKINNY_PARTS, len(x), len(weight), dtype=torch.float32)
        _skinny_matmul(x, weight, parts, None, 1.0, None)
        sum_parts(parts, out, addend, scale, activation)
    else:
        _skinny_matmul(x, weight, out, addend, scale, activation)
    return out


def _skinny_matmul(
    x: Tensor, weight: Tensor, out: Tensor, addend: Tensor | None, scale: float, activation: Activation | None
) -> None:
    """`out` is [m, n], or [parts, m, n] for split-K."""
    m, n = out.shape[-2:]
    num_parts = len(out) if out.dim() == 3 else 1
    gated = activation is not None
    # It takes about 64 programs to saturate memory bandwidth, so matrices with few outputs get smaller tiles.
    if n >= 4096:
        block_n, stages, warps = 64, 4, 4
    else:
        block_n, stages, warps = 32 if n >= 2048 else 16, 5, 2
    _skinny_matmul_kernel[(triton.cdiv(n, block_n), num_parts)](
        x.contiguous(), weight, out, addend, n if addend is out else 0, float(scale), gated, *(activation or SILU),
        m, n, weight.shape[1], num_parts, MAX_SKINNY_ROWS, block_n, 128 if gated else 256,
        num_stages=stages if LARGE_SHARED_MEMORY else 3, num_warps=warps, **PDL,
    )  # fmt: skip


@triton.jit(do_not_specialize=["m"])
def _skinny_matmul_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, addend: tl.tensor, addend_stride: tl.tensor, scale: tl.tensor,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    PARTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the output transposed, [BLOCK_N, BLOCK_M], as tensor cores need the larger M on the first operand."""
    row = tl.arange(0, BLOCK_M)[None, :]
    column = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    inner = tl.arange(0, BLOCK_K)
    x_ptrs = x + row * k + inner[:, None]
    weight_ptrs = weight + column.to(tl.int64) * k + inner[None, :]
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    up = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    begin, end = 0, k
    if PARTS > 1:
        part_columns = tl.cdiv(k, PARTS * BLOCK_K) * BLOCK_K
        begin = tl.program_id(1) * part_columns
        end = tl.minimum(begin + part_columns, k)
        out += tl.program_id(1) * m * n
    cache_lines = tl.minimum(begin + tl.arange(0, 16) * 64, k - 1)[None, :]
    prefetch(weight + tl.minimum(column, n - 1).to(tl.int64) * k + cache_lines)
    wait_for_previous_kernel()
    for offset in range(begin, end, BLOCK_K):
        inputs = tl.load(x_ptrs + offset, (row < m) & (inner[:, None] < k - offset), 0.0)
        mask = (column < n) & (inner[None, :] < k - offset)
        acc = tl.dot(tl.load(weight_ptrs + offset, mask, 0.0, eviction_policy="evict_first"), inputs, acc)
        if GATED:
            up = tl.dot(tl.load(weight_ptrs + n * k + offset, mask, 0.0, eviction_policy="evict_first"), inputs, up)
    if GATED:
        acc = activate_tile(acc, up, ACTIVATION, LIMIT)
    else:
        acc *= scale
    out_mask = (row < m) & (column < n)
    if addend is not None:
        acc += tl.load(addend + row * addend_stride + column, out_mask).to(tl.float32)
    tl.store(out + row * n + column, acc, out_mask)
