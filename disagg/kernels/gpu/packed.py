"""Reads tiles of a weight matrix, quantized or not, for every kernel that multiplies by one."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.device import HAS_FP8
from disagg.kernels.specs import PackedWeight

_HAS_FP8 = tl.constexpr(HAS_FP8)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
WHOLE_ROW = 1 << 30  # as a group's size
EXPAND_ROWS = 32
EXPAND_COLUMNS = 256


def weight_arguments(weight: Tensor | PackedWeight, block_k: int) -> tuple[Any, ...]:
    """Four tensors, then the weight's format, which is known at compile time.

    That is its kind, the rows and the columns that share a scale, the scales in a row, and the consecutive columns of a
    tile that share one.
    """
    if isinstance(weight, Tensor):
        return weight, None, None, None, "dense", 1, WHOLE_ROW, 1, block_k
    group_size = weight.group_size or WHOLE_ROW
    run = math.gcd(group_size, block_k) if weight.group_index is None else 1
    tensors = (weight.values, weight.scales, weight.zeros, weight.group_index)
    return *tensors, weight.kind, weight.block_rows, group_size, weight.num_groups, run


def expand(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    num_rows, num_columns = weight.shape
    out = weight.values.new_empty(num_rows, num_columns, dtype=dtype)
    _expand_kernel[(triton.cdiv(num_columns, EXPAND_COLUMNS), triton.cdiv(num_rows, EXPAND_ROWS))](
        out, *weight_arguments(weight, EXPAND_COLUMNS), num_rows, num_columns, EXPAND_ROWS, EXPAND_COLUMNS, num_warps=8
    )
    return out


@triton.jit
def locate_rows(values: tl.tensor, KIND: tl.constexpr, row: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Pointers [n, 1] to the rows [n], which are counted across all matrices. 4-bit values are read 8 at a time."""
    if KIND == "dense" or KIND == "fp8":
        pointers = values + row.to(tl.int64) * K
    else:
        pointers = values.to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * ((K + 127) // 128 * 16)
    return pointers[:, None]


@triton.jit
def load_columns(pointers: tl.tensor, offset: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """[n, BLOCK] from rows of WIDTH numbers, with zeros past their end."""
    column = offset + tl.arange(0, BLOCK)[None, :]
    return tl.load(pointers + column) if WIDTH % BLOCK == 0 else tl.load(pointers + column, column < WIDTH, 0.0)


@triton.jit
def load_values(
    rows: tl.tensor, KIND: tl.constexpr, offset: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """[n, BLOCK_K] from column `offset` on, before scaling. An int4 comes with `_int4_bias` added."""
    if KIND == "dense":
        tile = load_columns(rows, offset, K, BLOCK_K)
    elif DTYPE.is_fp8():
        tile = load_columns(rows.to(tl.pointer_type(DTYPE)), offset, K, BLOCK_K)
    elif KIND == "fp8":
        tile = _fp8_to(load_columns(rows, offset, K, BLOCK_K), DTYPE)
    else:
        words = load_columns(rows, tl.multiple_of(offset // 8, 16), (K + 127) // 128 * 16, BLOCK_K // 8)
        tile = _nibbles_to(words, KIND, tl.bfloat16 if DTYPE.is_bf16() else tl.float16).to(DTYPE)
    return tile


@triton.jit
def load_scales(
    scales: tl.tensor, zeros: tl.tensor, group_index: tl.tensor, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr,
    RUN: tl.constexpr, matrix: tl.tensor, scale_row: tl.tensor, offset: tl.tensor, K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The scales and zeros of a tile's runs of columns: [n, BLOCK_K // RUN]. Past K, the last one's."""
    run_start = tl.minimum(offset + tl.arange(0, BLOCK_K // RUN) * RUN, K - 1)
    group = run_start // GROUP_SIZE if group_index is None else tl.load(group_index + matrix * K + run_start)
    first = scale_row.to(tl.int64)[:, None] * GROUPS
    place = first + group[None, :]
    if scales.dtype.element_ty.is_uint8():  # MXFP4's exponents are read a chunk at a time
        chunk = tl.minimum(offset // 128 + tl.arange(0, BLOCK_K // 128), GROUPS // 4 - 1)[None, :]
        words = tl.load(scales.to(tl.pointer_type(tl.int32)) + first // 4 + chunk)
        exponents = tl.join(tl.join(words << 23, words << 7), tl.join(words << 15, words >> 1)) & 0x7F800000
        scale = tl.reshape(exponents, place.shape).to(tl.float32, bitcast=True)
    else:
        scale = tl.load(scales + place)
    return scale, tl.full([], 8, tl.uint8) if zeros is None else tl.load(zeros + place)


@triton.jit
def scale_values(tile: tl.tensor, scale: tl.tensor, zero: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The weights, from `load_values` and `load_scales`. In 16 bits, each instruction serves two."""
    runs = tl.reshape(tile, (tile.shape[0], scale.shape[1], tile.shape[1] // scale.shape[1]))
    if KIND == "fp8":
        runs = (runs.to(tl.float32) * scale[:, :, None]).to(tile.dtype)
    else:
        if KIND == "int4":
            bias = (-_int4_bias(tile.dtype) - zero.to(tl.float32)).to(tile.dtype)
            runs += bias[:, :, None] if len(bias.shape) else bias
        runs *= scale.to(tl.float32).to(tile.dtype)[:, :, None]
    return tl.reshape(runs, tile.shape)


@triton.constexpr_function
def _int4_bias(dtype: tl.dtype) -> float:
    """The power of two whose last bit counts 1."""
    return 128.0 if dtype.is_bf16() else 1024.0


@triton.jit
def _nibbles_to(words: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """int32 [n, w] -> [n, 8 * w] in a 16-bit float, by moving bits: a conversion would be several times slower."""
    words = tl.reshape(words, (words.shape[0], words.shape[1] // 16, 4, 4))
    even = tl.join(_float_pairs(words, 0, KIND, DTYPE), _float_pairs(words, 8, KIND, DTYPE))
    odd = tl.join(_float_pairs(words, 4, KIND, DTYPE), _float_pairs(words, 12, KIND, DTYPE))
    pairs = tl.permute(tl.join(even, odd), (0, 1, 3, 4, 5, 2))  # [n, chunks, words, shifts (2, 2), threads]
    bits = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    tile = tl.reshape(bits, (words.shape[0], words.shape[1] * 128)).to(DTYPE, bitcast=True)
    if KIND == "mxfp4":  # the exponents' biases differ
        tile *= tl.full([], 2.0**126 if DTYPE.is_bf16() else 2.0**14, DTYPE)
    return tile


@triton.jit
def _float_pairs(words: tl.tensor, SHIFT: tl.constexpr, KIND: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Turns the nibble at SHIFT in each half of the words into a float's bits."""
    if KIND == "int4":
        bias = tl.full(words.shape, 0x43004300 if DTYPE.is_bf16() else 0x64006400, tl.int32)
        pairs = _mask_and_merge(words >> SHIFT, 0x000F000F, bias)
    else:
        PLACE: tl.constexpr = 6 if DTYPE.is_bf16() else 9  # of the mantissa's first bit
        moved = words << (PLACE - SHIFT) if PLACE >= SHIFT else words >> (SHIFT - PLACE)
        pairs = _mask_and_merge(moved, 0x00070007 << PLACE, (words << (12 - SHIFT)) & -0x7FFF8000)
    return pairs


@triton.jit
def _mask_and_merge(bits: tl.tensor, MASK: tl.constexpr, others: tl.tensor) -> tl.tensor:
    """bits & MASK | others, in the one instruction that the compiler does not find."""
    if _IS_INTERPRETED:
        result = bits & MASK | others
    else:
        operands = [bits, tl.full(bits.shape, MASK, tl.int32), others]
        result = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)
    return result


@triton.jit
def _fp8_to(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if _HAS_FP8:
        result = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32).to(DTYPE)
    else:  # in float16's fields, the same bits mean 2 ** -8 times as much
        wide = bits.to(tl.uint16)
        result = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
        result = result.to(DTYPE)
    return result


@triton.jit
def _expand_kernel(
    out: tl.tensor, values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, group_index: tl.tensor, KIND: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr, RUN: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.minimum(tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
    offset = tl.program_id(0) * BLOCK_K
    tile = load_values(locate_rows(values, KIND, row, K), KIND, offset, K, BLOCK_K, out.dtype.element_ty)
    scale, zero = load_scales(
        scales, zeros, group_index, GROUP_SIZE, GROUPS, RUN, 0, row // BLOCK_ROWS, offset, K, BLOCK_K
    )
    column = offset + tl.arange(0, BLOCK_K)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * K + column, scale_values(tile, scale, zero, KIND), column < K)
