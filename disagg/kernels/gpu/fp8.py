"""Dynamic fp8 quantization of activations for W8A8 GEMMs, with absmax scales per token or per token group."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu.device import HAS_FP8, IS_HOPPER, PDL, wait_for_previous_kernel
from disagg.kernels.interface import AnyWeight
from disagg.kernels.specs import PackedWeight
from kv_transfer.triton_codec import fp8_scale

BLOCK = 128  # the only scale group size that the fp8 GEMMs support
GROUPS_AT_ONCE = 16


class Fp8Tokens(NamedTuple):
    values: Tensor  # [tokens, size]
    scales: Tensor  # float32 [groups, tokens]


def takes_fp8(weight: AnyWeight, dtype: torch.dtype) -> bool:
    """Whether this weight's GEMM can use fp8 activations, quantized from `dtype`."""
    is_fp8 = isinstance(weight, PackedWeight) and weight.kind == "fp8" and weight.group_size in (0, BLOCK)
    return HAS_FP8 and is_fp8 and dtype != torch.float32 and weight.shape[-1] % 16 == 0


def suits_scaled_mm(weight: PackedWeight, dtype: torch.dtype) -> bool:
    """Whether to use cuBLAS. It beats Triton only for 128 x 128 block scales, which it reads four at a time."""
    num_rows, num_columns = weight.shape
    has_blocks = weight.block_rows == weight.group_size == BLOCK and num_rows % BLOCK == num_columns % (4 * BLOCK) == 0
    return IS_HOPPER and weight.kind == "fp8" and has_blocks and dtype == torch.bfloat16


def quantize(x: Tensor, group_size: int = 0, row_multiple: int = 1) -> Fp8Tokens:
    """Quantizes x [tokens, size]. group_size 0 means per token. The rows are zero-padded to `row_multiple`."""
    num_tokens, size = x.shape
    num_rows = cdiv(num_tokens, row_multiple) * row_multiple
    groups_at_once, padded_group = (GROUPS_AT_ONCE, group_size) if group_size else (1, next_power_of_2(size))
    values = x.new_empty(num_rows, size, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(cdiv(size, padded_group), num_rows, dtype=torch.float32)
    _quantize_kernel[(num_rows, cdiv(len(scales), groups_at_once))](
        x.contiguous(), values, scales, num_tokens, size, groups_at_once, padded_group,
        num_warps=min(16, max(4, padded_group // 1024)), **PDL,
    )  # fmt: skip
    return Fp8Tokens(values, scales)


def scaled_mm(x: Tensor, weight: PackedWeight, spare_rows: int = 0) -> Tensor:
    """x @ weight.T by cuBLAS, followed in memory by `spare_rows` rows of zeros."""
    values, scales = quantize(x, weight.group_size, row_multiple=4)
    out = x.new_empty(max(len(values), len(x) + spare_rows), len(weight))
    if spare_rows:
        out[len(x) :].zero_()
    matrix = weight.values.view(values.dtype)
    torch._scaled_mm(values, matrix.T, scales.T, weight.scales.T, out_dtype=x.dtype, out=out[: len(values)])
    return out[: len(x)]


@triton.jit(do_not_specialize=["num_tokens"])
def _quantize_kernel(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, num_tokens: tl.tensor, SIZE: tl.constexpr,
    GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    column = group[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    wait_for_previous_kernel()
    numbers = tl.load(x + token * SIZE + column, (column < SIZE) & (token < num_tokens), 0.0).to(tl.float32)
    scale = fp8_scale(numbers, 1)
    tl.store(values + token * SIZE + column, (numbers * (1 / scale)[:, None]).to(tl.float8e4nv), column < SIZE)
    tl.store(scales + group * tl.num_programs(0) + token, scale, group * GROUP_SIZE < SIZE)
