"""One kernel for all the row-wise work between two GEMMs, so that each row is read once and one launch is paid for.

In order, and each optional: sum the parts of split-K, apply fp8 scales, apply the gated activation or add the residual,
RMSNorm, and quantize for the next GEMM. Each stage reads the previous one's result as rounded to 16 bits, so the
numbers do not depend on which stages are fused.
"""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu.activation import activate_tile
from disagg.kernels.gpu.device import PDL, wait_for_previous_kernel
from disagg.kernels.specs import SILU, Activation, Fp8Tokens
from kv_transfer.triton_codec import fp8_scale

FP8_GROUP = 128  # the only scale group size that the fp8 GEMMs support
# The numbers that one program reads, unless it needs a whole row for the norm or for a per-token scale.
PROGRAM_NUMBERS = 2048
WARP_NUMBERS = 512
MAX_WARPS = 16


class RawOutput(NamedTuple):
    """A GEMM's output before its epilogue."""

    parts: Tensor  # [parts, tokens, weight rows], to be summed
    token_scales: Tensor | None = None  # [tokens]; set with `row_scales` if the GEMM left fp8 scales unapplied
    row_scales: Tensor | None = None  # [weight rows]


class GemmEpilogue(NamedTuple):
    """out = activation(gate, up), or else scale * the GEMM's output + addend."""

    out: Tensor  # [tokens, n]
    addend: Tensor | None = None  # a bias [n], or `out` itself
    scale: float = 1.0
    activation: Activation | None = None

    @property
    def arguments(self) -> tuple[Any, ...]:
        """For a kernel: addend, addend_stride, scale, and the constexprs GATED, ACTIVATION and LIMIT."""
        stride = self.out.shape[1] if self.addend is self.out else 0
        return self.addend, stride, float(self.scale), self.activation is not None, *(self.activation or SILU)


class NormOutput(NamedTuple):
    out: Tensor  # [tokens, n]
    weight: Tensor  # [n]
    eps: float


def finish_rows(
    raw: RawOutput,
    epilogue: GemmEpilogue,
    norm: NormOutput | None = None,
    quantized: Fp8Tokens | None = None,
    writes_out: bool = True,
) -> None:
    """Writes the epilogue's result if `writes_out`, then its norm, and then the last of those in fp8.

    `quantized` may have more rows than there are tokens, and gets zeros there.
    """
    num_tokens, size = epilogue.out.shape
    num_parts = raw.parts.shape[0]
    num_groups, num_rows = quantized.scales.shape if quantized else (0, num_tokens)
    num_pieces, padded_parts, groups, group_size, warps = _tiling(size, num_parts, num_groups, norm is not None)
    _finish_rows_kernel[(num_rows, num_pieces)](
        *raw, *raw.parts.stride()[:2], num_parts, padded_parts, epilogue.out, writes_out, *epilogue.arguments,
        *(norm or (None, None, 0.0)), *(quantized or (None, None)), num_tokens, size, groups, group_size,
        num_warps=warps, **PDL,
    )  # fmt: skip


@cache  # an eager step is often bound by the time to launch its kernels
def _tiling(size: int, num_parts: int, num_fp8_groups: int, has_norm: bool) -> tuple[int, int, int, int, int]:
    """The programs for each row, the kernel's PADDED_PARTS, GROUPS and GROUP_SIZE, and its warps."""
    padded_parts, columns = next_power_of_2(num_parts), next_power_of_2(size)
    if not has_norm and num_fp8_groups != 1:
        columns = min(columns, max(PROGRAM_NUMBERS // padded_parts, 2 * FP8_GROUP))
    group_size = FP8_GROUP if num_fp8_groups > 1 else columns
    warps = min(max(columns * padded_parts // WARP_NUMBERS, 4), MAX_WARPS)
    return cdiv(size, columns), padded_parts, columns // group_size, group_size, warps


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    """[tokens, 2 * width] -> [tokens, width]"""
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    finish_rows(RawOutput(gate_up[None]), GemmEpilogue(out, activation=activation))
    return out


@triton.jit(do_not_specialize=["num_parts", "num_tokens"])
def _finish_rows_kernel(
    parts: tl.tensor, token_scales: tl.tensor, row_scales: tl.tensor, part_stride: tl.tensor, token_stride: tl.tensor,
    num_parts: tl.tensor, PADDED_PARTS: tl.constexpr, out: tl.tensor, WRITES_OUT: tl.constexpr, addend: tl.tensor,
    addend_stride: tl.tensor, scale: tl.tensor, GATED: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    normed: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor, values: tl.tensor, scales: tl.tensor,
    num_tokens: tl.tensor, N: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes GROUPS groups of one row. A group is the columns that share an fp8 scale."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    # A thread stores only as many fp8 numbers at once as 16-bit ones, or they would move through shared memory.
    column = group[:, None] * GROUP_SIZE + tl.max_contiguous(tl.arange(0, GROUP_SIZE), 8)[None, :]
    mask = (column < N) & (token < num_tokens)
    if normed is not None:
        gain = tl.load(norm_weight + column, mask, 0.0)
    wait_for_previous_kernel()

    row = parts + token * token_stride
    numbers = _sum_parts(row, token_scales, row_scales, token, column, mask, part_stride, num_parts, PADDED_PARTS)
    if GATED:
        up = _sum_parts(row, token_scales, row_scales, token, N + column, mask, part_stride, num_parts, PADDED_PARTS)
        numbers = activate_tile(numbers, up, ACTIVATION, LIMIT)
    else:
        numbers *= scale
    if addend is not None:
        numbers += tl.load(addend + token * addend_stride + column, mask, 0.0).to(tl.float32)
        tl.debug_barrier()  # a short row is replicated across threads, so all must read before any writes
    result = numbers.to(DTYPE)
    if WRITES_OUT:
        tl.store(out + token * N + column, result, mask)

    if normed is not None:
        numbers = result.to(tl.float32)
        mean_square = tl.sum(tl.sum(numbers * numbers, 1)) / N
        result = (numbers * tl.rsqrt(mean_square + eps) * gain.to(tl.float32)).to(DTYPE)
        tl.store(normed + token * N + column, result, mask)
    if values is not None:
        numbers = result.to(tl.float32)
        group_scale = fp8_scale(numbers, 1)
        tl.store(values + token * N + column, (numbers * (1 / group_scale)[:, None]).to(tl.float8e4nv), column < N)
        tl.store(scales + group * tl.num_programs(0) + token, group_scale, group * GROUP_SIZE < N)


@triton.jit
def _sum_parts(
    row: tl.tensor, token_scales: tl.tensor, row_scales: tl.tensor, token: tl.tensor, column: tl.tensor,
    mask: tl.tensor, part_stride: tl.tensor, num_parts: tl.tensor, PADDED_PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.load(row + column, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, PADDED_PARTS):
        total += tl.load(row + part * part_stride + column, mask & (part < num_parts), 0.0)
    if token_scales is not None:
        total *= tl.load(row_scales + column, mask, 0.0) * tl.load(token_scales + token)
    return total
