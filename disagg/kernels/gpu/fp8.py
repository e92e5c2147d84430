"""W8A8 GEMMs: when activations are quantized to fp8, with which absmax scales, and the GEMMs that go to cuBLAS."""

from functools import cache

import torch
from torch import Tensor
from triton import cdiv

from disagg.kernels.gpu.device import HAS_FP8, IS_HOPPER
from disagg.kernels.gpu.rows import FP8_GROUP, GemmEpilogue, RawOutput, finish_rows
from disagg.kernels.interface import AnyWeight
from disagg.kernels.specs import Fp8Tokens, PackedWeight

MAX_UNQUANTIZED_TOKENS = 16  # up to here, quantizing the activations costs more than an fp8 GEMM saves
MIN_CUBLAS_TOKENS = 512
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
    if not (IS_HOPPER and takes_fp8(weight, dtype) and dtype == torch.bfloat16 and num_tokens >= MIN_CUBLAS_TOKENS):
        return False
    if not weight.group_size:
        return weight.block_rows == 1 and num_rows % 16 == 0
    return weight.block_rows == FP8_GROUP and num_rows % FP8_GROUP == num_columns % (4 * FP8_GROUP) == 0


def empty_input(weight: AnyWeight | None, like: Tensor) -> Fp8Tokens | None:
    """Room for `like` [tokens, size] in the fp8 form that this weight's GEMM reads, or None if it reads 16 bits."""
    if not (isinstance(weight, PackedWeight) and takes_fp8(weight, like.dtype)) or len(like) <= MAX_UNQUANTIZED_TOKENS:
        return None
    return _empty(like, by_group=bool(weight.group_size) and uses_cublas(weight, len(like), like.dtype))


def gemm_input(x: Tensor | Fp8Tokens, weight: AnyWeight) -> Tensor | Fp8Tokens:
    """x [tokens, size] as this weight's GEMM reads it. It is quantized here, unless the kernel that wrote it did so."""
    if isinstance(x, Fp8Tokens):
        return x
    quantized = empty_input(weight, x)
    if isinstance(x, WithFp8Copy) and quantized and x.fp8_copy.scales.shape == quantized.scales.shape:
        return x.fp8_copy
    return _fill(quantized, x) if quantized else x


def quantize(x: Tensor) -> Fp8Tokens:
    """Quantizes x [tokens, size] with one scale per token."""
    return _fill(_empty(x, by_group=False), x)


def scaled_mm(x: Fp8Tokens, weight: PackedWeight, epilogue: GemmEpilogue) -> RawOutput | None:
    """x @ weight.T by cuBLAS. Returns None if that leaves nothing for `finish_rows` to do.

    Its kernels for per-tensor scales are its fastest, so per-token and per-channel scales are left to `finish_rows`.
    """
    out, addend, scale, activation = epilogue
    is_final = weight.group_size and addend is None and scale == 1 and not activation and len(out) == len(x.values)
    if not is_final:
        out = out.new_empty(len(x.values), len(weight))
    matrix = weight.values.view(x.values.dtype).T
    if weight.group_size:
        torch._scaled_mm(x.values, matrix, x.scales.T, weight.scales.T, out_dtype=out.dtype, out=out)
        return None if is_final else RawOutput(out[None])
    one = _one(out.device)
    torch._scaled_mm(x.values, matrix, one, one, out_dtype=out.dtype, use_fast_accum=True, out=out)
    return RawOutput(out[None], x.scales, weight.scales)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def _empty(like: Tensor, by_group: bool) -> Fp8Tokens:
    num_rows, size = like.shape
    if by_group:
        num_rows = cdiv(num_rows, BLOCK_TOKEN_MULTIPLE) * BLOCK_TOKEN_MULTIPLE
    scales = like.new_empty(size // FP8_GROUP if by_group else 1, num_rows, dtype=torch.float32)
    return Fp8Tokens(like.new_empty(num_rows, size, dtype=torch.float8_e4m3fn), scales)


def _fill(quantized: Fp8Tokens, x: Tensor) -> Fp8Tokens:
    finish_rows(RawOutput(x.contiguous()[None]), GemmEpilogue(x), quantized=quantized, writes_out=False)
    return quantized
