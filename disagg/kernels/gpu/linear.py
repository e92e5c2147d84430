"""Chooses the GEMM for a linear layer, and fuses its epilogue, the next norm and fp8 quantization where possible.

Small batches are bound by reading the weights, and use a Triton GEMM (packed_linear.py). Larger ones use cuBLAS:
directly for 16 bits and fp8, and through a temporary dequantized copy for other formats. Their gate and up projections
have a kernel of their own (gated_gemm.py). What a GEMM cannot fuse, rows.py does in one pass.
"""

import torch
from torch import Tensor

from disagg.kernels.gpu import fp8
from disagg.kernels.gpu.device import IS_HOPPER
from disagg.kernels.gpu.gated_gemm import gated_gemm, suits_gated_gemm
from disagg.kernels.gpu.packed import expand
from disagg.kernels.gpu.packed_linear import packed_matmul
from disagg.kernels.gpu.rows import GemmEpilogue, NormOutput, RawOutput, finish_rows
from disagg.kernels.interface import AnyWeight
from disagg.kernels.specs import Activation, Fp8Tokens, FusedNorm, PackedWeight

# The most tokens for which packed_linear.py beats cuBLAS, with 16-bit activations.
MAX_DENSE_TOKENS = 64 if IS_HOPPER else 16
MAX_PACKED_TOKENS = 2048


def rms_norm(x: Tensor, weight: Tensor, eps: float, next_weight: AnyWeight | None = None) -> Tensor:
    return _finish_and_norm(RawOutput(x[None]), GemmEpilogue(x), FusedNorm(weight, eps, next_weight), writes_out=False)


def linear(x: Tensor, weight: AnyWeight, bias: Tensor | None = None, spare_rows: int = 0) -> Tensor:
    num_tokens, inputs = x.shape[0], fp8.gemm_input(x, weight)
    num_rows = inputs.values.shape[0] if isinstance(inputs, Fp8Tokens) else num_tokens  # cuBLAS also writes the padding
    total_rows = max(num_rows, num_tokens + spare_rows)
    out = x.new_empty(total_rows, weight.shape[0])
    epilogue = GemmEpilogue(out if total_rows == num_rows else out[:num_rows], bias)
    if raw := _multiply(inputs, weight, epilogue):
        finish_rows(raw, epilogue)
    if spare_rows:
        out[num_tokens:].zero_()
    return out if total_rows == num_tokens else out[:num_tokens]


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
    epilogue = GemmEpilogue(x.new_empty(x.shape[0], gate_up.shape[0] // 2), activation=activation)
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
    out, num_tokens = epilogue.out, epilogue.out.shape[0]
    x = fp8.gemm_input(x, weight)
    if epilogue.activation and suits_gated_gemm(x, weight, out):
        gated_gemm(x, weight, epilogue.activation, out)
        return None
    if isinstance(x, Fp8Tokens):
        assert isinstance(weight, PackedWeight)
        multiply = fp8.scaled_mm if fp8.uses_cublas(weight, num_tokens, out.dtype) else packed_matmul
        return multiply(x, weight, epilogue)
    max_tokens = MAX_DENSE_TOKENS if isinstance(weight, Tensor) else MAX_PACKED_TOKENS
    if num_tokens <= max_tokens and out.dtype != torch.float32:
        return packed_matmul(x, weight, epilogue)
    return _cublas_matmul(x, weight if isinstance(weight, Tensor) else expand(weight, out.dtype), epilogue)


def _cublas_matmul(x: Tensor, weight: Tensor, epilogue: GemmEpilogue) -> RawOutput | None:
    out, addend, scale, activation = epilogue
    if activation:
        return RawOutput(torch.mm(x, weight.T)[None])
    torch.addmm(out if addend is None else addend, x, weight.T, beta=int(addend is not None), alpha=scale, out=out)
    return None
