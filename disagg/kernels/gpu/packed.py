"""Loads and dequantizes tiles of a weight matrix. Shared by the GEMM kernels of linear layers and experts."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.device import HAS_FP8
from disagg.kernels.specs import BRICK_COLUMNS, BRICK_ROWS, PackedWeight

_HAS_FP8 = tl.constexpr(HAS_FP8)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_BRICK_ROWS = tl.constexpr(BRICK_ROWS)
_BRICK_COLUMNS = tl.constexpr(BRICK_COLUMNS)
_BRICK_WORDS = tl.constexpr(BRICK_COLUMNS // 8)  # int32 words per brick row (see specs.py for the layout)
WHOLE_ROW = 1 << 30  # the GROUP_SIZE of per-channel scales
EXPAND_ROWS = 32
EXPAND_COLUMNS = 256


def weight_arguments(weight: Tensor | PackedWeight, block_k: int) -> tuple[Any, ...]:
    """The kernel arguments that describe a weight: values, scales, zeros, group_index, then five constexprs.

    Those are KIND, BLOCK_ROWS and GROUP_SIZE (the rows and columns that share a scale), GROUPS (scales per row), and
    RUN (how many consecutive columns of a tile share a scale).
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
def locate_rows(
    values: tl.tensor, KIND: tl.constexpr, matrix: tl.tensor, row: tl.tensor, ROWS: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """Pointers [n, 1] to some rows [n] of a matrix [ROWS, K]. 4-bit values are read as words of 8."""
    if KIND == "dense" or KIND == "fp8":
        pointers = values + (tl.cast(matrix, tl.int64) * ROWS + row) * K
    else:
        band = tl.cast(matrix, tl.int64) * tl.cdiv(ROWS, _BRICK_ROWS) + row // _BRICK_ROWS
        brick_row = band * tl.cdiv(K, _BRICK_COLUMNS) * _BRICK_ROWS + row % _BRICK_ROWS
        pointers = values.to(tl.pointer_type(tl.int32)) + brick_row * _BRICK_WORDS
    return pointers[:, None]


@triton.jit
def column_offsets(column: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """A column's offset from the pointers of `locate_rows`. For 4-bit weights, the offset of the column's brick."""
    return column if KIND == "dense" or KIND == "fp8" else column // _BRICK_COLUMNS * _BRICK_ROWS * _BRICK_WORDS


@triton.jit
def load_values(
    rows: tl.tensor, KIND: tl.constexpr, offset: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Loads unscaled values [n, BLOCK_K], starting at column `offset`. int4 values include `_int4_bias`."""
    if KIND == "dense" or KIND == "fp8":
        column = offset + tl.arange(0, BLOCK_K)[None, :]
        pointers = (rows.to(tl.pointer_type(DTYPE)) if DTYPE.is_fp8() else rows) + column
    else:
        word = tl.arange(0, BLOCK_K // 8)[None, :]
        column = offset + word // _BRICK_WORDS * _BRICK_COLUMNS
        pointers = rows + column_offsets(column, KIND) + word % _BRICK_WORDS
    tile = tl.load(pointers) if K % BLOCK_K == 0 else tl.load(pointers, column < K, 0.0)
    if KIND == "int4" or KIND == "mxfp4":
        tile = _nibbles_to(tile, KIND, tl.bfloat16 if DTYPE.is_bf16() else tl.float16).to(DTYPE)
    elif tile.dtype != DTYPE:
        tile = _fp8_to(tile, DTYPE)
    return tile


@triton.jit
def load_scales(
    scales: tl.tensor, zeros: tl.tensor, group_index: tl.tensor, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr,
    RUN: tl.constexpr, matrix: tl.tensor, scale_row: tl.tensor, offset: tl.tensor, K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Loads a tile's scales and zero points, [n, BLOCK_K // RUN]. Columns past K repeat the last group."""
    run_start = tl.minimum(offset + tl.arange(0, BLOCK_K // RUN)[None, :] * RUN, K - 1)
    group = run_start // GROUP_SIZE if group_index is None else tl.load(group_index + matrix * K + run_start)
    first = scale_row.to(tl.int64)[:, None] * GROUPS
    scale_index = first + group
    if scales.dtype.element_ty.is_uint8():  # MXFP4: load a brick's four exponents as one int32
        brick = offset // _BRICK_COLUMNS + tl.arange(0, BLOCK_K // _BRICK_COLUMNS)[None, :]
        words = tl.load(scales.to(tl.pointer_type(tl.int32)) + first // 4 + tl.minimum(brick, GROUPS // 4 - 1))
        pairs = tl.join(words << 7, words >> 1) & 0x7F807F80
        exponents = tl.permute(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)), (0, 1, 3, 2))
        scale = tl.reshape(exponents, scale_index.shape).to(tl.bfloat16, bitcast=True)
    else:
        scale = tl.load(scales + scale_index)
    return scale, tl.full([], 8, tl.uint8) if zeros is None else tl.load(zeros + scale_index)


@triton.jit
def center_values(tile: tl.tensor, zero: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """For int4, subtracts `_int4_bias` and the zero points. `zero` must broadcast to the tile."""
    if KIND == "int4":
        offset = (-_int4_bias(tile.dtype) - zero.to(tl.float32)).to(tile.dtype)
        tile = fma_pairs(tile, tl.full([], 1, tile.dtype), offset)
    return tile


@triton.jit
def scale_values(tile: tl.tensor, scale: tl.tensor, zero: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Dequantizes the results of `load_values` and `load_scales`. The caller must multiply by `deferred_scale`."""
    runs = tl.reshape(tile, (tile.shape[0], scale.shape[1], tile.shape[1] // scale.shape[1]))
    runs = center_values(runs, zero[:, :, None] if len(zero.shape) else zero, KIND)
    scale = scale[:, :, None]
    if KIND == "fp8":
        runs = (runs.to(tl.float32) * scale.to(tl.float32)).to(tile.dtype)
    else:
        if KIND == "mxfp4" and tile.dtype.is_bf16():
            scale *= tl.full([], 2.0**126 / deferred_scale(KIND, tile.dtype), tl.bfloat16)
        else:
            scale = scale.to(tl.float32)
        runs = fma_pairs(runs, scale.to(tile.dtype), tl.zeros([], tile.dtype))
    return tl.reshape(runs, tile.shape)


@triton.jit
def fma_pairs(x: tl.tensor, factor: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """x * factor + addend with packed 16-bit FMAs. Inline PTX, as the compiler's own packing adds needless swaps."""
    if _IS_INTERPRETED or x.dtype.is_fp32():
        result = x * factor + addend
    else:
        ASM: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if x.dtype.is_bf16() else "fma.rn.f16x2 $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(ASM, "=r,r,r,r", [x, factor, addend], x.dtype, True, 2)
    return result


@triton.constexpr_function
def deferred_scale(kind: str, dtype: tl.dtype) -> float:
    """Placed in bfloat16, MXFP4's bits are 2 ** 126 too small. Scales absorb part of that; this is the remainder."""
    return 2.0**62 if kind == "mxfp4" and dtype.is_bf16() else 1.0


@triton.constexpr_function
def _int4_bias(dtype: tl.dtype) -> float:
    """The power of two at which the last mantissa bit is worth 1, so that ORing in a nibble adds its value."""
    return 128.0 if dtype.is_bf16() else 1024.0


@triton.jit
def _nibbles_to(words: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Unpacks int32 [n, w] to 16-bit floats [n, 8 * w] with bit operations, several times faster than converting."""
    words = tl.reshape(words, (words.shape[0], words.shape[1] // _BRICK_WORDS, 4, 4))
    even = tl.join(_float_pairs(words, 0, KIND, DTYPE), _float_pairs(words, 8, KIND, DTYPE))
    odd = tl.join(_float_pairs(words, 4, KIND, DTYPE), _float_pairs(words, 12, KIND, DTYPE))
    pairs = tl.permute(tl.join(even, odd), (0, 1, 3, 4, 5, 2))  # [n, bricks, words, shifts (2, 2), threads]
    bits = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    tile = tl.reshape(bits, (words.shape[0], words.shape[1] * _BRICK_COLUMNS)).to(DTYPE, bitcast=True)
    if KIND == "mxfp4" and DTYPE.is_fp16():  # the exponents' biases differ
        tile *= tl.full([], 2.0**14, DTYPE)
    return tile


@triton.jit
def _float_pairs(words: tl.tensor, SHIFT: tl.constexpr, KIND: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Turns the nibble at SHIFT in each half of the words into a float's bits."""
    if KIND == "int4":
        bias = tl.full(words.shape, 0x43004300 if DTYPE.is_bf16() else 0x64006400, tl.int32)
        pairs = _mask_and_merge(words >> SHIFT, 0x000F000F, bias)
    elif DTYPE.is_bf16() and SHIFT < 12:  # one multiplication copies the nibble to both the sign and the exponent
        LOW: tl.constexpr = SHIFT if SHIFT < 6 else SHIFT - 6
        nibbles = (words >> (SHIFT - LOW)) & (0x000F000F << LOW)
        pairs = nibbles * (0x1040 >> LOW) & -0x7E3F7E40
    else:
        PLACE: tl.constexpr = 6 if DTYPE.is_bf16() else 9  # where the nibble's mantissa bit goes
        moved = words << (PLACE - SHIFT) if PLACE >= SHIFT else words >> (SHIFT - PLACE)
        pairs = _mask_and_merge(moved, 0x00070007 << PLACE, (words << (12 - SHIFT)) & -0x7FFF8000)
    return pairs


@triton.jit
def _mask_and_merge(bits: tl.tensor, MASK: tl.constexpr, others: tl.tensor) -> tl.tensor:
    """bits & MASK | others as a single lop3 instruction, which the compiler does not generate itself."""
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
    else:  # no fp8 hardware: move the bits into a float16, and correct the exponent bias by 2 ** 8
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
    tile = load_values(locate_rows(values, KIND, 0, row, N, K), KIND, offset, K, BLOCK_K, out.dtype.element_ty)
    scale, zero = load_scales(
        scales, zeros, group_index, GROUP_SIZE, GROUPS, RUN, 0, row // BLOCK_ROWS, offset, K, BLOCK_K
    )
    column = offset + tl.arange(0, BLOCK_K)[None, :]
    weights = scale_values(tile, scale, zero, KIND) * deferred_scale(KIND, tile.dtype)
    tl.store(out + row.to(tl.int64)[:, None] * K + column, weights, column < K)
