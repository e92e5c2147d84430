"""W8A8 GEMMs: when activations are quantized to fp8, with which absmax scales, and the GEMMs that go to cuBLAS."""

from functools import cache
from math import ceil

import torch
from torch import Tensor

from disagg.kernels.gpu.device import HAS_FP8, IS_HOPPER
from disagg.kernels.gpu.rows import FP8_GROUP, GemmEpilogue, RawOutput, finish_rows
from disagg.kernels.interface import AnyWeight
from disagg.kernels.specs import Fp8Tokens, PackedWeight

MAX_UNQUANTIZED_TOKENS = 16  # up to here, quantizing the activations costs more than an fp8 GEMM saves
# cuBLAS beats the Triton GEMM above this many tokens, unless a small output needs split-K to fill the GPU.
MAX_TRITON_TOKENS, MIN_CUBLAS_TILES = 128, 64
BLOCK_TOKEN_MULTIPLE = 4  # cuBLAS reads block scales four at a time


class WithFp8Copy(Tensor):
    """A norm's result, which the same kernel has quantized for the next GEMM. It must not be changed in place.

    To all other readers, such as LoRA or an MoE router, it is a plain tensor, and so is every slice of it.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    fp8_copy: Fp8Tokens


def takes_fp8(weight: AnyWeight, dtype: torch.dtype) -> bool:
    """Whether this weight's GEMM can use fp8 activations, quantized from `dtype`."""
    is_fp8 = isinstance(weight, PackedWeight) and weight.kind == "fp8" and weight.group_size in (0, FP8_GROUP)
    return HAS_FP8 and is_fp8 and dtype != torch.float32 and weight.shape[-1] % 16 == 0


def uses_cublas(weight: PackedWeight, num_tokens: int, dtype: torch.dtype) -> bool:
    num_rows, num_columns = weight.shape
    if not (IS_HOPPER and takes_fp8(weight, dtype) and dtype == torch.bfloat16):  # unscaled sums would overflow float16
        return False
    if num_tokens <= MAX_TRITON_TOKENS or ceil(num_tokens / 128) * ceil(num_rows / 128) < MIN_CUBLAS_TILES:
        return False
    if not weight.group_size:
        return weight.block_rows == 1 and num_rows % 16 == 0
    return weight.block_rows == FP8_GROUP and num_rows % FP8_GROUP == num_columns % (4 * FP8_GROUP) == 0


def empty_input(weight: AnyWeight | None, like: Tensor) -> Fp8Tokens | None:
    """Room for `like` [tokens, size] in the fp8 form that this weight's GEMM reads, or None if it reads 16 bits."""
    scales_shape = _scales_shape(weight, like)
    return _empty(like, scales_shape) if scales_shape else None


def gemm_input(x: Tensor | Fp8Tokens, weight: AnyWeight) -> Tensor | Fp8Tokens:
    """x [tokens, size] as this weight's GEMM reads it. It is quantized here, unless the kernel that wrote it did so."""
    if isinstance(x, Fp8Tokens) or not (scales_shape := _scales_shape(weight, x)):
        return x
    if isinstance(x, WithFp8Copy) and x.fp8_copy.scales.shape == scales_shape:
        return x.fp8_copy
    return _quantize(x, scales_shape)


def quantize(x: Tensor) -> Fp8Tokens:
    """Quantizes x [tokens, size] with one scale per token."""
    return _quantize(x, (1, x.shape[0]))


def scaled_mm(x: Fp8Tokens, weight: PackedWeight, epilogue: GemmEpilogue) -> RawOutput | None:
    """x @ weight.T by cuBLAS. Returns None if that leaves nothing for `finish_rows` to do.

    Its kernels for per-tensor scales have the most tile sizes, and so waste the least on a partial wave. So if
    `finish_rows` must run anyway, it also applies the per-token and per-channel scales.
    """
    out, addend, scale, activation = epilogue
    is_final = addend is None and scale == 1 and not activation and len(out) == len(x.values)
    if not is_final:
        out = out.new_empty(len(x.values), len(weight))
    defers_scales = not (is_final or weight.group_size)
    scales = (_one(out.device),) * 2 if defers_scales else (x.scales.T, weight.scales.T)
    matrix = weight.values.view(x.values.dtype).T
    torch._scaled_mm(x.values, matrix, *scales, out_dtype=out.dtype, use_fast_accum=not weight.group_size, out=out)
    if is_final:
        return None
    return RawOutput(out[None], x.scales, weight.scales) if defers_scales else RawOutput(out[None])


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def _scales_shape(weight: AnyWeight | None, x: Tensor) -> tuple[int, int] | None:
    """(groups, rows) of the scales with which this weight's GEMM reads x [tokens, size], or None for 16 bits."""
    if not (isinstance(weight, PackedWeight) and takes_fp8(weight, x.dtype)):
        return None
    num_tokens, size = x.shape
    if num_tokens <= MAX_UNQUANTIZED_TOKENS:
        return None
    if weight.group_size and uses_cublas(weight, num_tokens, x.dtype):
        return size // FP8_GROUP, ceil(num_tokens / BLOCK_TOKEN_MULTIPLE) * BLOCK_TOKEN_MULTIPLE
    return 1, num_tokens


def _empty(like: Tensor, scales_shape: tuple[int, int]) -> Fp8Tokens:
    values = like.new_empty(scales_shape[1], like.shape[1], dtype=torch.float8_e4m3fn)
    return Fp8Tokens(values, like.new_empty(scales_shape, dtype=torch.float32))


def _quantize(x: Tensor, scales_shape: tuple[int, int]) -> Fp8Tokens:
    quantized = _empty(x, scales_shape)
    finish_rows(RawOutput(x.contiguous()[None]), GemmEpilogue(x), quantized=quantized, writes_out=False)
    return quantized
