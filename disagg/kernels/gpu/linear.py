"""Chooses the GEMM for a linear layer, and fuses its epilogue, the next norm and fp8 quantization where possible.

Small batches are bound by reading the weights, and use a skinny Triton GEMM. Larger ones use cuBLAS. Quantized weights
have their own Triton kernel (packed_linear.py), but the largest batches use cuBLAS too: directly for fp8, and through a
temporary dequantized copy for formats that take 16-bit activations. What a GEMM cannot fuse, rows.py does in one pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu import fp8
from disagg.kernels.gpu.activation import activate_tile
from disagg.kernels.gpu.device import LARGE_SHARED_MEMORY, PDL, prefetch, wait_for_previous_kernel
from disagg.kernels.gpu.packed import expand
from disagg.kernels.gpu.packed_linear import MIN_PART_COLUMNS, packed_matmul
from disagg.kernels.gpu.rows import GemmEpilogue, NormOutput, RawOutput, finish_rows
from disagg.kernels.interface import AnyWeight
from disagg.kernels.specs import Activation, Fp8Tokens, FusedNorm, PackedWeight

MAX_SKINNY_ROWS = 16
MAX_PACKED_ROWS = 2048
# A matrix with so few rows has too few programs to read it quickly, so split-K repays the kernel that sums its parts.
MAX_SPLIT_WEIGHT_ROWS, SKINNY_PARTS = 1536, 4


def rms_norm(x: Tensor, weight: Tensor, eps: float, next_weight: AnyWeight | None = None) -> Tensor:
    return _finish_and_norm(RawOutput(x[None]), GemmEpilogue(x), FusedNorm(weight, eps, next_weight), writes_out=False)


def linear(x: Tensor, weight: AnyWeight, bias: Tensor | None = None, spare_rows: int = 0) -> Tensor:
    rows = x.new_empty(len(x) + spare_rows, len(weight))
    if spare_rows:
        rows[len(x) :].zero_()
    epilogue = GemmEpilogue(rows[: len(x)], bias)
    if raw := _multiply(x, weight, epilogue):
        finish_rows(raw, epilogue)
    return epilogue.out


def add_linear(
    residual: Tensor,
    x: Tensor | Fp8Tokens,
    weight: AnyWeight,
    scale: float,
    keep_residual: bool,
    norm: FusedNorm | None = None,
) -> Tensor:
    epilogue = GemmEpilogue(residual, residual if keep_residual else None, scale)
    if raw := _multiply(x, weight, epilogue):
        if norm:
            return _finish_and_norm(raw, epilogue, norm)
        finish_rows(raw, epilogue)
    return rms_norm(residual, *norm) if norm else residual


def gated_linear(
    x: Tensor, gate_up: AnyWeight, activation: Activation, next_weight: AnyWeight | None = None
) -> Tensor | Fp8Tokens:
    epilogue = GemmEpilogue(x.new_empty(len(x), len(gate_up) // 2), activation=activation)
    if not (raw := _multiply(x, gate_up, epilogue)):
        return epilogue.out
    quantized = fp8.empty_input(next_weight, epilogue.out)
    finish_rows(raw, epilogue, quantized=quantized, writes_out=not quantized)
    return quantized or epilogue.out


def _finish_and_norm(raw: RawOutput, epilogue: GemmEpilogue, norm: FusedNorm, writes_out: bool = True) -> Tensor:
    normed = epilogue.out.new_empty(epilogue.out.shape)
    quantized = fp8.empty_input(norm.next_weight, normed)
    finish_rows(raw, epilogue, NormOutput(normed, norm.weight, norm.eps), quantized, writes_out)
    if quantized:
        normed = normed.as_subclass(fp8.WithFp8Copy)
        normed.fp8_copy = quantized
    return normed


def _multiply(x: Tensor | Fp8Tokens, weight: AnyWeight, epilogue: GemmEpilogue) -> RawOutput | None:
    """Runs x @ weight.T. Returns None if the GEMM has applied the epilogue, and otherwise what `finish_rows` needs."""
    num_tokens, dtype = len(epilogue.out), epilogue.out.dtype
    if isinstance(weight, PackedWeight):
        x = fp8.gemm_input(x, weight)
        if isinstance(x, Fp8Tokens) and fp8.uses_cublas(weight, num_tokens, dtype):
            return fp8.scaled_mm(x, weight, epilogue)
        if isinstance(x, Fp8Tokens) or (num_tokens <= MAX_PACKED_ROWS and dtype != torch.float32):
            return packed_matmul(x, weight, epilogue)
        return _cublas_matmul(x, expand(weight, dtype), epilogue)
    assert isinstance(x, Tensor)
    if num_tokens <= MAX_SKINNY_ROWS and dtype != torch.float32:
        return _skinny_matmul(x, weight, epilogue)
    return _cublas_matmul(x, weight, epilogue)


def _cublas_matmul(x: Tensor, weight: Tensor, epilogue: GemmEpilogue) -> RawOutput | None:
    out, addend, scale, activation = epilogue
    if activation:
        return RawOutput(torch.mm(x, weight.T)[None])
    torch.addmm(out if addend is None else addend, x, weight.T, beta=int(addend is not None), alpha=scale, out=out)
    return None


def _skinny_matmul(x: Tensor, weight: Tensor, epilogue: GemmEpilogue) -> RawOutput | None:
    num_parts = 1
    if len(weight) <= MAX_SPLIT_WEIGHT_ROWS and weight.shape[1] >= SKINNY_PARTS * MIN_PART_COLUMNS:
        num_parts = SKINNY_PARTS
        epilogue = GemmEpilogue(x.new_empty(num_parts, len(x), len(weight), dtype=torch.float32))
    m, n = epilogue.out.shape[-2:]
    # It takes about 64 programs to saturate memory bandwidth, so matrices with few outputs get smaller tiles.
    if n >= 4096:
        block_n, stages, warps = 64, 4, 4
    else:
        block_n, stages, warps = 32 if n >= 2048 else 16, 5, 2
    _skinny_matmul_kernel[(triton.cdiv(n, block_n), num_parts)](
        x.contiguous(), weight, epilogue.out, *epilogue.arguments, m, n, weight.shape[1], num_parts, MAX_SKINNY_ROWS,
        block_n, 128 if epilogue.activation else 256, num_stages=stages if LARGE_SHARED_MEMORY else 3, num_warps=warps,
        **PDL,
    )  # fmt: skip
    return RawOutput(epilogue.out) if num_parts > 1 else None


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
